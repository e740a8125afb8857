// The search goes in rounds. Each corrects the frontier's estimates, its entrants, by what has been
// compiled so far, and lets the frontier add those that might now win. It then compiles the two
// most promising. An entrant that could not win even if its estimate were out is never compiled.
#include "search/driver.h"

#include <math.h>

#include "search/candidate.h"
#include "search/fit/fit.h"
#include "search/frontier.h"
#include "search/lean.h"
#include "search/threads.h"
#include "support/numbers.h"

// The answer must not depend on the machine, so neither does the size of a round, and work is
// counted in compiled nodes and not in seconds.
enum {
  ROUND_SIZE = 2,
  COMPILING_WORK = 240000,
  MIN_COMPILATIONS = 8,
  MAX_COMPILATIONS = 24, // where the frontier persists, and nothing fits yet
  RECOMPUTING_WORK = 2,  // as so many more compilations
  PLANS_WANTED = 4,
};

// How far an estimate may be out, for each step of distance to a compiled candidate and at the
// most. That of a pipeline may be out by twice as much.
static const double doubt_in_step = 0.012, max_doubt = 0.08;
// The share of the budget by which recomputation may do better than estimated.
static const double recomputation_doubt = 0.15;
// A correction from within the first distance is trusted, and one from the second hardly counts.
static const double near = 2, far = 8;
// Shares of its time by which an entrant is held back: for perhaps not fitting as it is, and for
// each feature beyond the plainest.
static const double risk_handicap = 0.04, extra_handicap = 0.003;
// The frontier estimates whatever has a bound within this factor of the fastest.
static const double bound_margin = 1.12;
// The table is not filled up with plans that are slower than the best by more than this.
static const double widest_gap = 1.25;

// By what factors an estimate was out, with no recomputation unless that was pinned.
typedef struct {
  Options options;
  double time, memory;
} Correction;

typedef struct {
  Search *search;
  Frontier frontier;
  const Module *draft;
  LIST(Correction) corrections;
  int compilations, plans;
  double best_seconds;
  FILE *errors;
} Finals;

typedef struct {
  const Finals *finals;
  int entrant;
  Options options;
  bool may_recompute;
  Candidate plain, result; // before `auto` recomputes anything, and after
  Module *module;          // NULL after an error
} Job;

// How unlike the errors of two estimates are likely to be.
static double distance(const Options *a, const Options *b) {
  bool is_piped = a->pp > 1 || b->pp > 1;
  return 2 * (a->tp != b->tp) + 2 * (a->cp != b->cp) + 2 * (a->ep != b->ep) + 2 * (a->pp != b->pp) +
         2 * ((a->pp > 1) != (b->pp > 1)) + 2 * (is_piped && a->schedule != b->schedule) +
         1.5 * (a->chunks != b->chunks) + (a->zero != b->zero) + 2 * (a->offload != b->offload) +
         2 * (a->recompute != b->recompute) + (a->overlap != b->overlap) +
         fmin(fabs(log2((double)a->microbatch / (double)b->microbatch)), 2);
}

// The mean of the corrections, in which the near ones count the most. Returns the least distance.
// A pipeline's estimate errs in ways of its own, so it says nothing of a plan with one stage.
static double correction_for(const Finals *finals, const Options *options, Correction *mean) {
  double nearest = far, total = pow(far, -4);
  *mean = (Correction){.time = total, .memory = total};
  for (int i = 0; i < finals->corrections.count; i++) {
    const Correction *known = &finals->corrections.items[i];
    if ((known->options.pp > 1) != (options->pp > 1))
      continue;
    double apart = distance(&known->options, options), weight = pow(apart + 0.01, -4);
    nearest = fmin(nearest, apart);
    total += weight;
    mean->time += weight * known->time;
    mean->memory += weight * known->memory;
  }
  mean->time /= total;
  mean->memory /= total;
  return nearest;
}

typedef struct {
  double hope; // the least that its step may turn out to take
  double turn; // the lowest is compiled first
} Prospect;

// A plan that recomputes takes several compilations, and its estimate is the least certain. Among
// equals, the plainest goes first.
static double handicap(const Candidate *candidate, double doubt) {
  const Options *options = &candidate->options;
  double fullness = (double)candidate->memory.peak / (double)options->memory;
  double risk =
      candidate->recomputed > 0 ? 1 : fmin(fmax((fullness - 1) / (doubt + 1e-9) + 1, 0), 1);
  if (candidate->recomputed > 0 && options->schedule == SCHEDULE_ZERO_BUBBLE)
    risk *= 3; // what is recomputed waits for the late weight gradients too
  int extras = (options->zero > ZERO_STATE) + (options->chunks > 1) + 2 * (options->offload != 0);
  return fmax(fullness, 1) + risk_handicap * risk + extra_handicap * extras;
}

