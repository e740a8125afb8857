// A lead is first a mesh, with a bound from the coarser meshes that have been sampled. When its
// turn comes it is sampled itself, and gives a lead for each choice of ZeRO, offload,
// microbatch and overlap. Such a setting's bound is tightened before it is sampled in turn, and
// gives an estimate for each schedule.
#include "search/frontier.h"

#include <assert.h>
#include <math.h>

#include "support/numbers.h"

// In compiled nodes.
enum { SAMPLING_WORK = 200000 };

// A bound's bytes may be this much too high.
static const double bytes_doubt = 1.1;
// Shares of the budget: below the first a plan has room to spare, and a smaller saving than the
// second is worth no time.
static const double roomy_share = 0.8, worthwhile_saving = 0.05;
// A lead goes back in line if its bound has risen by more than this.
static const double noticeable_rise = 1.002;

struct Lead {
  Options options;
  Bound bound;
  bool is_mesh;
};

static void push_lead(Frontier *frontier, Lead *lead) {
  LIST_PUSH(&frontier->arena, frontier->heap, lead);
  Lead **heap = frontier->heap.items;
  int place = frontier->heap.count - 1;
  for (; place && heap[(place - 1) / 2]->bound.seconds > lead->bound.seconds;
       place = (place - 1) / 2)
    heap[place] = heap[(place - 1) / 2];
  heap[place] = lead;
}

static Lead *pop_lead(Frontier *frontier) {
  Lead **heap = frontier->heap.items, *first = heap[0], *last = heap[--frontier->heap.count];
  int place = 0, count = frontier->heap.count;
  for (int child; (child = 2 * place + 1) < count; place = child) {
    child += child + 1 < count && heap[child + 1]->bound.seconds < heap[child]->bound.seconds;
    if (heap[child]->bound.seconds >= last->bound.seconds)
      break;
    heap[place] = heap[child];
  }
  heap[place] = last;
  return first;
}

// How many times over the nearer of the two budgets it needs.
static double lead_overflow(const Lead *lead) {
  return fmax(lead->bound.bytes / (double)lead->options.memory,
              lead->bound.host_bytes / lead->options.cluster.host_memory);
}

static void add_lead(Frontier *frontier, Lead lead) {
  if (lead_overflow(&lead) > bytes_doubt) {
    frontier->ruled_out++;
    return;
  }
  Lead *copy = ARENA_NEW(&frontier->arena, Lead);
  *copy = lead;
  push_lead(frontier, copy);
}

static bool same_axes(const Options *a, const Options *b) {
  return a->tp == b->tp && a->cp == b->cp && a->ep == b->ep;
}

// Whether an axis should be no more efficient at the second size. A power of two pads the least.
static bool is_coarser(int ways, int than) {
  return than % ways == 0 || (ways < than && !(ways & (ways - 1)));
}

static const Sample *reference_sample(const Frontier *frontier, const Options *taken) {
  return known_sample(&frontier->estimator->sampler, taken, false);
}

static double rank_seconds(const Frontier *frontier, const Options *taken) {
  const Sample *sample = reference_sample(frontier, taken);
  double hidden = taken->overlap == OVERLAP_AUTO ? sample->exposed_seconds : 0;
  return (sample->microbatch_seconds - hidden) * taken->tp * taken->cp;
}

// The reference that has the most to say of this mesh: its own, or else the least efficient of the
// coarser ones.
static const Options *best_reference(const Frontier *frontier, const Options *mesh) {
  const Options *best = frontier->references.items;
  double most = 0;
  for (int i = 0; i < frontier->references.count; i++) {
    const Options *taken = &frontier->references.items[i];
    if (same_axes(taken, mesh))
      return taken;
    if (is_coarser(taken->tp, mesh->tp) && is_coarser(taken->cp, mesh->cp) &&
        is_coarser(taken->ep, mesh->ep) && rank_seconds(frontier, taken) > most) {
      best = taken;
      most = rank_seconds(frontier, taken);
    }
  }
  return best;
}

static bool has_reference(const Frontier *frontier, const Options *mesh) {
  return frontier->references.count && same_axes(best_reference(frontier, mesh), mesh);
}

// The mesh with only that one of tp and cp.
static Options axis_alone(const Options *mesh, Choice axis, int ways) {
  Options alone = *mesh;
  alone.tp = alone.cp = alone.ep = 1;
  *axis_ways(&alone, axis) = ways;
  return alone;
}

// What the mesh's time is multiplied by for the one of tp and cp that its reference leaves out.
static double other_axis_loss(const Frontier *frontier, const Options *mesh, const Options *taken) {
  if (same_axes(mesh, taken) || (taken->tp > 1) == (taken->cp > 1))
    return 1;
  Options alone =
      taken->tp > 1 ? axis_alone(mesh, CHOICE_CP, mesh->cp) : axis_alone(mesh, CHOICE_TP, mesh->tp);
  return rank_seconds(frontier, best_reference(frontier, &alone)) /
         rank_seconds(frontier, frontier->references.items);
}

