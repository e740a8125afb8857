// Every choice that only trades time for memory is made for memory: the smallest microbatch, full
// recomputation and the plainest schedule. That leaves the mesh, ZeRO and offload, which are
// estimated in the order of their bounds on bytes. The leanest estimates are then compiled.
#include "search/lean.h"

#include <math.h>
#include <stdlib.h>

#include "search/candidate.h"
#include "search/fit/fit.h"

enum {
  SAMPLING_WORK = 100000, // in compiled nodes
  MIN_ESTIMATES = 4,
  MAX_COMPILATIONS = 3,
};

// As overflows: an estimate below the first needs no rival, and one below the second is compiled.
// Once a compilation has corrected the estimates, it takes the third.
static const double comfortable = 0.85, near_miss = 1.15, corrected_near_miss = 1.01;

typedef struct {
  Options options;
  double overflow;
  int place; // settles ties
} Lead;

typedef LIST(Lead) LeadList;

// False if no microbatch keeps the step's turns within their limit.
static bool make_lean(const Space *space, Options *mesh, Arena *arena) {
  *mesh = list_schedules(space, mesh, arena).items[0];
  if (mesh->recompute == RECOMPUTE_AUTO && !is_pinned(space->pins, CHOICE_RECOMPUTE))
    mesh->recompute = RECOMPUTE_FULL;
  SizeList sizes = list_microbatches(space, mesh, arena);
  for (int i = 0; i < sizes.count; i++) {
    mesh->microbatch = sizes.items[i];
    if (has_few_enough_microbatches(space, mesh))
      return true;
  }
  return false;
}

// A bound leaves out what passes through the device, so room on it counts, and room on the host
// does not.
static double bound_overflow(const Estimator *estimator, const Options *options) {
  Options taken = unsplit_reference_options(estimator);
  const Sample *reference = known_sample(&estimator->sampler, &taken, false);
  Sample sample = hoped_sample(estimator, options, &taken, reference);
  Bound bound = bound_candidate(estimator, options, &sample);
  double host = bound.host_bytes / options->cluster.host_memory;
  return fmax(bound.bytes / (double)options->memory, host > 1 ? host : 0);
}

static int by_overflow(const void *left, const void *right) {
  const Lead *a = left, *b = right;
  return a->overflow != b->overflow ? (a->overflow > b->overflow ? 1 : -1) : a->place - b->place;
}

static LeadList list_leads(const Estimator *estimator, int gpus, Arena *arena) {
  const Space *space = &estimator->space;
  OptionsList meshes = list_meshes(space, gpus, arena);
  LeadList leads = {0};
  for (Options *mesh = meshes.items; mesh < meshes.items + meshes.count; mesh++) {
    if (!make_lean(space, mesh, arena))
      continue;
    OptionsList settings = list_zero_and_offload(space, mesh, arena);
    for (int i = 0; i < settings.count; i++) {
      Lead lead = {settings.items[i], bound_overflow(estimator, &settings.items[i]), leads.count};
      LIST_PUSH(arena, leads, lead);
    }
  }
  if (leads.count)
    qsort(leads.items, (size_t)leads.count, sizeof *leads.items, by_overflow);
  return leads;
}

static bool estimate_leads(Search *search, Estimator *estimator, const Module *draft,
                           const LeadList *leads) {
  int64_t work_limit = estimator->sampler.work + SAMPLING_WORK;
  double leanest = INFINITY;
  for (int i = 0; i < leads->count && leanest > comfortable; i++) {
    const Lead *lead = &leads->items[i];
    if (i >= MIN_ESTIMATES && (lead->overflow > 1 || estimator->sampler.work > work_limit))
      break;
    const Sample *sample = sample_setting(estimator, &lead->options);
    if (!sample)
      return false;
    Options options = options_to_compile(&lead->options, sample, draft);
    Candidate candidate = estimate_candidate(estimator, &options, sample, (double)options.memory);
    candidate.options = options_copy(&options, &search->arena);
    LIST_PUSH(&search->arena, search->candidates, candidate);
    leanest = fmin(leanest, overflow(&candidate));
  }
  search->ruled_out = leads->count - search->candidates.count;
  return true;
}

static Candidate *leanest_estimate(const Search *search) {
  Candidate *leanest = NULL;
  for (int i = 0; i < search->candidates.count; i++) {
    Candidate *candidate = &search->candidates.items[i];
    if (!candidate->compiled && (!leanest || overflow(candidate) < overflow(leanest)))
      leanest = candidate;
  }
  return leanest;
}

// The other estimates are taken to be as much too low as this one.
static void correct_estimates(Search *search, const MemoryUse *estimate, const MemoryUse *actual) {
  double device = fmax((double)actual->peak / fmax((double)estimate->peak, 1), 1);
  for (int i = 0; i < search->candidates.count; i++) {
    Candidate *candidate = &search->candidates.items[i];
    if (candidate->compiled)
      continue;
    scale_memory(&candidate->memory, device);
    candidate->verdict = judge_memory(candidate, (double)candidate->options.memory);
  }
}

static bool compile_estimate(Search *search, Candidate *candidate, const Module *draft,
                             FILE *errors) {
  Module *module = compile_to_fit(draft, &candidate->options, errors);
  if (!module)
    return false;
  MemoryUse estimate = candidate->memory;
  *candidate = compiled_candidate(module);
  candidate->options = options_copy(&module->options, &search->arena);
  candidate->options.shed = NULL;
  if (candidate->verdict == VERDICT_FITS) {
    search->winner = module;
    search->plan_count = 1;
  } else {
    correct_estimates(search, &estimate, &candidate->memory);
    module_free(module);
  }
  return true;
}

// With no plan, an estimate that fits and was never compiled would only mislead.
static void drop_unproven(Search *search) {
  int kept = 0;
  for (int i = 0; i < search->candidates.count; i++)
    if (search->candidates.items[i].verdict != VERDICT_FITS)
      search->candidates.items[kept++] = search->candidates.items[i];
  search->candidates.count = kept;
}

bool find_lean_plan(Search *search, Estimator *estimator, const Module *draft, FILE *errors) {
  Arena scratch = {0};
  LeadList leads = list_leads(estimator, search->gpus, &scratch);
  bool ok = estimate_leads(search, estimator, draft, &leads);
  arena_free(&scratch);
  for (int i = 0; ok && i < MAX_COMPILATIONS && !search->winner; i++) {
    Candidate *next = leanest_estimate(search);
    if (!next || overflow(next) > (i ? corrected_near_miss : near_miss))
      break;
    ok = compile_estimate(search, next, draft, errors);
  }
  if (!search->winner)
    drop_unproven(search);
  rank_candidates(search);
  return ok;
}