// Estimates the entrant again.
static Prospect revise(Finals *finals, Entrant *entrant) {
  Options options = entrant->candidate.options;
  Correction correction;
  double nearest = correction_for(finals, &options, &correction);
  double doubt = fmin(doubt_in_step * nearest, max_doubt);
  doubt *= options.pp > 1 ? 2 : 1;
  double budget = (double)options.memory / correction.memory;
  Estimator *estimator = finals->frontier.estimator;
  Candidate *candidate = &entrant->candidate;
  Candidate hoped = *candidate = estimate_candidate(estimator, &options, entrant->sample, budget);
  if (hoped.verdict != VERDICT_FITS || hoped.recomputed > 0) {
    double slack = options.recompute == RECOMPUTE_AUTO ? recomputation_doubt : doubt / 2;
    hoped = estimate_candidate(estimator, &options, entrant->sample, budget * (1 + slack));
  }
  candidate->time.step_seconds *= correction.time;
  scale_memory(&candidate->memory, correction.memory);
  if (hoped.verdict != VERDICT_FITS)
    return (Prospect){INFINITY, INFINITY};
  // A correction from afar need not apply at all.
  double kindest = nearest > near ? fmin(correction.time, 1) : correction.time;
  return (Prospect){hoped.time.step_seconds * kindest * (1 - doubt),
                    candidate->time.step_seconds * (1 - doubt / 8) *
                        handicap(candidate, doubt / 2)};
}

// Does what compile_module would, and shares the early passes between the trials of `auto`.
static void *run_job(void *context) {
  Job *job = context;
  FILE *errors = job->finals->errors;
  Module *local = compile_draft(job->finals->draft, &job->options, "training", errors);
  job->module = local ? compile_exactly(local, &local->options, NULL, NULL, errors) : NULL;
  if (job->module)
    job->plain = job->result = compiled_candidate(job->module);
  if (job->module && job->may_recompute && !fits_device(job->module)) {
    job->module = recompute_to_fit(local, job->module, errors);
    if (job->module)
      job->result = compiled_candidate(job->module);
  }
  module_free(local);
  return NULL;
}

static bool needs_recomputation(const Entrant *entrant) {
  const Candidate *candidate = &entrant->candidate;
  return candidate->options.recompute == RECOMPUTE_AUTO &&
         (entrant->overflowed || candidate->recomputed > 0 || candidate->verdict != VERDICT_FITS);
}

static Job make_job(const Finals *finals, int index) {
  const Entrant *entrant = &finals->frontier.entrants.items[index];
  return (Job){finals, index,
               options_to_compile(&entrant->candidate.options, entrant->sample, finals->draft),
               .may_recompute = needs_recomputation(entrant)};
}

static void note_result(Finals *finals, Job *job) {
  Search *search = finals->search;
  Entrant *entrant = &finals->frontier.entrants.items[job->entrant];
  const Options *options = &entrant->candidate.options;
  Candidate expected =
      estimate_candidate(finals->frontier.estimator, options, entrant->sample, INFINITY);
  LIST_PUSH(&finals->frontier.arena, finals->corrections,
            (Correction){*options, job->plain.time.step_seconds / expected.time.step_seconds,
                         (double)job->plain.memory.peak / (double)expected.memory.peak});
  bool overflows = job->plain.verdict == VERDICT_TOO_LARGE;
  finals->compilations += 1 + (overflows && job->may_recompute) * RECOMPUTING_WORK;
  entrant->overflowed = overflows;
  if (!overflows || job->may_recompute || options->recompute != RECOMPUTE_AUTO) {
    entrant->candidate = job->result;
    entrant->candidate.options = options_copy(&job->result.options, &search->arena);
    entrant->candidate.options.shed = NULL;
  }
  bool fits = job->result.verdict == VERDICT_FITS;
  finals->plans += fits;
  if (fits && job->result.time.step_seconds < finals->best_seconds) {
    finals->best_seconds = job->result.time.step_seconds;
    module_free(search->winner);
    search->winner = job->module;
  } else {
    module_free(job->module);
  }
}

static bool compile_round(Finals *finals, const int *picks, int count) {
  Job jobs[ROUND_SIZE];
  for (int i = 0; i < count; i++)
    jobs[i] = make_job(finals, picks[i]);
  run_together(run_job, jobs, sizeof *jobs, count);
  bool ok = true;
  for (int i = 0; i < count; i++) {
    ok &= jobs[i].module != NULL;
    if (jobs[i].module)
      note_result(finals, &jobs[i]);
  }
  return ok;
}

// Picks among the hopes below the bar. A later pick is marked down for being like the first, whose
// result will tell much about it.
static int pick_next(const Finals *finals, Prospect *prospects, double bar, int *picks) {
  const Entrant *entrants = finals->frontier.entrants.items;
  int count = 0;
  for (; count < ROUND_SIZE; count++) {
    double lowest = INFINITY;
    for (int i = 0; i < finals->frontier.entrants.count; i++) {
      double turn = prospects[i].hope < bar ? prospects[i].turn : INFINITY;
      if (count && isfinite(turn))
        turn *= 1 + max_doubt / (2 + distance(&entrants[picks[0]].candidate.options,
                                              &entrants[i].candidate.options));
      picks[count] = turn < lowest ? i : picks[count];
      lowest = fmin(lowest, turn);
    }
    if (isinf(lowest))
      break;
    prospects[picks[count]].hope = INFINITY;
  }
  return count;
}