// Goes up the powers of two on each axis alone, since one poor sample there rules out many meshes.
static Options next_to_sample(const Frontier *frontier, const Options *mesh) {
  for (int ways = 2; ways < 2 * greatest(mesh->tp, mesh->cp); ways *= 2) {
    Options steps[] = {axis_alone(mesh, CHOICE_TP, (int)least(ways, mesh->tp)),
                       axis_alone(mesh, CHOICE_CP, (int)least(ways, mesh->cp))};
    for (int i = 0; i < COUNT_OF(steps); i++)
      if (!has_reference(frontier, &steps[i]))
        return steps[i];
  }
  return *mesh;
}

// Whether the first is the second, with no more ZeRO and no more offload. With one microbatch,
// ZeRO's later stages cost no more transfers, and every stage has ways in which it may be faster
// than ZeRO 0.
static bool is_plainer(const Options *plain, const Options *options, int microbatches) {
  bool less_zero = plain->zero == options->zero ||
                   (plain->zero && plain->zero < options->zero && microbatches > 2);
  return less_zero && !(plain->offload & ~options->offload);
}

typedef LIST(Lead) LeadList;

static bool makes_needless(const Lead *plain, const Lead *lead) {
  double budget = (double)lead->options.memory;
  return plain->bound.plain_bytes < roomy_share * budget ||
         (lead_overflow(plain) < roomy_share &&
          plain->bound.plain_bytes - lead->bound.plain_bytes < worthwhile_saving * budget);
}

// A mesh's best reference, with its time made worse by what other references show.
typedef struct {
  const Options *taken;
  Sample sample;
} Reference;

static Reference reference_for(const Frontier *frontier, const Options *mesh) {
  const Options *taken = best_reference(frontier, mesh);
  Reference reference = {taken, *reference_sample(frontier, taken)};
  double loss = other_axis_loss(frontier, mesh, taken);
  reference.sample.microbatch_seconds *= loss;
  reference.sample.exposed_seconds *= loss;
  return reference;
}

static void add_setting(Frontier *frontier, const Options *options, const Reference *reference,
                        int first_alike, LeadList *leads, Arena *scratch) {
  int microbatches = count_iterations(&frontier->estimator->space, options);
  Sample sample = hoped_sample(frontier->estimator, options, reference->taken, &reference->sample);
  Lead lead = {*options, bound_candidate(frontier->estimator, options, &sample), false};
  for (int i = first_alike; i < leads->count; i++)
    if (is_plainer(&leads->items[i].options, options, microbatches) &&
        makes_needless(&leads->items[i], &lead))
      return;
  LIST_PUSH(scratch, *leads, lead);
}

static void add_settings(Frontier *frontier, const Options *base, const Reference *reference,
                         LeadList *leads, Arena *scratch) {
  OptionsList settings = list_zero_and_offload(&frontier->estimator->space, base, scratch);
  for (int i = 0, first_alike = leads->count; i < settings.count; i++) {
    Options options = settings.items[i];
    add_setting(frontier, &options, reference, first_alike, leads, scratch);
    // `auto` recomputes nothing that is on the host, though that would spare the link.
    if (options.recompute == RECOMPUTE_AUTO && options.offload & 1U << OFFLOAD_ACTIVATIONS) {
      options.recompute = RECOMPUTE_FULL;
      add_setting(frontier, &options, reference, first_alike, leads, scratch);
    }
  }
}

// What costs time to save memory is left out where a plainer setting has memory to spare.
static LeadList list_settings(Frontier *frontier, const Options *mesh, Arena *scratch) {
  const Space *space = &frontier->estimator->space;
  Reference reference = reference_for(frontier, mesh);
  SizeList sizes = list_microbatches(space, mesh, scratch);
  LeadList leads = {0};
  for (int i = 0; i < sizes.count; i++) {
    Options sized = *mesh;
    sized.microbatch = sizes.items[i];
    OptionsList overlaps = list_overlaps(space, &sized, scratch);
    for (int j = 0; j < overlaps.count; j++)
      add_settings(frontier, &overlaps.items[j], &reference, &leads, scratch);
  }
  assert(leads.count);
  return leads;
}

// The fastest setting that may fit, or else the leanest.
static Lead mesh_lead(Frontier *frontier, const Options *mesh) {
  Arena scratch = {0};
  LeadList leads = list_settings(frontier, mesh, &scratch);
  Lead best = leads.items[0];
  for (const Lead *lead = leads.items; lead < leads.items + leads.count; lead++)
    if (lead_overflow(&best) > bytes_doubt
            ? lead_overflow(lead) < lead_overflow(&best)
            : lead_overflow(lead) <= bytes_doubt && lead->bound.seconds < best.bound.seconds)
      best = *lead;
  arena_free(&scratch);
  return lead_overflow(&best) > bytes_doubt ? best : (Lead){*mesh, best.bound, true};
}