static int64_t compilations_left(const Finals *finals) {
  int64_t affordable = greatest(COMPILING_WORK / finals->draft->nodes.count, MIN_COMPILATIONS);
  affordable *= search_effort(finals->search->gpus);
  if (finals->frontier.persists && !finals->plans)
    affordable = greatest(affordable, MAX_COMPILATIONS);
  return affordable - finals->compilations;
}

// Returns each entrant's prospect, and lowers `fastest` to any estimate that fits.
static Prospect *revise_all(Finals *finals, double *fastest, Arena *scratch) {
  Prospect *prospects = ARENA_ARRAY(scratch, Prospect, finals->frontier.entrants.count);
  bool affords_recomputation =
      compilations_left(finals) >= (int64_t)ROUND_SIZE * (1 + RECOMPUTING_WORK);
  for (int i = 0; i < finals->frontier.entrants.count; i++) {
    Entrant *entrant = &finals->frontier.entrants.items[i];
    prospects[i] =
        entrant->candidate.compiled ? (Prospect){INFINITY, INFINITY} : revise(finals, entrant);
    if (!affords_recomputation && needs_recomputation(entrant))
      prospects[i].hope = INFINITY;
    if (entrant->candidate.verdict == VERDICT_FITS)
      *fastest = fmin(*fastest, entrant->candidate.time.step_seconds);
  }
  return prospects;
}

// Returns how many it has picked for the next round, or -1 after an error.
static int pick_round(Finals *finals, int *picks) {
  Frontier *frontier = &finals->frontier;
  Arena scratch = {0};
  double fastest = INFINITY;
  Prospect *prospects = revise_all(finals, &fastest, &scratch);
  int known = frontier->entrants.count;
  bool ok = frontier_advance(frontier, fastest, bound_margin);
  if (known < frontier->entrants.count)
    prospects = revise_all(finals, &fastest, &scratch);
  double bar = finals->best_seconds * (finals->plans < PLANS_WANTED ? widest_gap : 1);
  int count = pick_next(finals, prospects, bar, picks);
  arena_free(&scratch);
  return ok ? count : -1;
}

static bool play_rounds(Finals *finals) {
  while (compilations_left(finals) > 0) {
    int picks[ROUND_SIZE] = {0}, count = pick_round(finals, picks);
    if (!count)
      break;
    if (count < 0 || !compile_round(finals, picks, count))
      return false;
  }
  return true;
}

// Samples know only the first list for tp.
static void try_second_list(Finals *finals) {
  Search *search = finals->search;
  if (finals->frontier.estimator->space.asked.shard[SHARD_TP])
    return;
  Module *other = with_whole_attention_weights(finals->draft, search->winner, finals->errors);
  if (!other)
    return;
  LIST_PUSH(&finals->frontier.arena, finals->frontier.entrants,
            (Entrant){.candidate = compiled_candidate(other)});
  finals->plans++;
  module_free(search->winner);
  search->winner = other;
}

static void list_candidates(Finals *finals) {
  Frontier *frontier = &finals->frontier;
  Search *search = finals->search;
  double fastest = INFINITY;
  revise_all(finals, &fastest, &frontier->arena);
  for (int i = 0; i < frontier->entrants.count; i++) {
    Candidate candidate = frontier->entrants.items[i].candidate;
    candidate.options = options_copy(&candidate.options, &search->arena);
    LIST_PUSH(&search->arena, search->candidates, candidate);
  }
  rank_candidates(search);
  search->plan_count = finals->plans;
  search->ruled_out = frontier->ruled_out + frontier->heap.count;
}

// Going by speed takes long to show that nothing fits. So once the usual work has found no plan,
// the search goes on only if a lean one exists, and falls back on that.
bool find_plans(Search *search, Estimator *estimator, const Module *draft, FILE *errors) {
  Finals finals = {search, .draft = draft, .best_seconds = INFINITY, .errors = errors};
  Search lean = {.gpus = search->gpus};
  frontier_start(&finals.frontier, estimator, search->gpus);
  bool ok = play_rounds(&finals);
  if (ok && !finals.plans) {
    ok = find_lean_plan(&lean, estimator, draft, errors);
    finals.frontier.persists = true;
    ok = ok && (!lean.winner || play_rounds(&finals));
  }
  if (finals.plans) {
    try_second_list(&finals);
    list_candidates(&finals);
    search_free(&lean);
  } else {
    search_free(search);
    *search = lean;
  }
  frontier_free(&finals.frontier);
  return ok;
}