static void note_reference(Frontier *frontier, const Options *mesh) {
  Options options = reference_options(frontier->estimator, mesh);
  if (reference_sample(frontier, &options) && !has_reference(frontier, mesh))
    LIST_PUSH(&frontier->arena, frontier->references, options);
}

int64_t search_effort(int gpus) {
  enum { GPUS_IN_STEP = 1024, MAX_EFFORT = 3 };
  return least(divide_up(gpus, GPUS_IN_STEP), MAX_EFFORT);
}

void frontier_start(Frontier *frontier, Estimator *estimator, int gpus) {
  *frontier =
      (Frontier){.estimator = estimator,
                 .work_limit = estimator->sampler.work + SAMPLING_WORK * search_effort(gpus)};
  Options single = unsplit_reference_options(estimator);
  note_reference(frontier, &single);
  OptionsList meshes = list_meshes(&estimator->space, gpus, &frontier->arena);
  for (int i = 0; i < meshes.count; i++) {
    note_reference(frontier, &meshes.items[i]);
    add_lead(frontier, mesh_lead(frontier, &meshes.items[i]));
  }
}

void frontier_free(Frontier *frontier) {
  arena_free(&frontier->arena);
}

static bool open_mesh(Frontier *frontier, const Lead *lead) {
  const Options *mesh = &lead->options;
  while (!has_reference(frontier, mesh)) {
    Lead renewed = mesh_lead(frontier, mesh);
    if (!renewed.is_mesh || renewed.bound.seconds > lead->bound.seconds * noticeable_rise) {
      add_lead(frontier, renewed);
      return true;
    }
    Options next = next_to_sample(frontier, mesh);
    Options options = reference_options(frontier->estimator, &next);
    if (!take_sample(&frontier->estimator->sampler, &options, false))
      return false;
    note_reference(frontier, &next);
  }
  Arena scratch = {0};
  LeadList leads = list_settings(frontier, mesh, &scratch);
  for (int i = 0; i < leads.count; i++)
    add_lead(frontier, leads.items[i]);
  arena_free(&scratch);
  return true;
}

// Lowers `fastest` to any estimate that fits.
static bool enter_setting(Frontier *frontier, const Options *setting, double *fastest) {
  Estimator *estimator = frontier->estimator;
  if (!frontier->entrants.count) // however much the references have taken
    frontier->work_limit =
        greatest(frontier->work_limit, estimator->sampler.work + SAMPLING_WORK * 2 / 3);
  const Sample *sample = sample_setting(estimator, setting);
  if (!sample)
    return false;
  Arena scratch = {0};
  OptionsList schedules = list_schedules(&estimator->space, setting, &scratch);
  for (const Options *options = schedules.items; options < schedules.items + schedules.count;
       options++) {
    if (!has_few_enough_microbatches(&estimator->space, options))
      continue;
    Candidate candidate = estimate_candidate(estimator, options, sample, (double)options->memory);
    LIST_PUSH(&frontier->arena, frontier->entrants, (Entrant){candidate, sample, false});
    if (candidate.verdict == VERDICT_FITS)
      *fastest = fmin(*fastest, candidate.time.step_seconds);
  }
  arena_free(&scratch);
  return true;
}

// The best time over the schedules, with the real stages and a hoped sample. Infinite if none fits.
static double tight_bound(Frontier *frontier, const Options *setting) {
  Arena scratch = {0};
  Reference reference = reference_for(frontier, setting);
  Sample sample = hoped_sample(frontier->estimator, setting, reference.taken, &reference.sample);
  OptionsList schedules = list_schedules(&frontier->estimator->space, setting, &scratch);
  double seconds = INFINITY, budget = (double)setting->memory;
  for (int i = 0; i < schedules.count; i++) {
    Candidate hoped = estimate_candidate(frontier->estimator, &schedules.items[i], &sample, budget);
    if ((double)hoped.memory.peak <= bytes_doubt * budget)
      seconds = fmin(seconds, hoped.time.step_seconds);
  }
  arena_free(&scratch);
  return seconds;
}

static bool open_setting(Frontier *frontier, Lead *lead, double *fastest) {
  double seconds = tight_bound(frontier, &lead->options);
  if (seconds <= lead->bound.seconds * noticeable_rise)
    return enter_setting(frontier, &lead->options, fastest);
  lead->bound.seconds = seconds;
  if (isfinite(seconds))
    push_lead(frontier, lead);
  else
    frontier->ruled_out++;
  return true;
}

static bool may_work(const Frontier *frontier, double fastest) {
  return frontier->estimator->sampler.work < frontier->work_limit || !frontier->entrants.count ||
         (frontier->persists && isinf(fastest));
}

bool frontier_advance(Frontier *frontier, double seconds, double margin) {
  bool ok = true;
  while (ok && frontier->heap.count && frontier->heap.items[0]->bound.seconds <= margin * seconds &&
         may_work(frontier, seconds)) {
    Lead *lead = pop_lead(frontier);
    ok = lead->is_mesh ? open_mesh(frontier, lead) : open_setting(frontier, lead, &seconds);
  }
  return ok;
}
