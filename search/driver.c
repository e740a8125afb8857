// The search goes in rounds, as model-based optimisation does. Each round
//   1. corrects every estimate by how far the estimates of similar, compiled candidates were out;
//   2. lets the frontier add the estimates that might now win;
//   3. compiles the most promising.
// If `--tp 2 --pp 4` was estimated at 1.0 s and compiles to 1.1 s, the same with another ZeRO stage
// goes up by nearly 10%, and `--tp 8 --pp 1` stays as it was. The rounds end when no estimate could
// win even if it were as far out as is likely, or when the compilations are spent.
#include "search/driver.h"

#include <math.h>

#include "search/candidate.h"
#include "search/fit/fit.h"
#include "search/frontier.h"
#include "search/threads.h"
#include "support/numbers.h"

// The answer must not depend on the machine, so neither does the size of a round, and work is
// counted in compiled nodes and not in seconds. The limits for speed grow with search_effort.
enum {
  ROUND_SIZE = 2, // for speed; for memory the first plan will do
  COMPILING_WORK = 240000,
  MIN_COMPILATIONS = 8,         // however large the model
  PERSISTENT_COMPILATIONS = 24, // while a plan is known to exist, and none has been found
  MEMORY_COMPILATIONS = 3,
  RECOMPUTING_WORK = 2, // `--recompute auto` counts as so many more compilations
  PLANS_WANTED = 4,
};

// An estimate's doubt is the share by which it may be out. It grows with the distance to the
// nearest compiled candidate, up to a limit. That of a pipeline is twice as large.
static const double doubt_per_distance = 0.012, max_doubt = 0.08;
// The share of the budget by which recomputation may do better than estimated.
static const double recomputation_doubt = 0.15;
// A correction from within the first distance is trusted, and one from the second hardly counts.
static const double near = 2, far = 8;
// Shares of its time by which a candidate is held back: for perhaps not fitting as it is, and for
// each feature beyond the simplest.
static const double risk_handicap = 0.04, extra_handicap = 0.003;
// The table is not filled up with plans that are slower than the best by more than this.
static const double widest_gap = 1.25;

// By what factors an estimate was out, with no recomputation unless that was pinned.
typedef struct {
  Options options;
  double time, memory;
} Correction;

typedef struct {
  Search *search;
  Goal goal;
  Estimator *estimator;
  Frontier frontier;
  LIST(Correction) corrections;
  int compilations;
  double best_seconds;
} Driver;

// One candidate's compilation, on a thread of its own.
typedef struct {
  const Driver *driver;
  Estimate *estimate;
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

// The mean of the corrections, weighted by inverse distance. Returns the least distance.
// A pipeline's estimate errs in ways of its own, so it says nothing of a plan with one stage.
static double correction_for(const Driver *driver, const Options *options, Correction *mean) {
  double nearest = far, total = pow(far, -4);
  *mean = (Correction){.time = total, .memory = total};
  for (int i = 0; i < driver->corrections.count; i++) {
    const Correction *known = &driver->corrections.items[i];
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

// A factor on a candidate's time, for the order of compilation. A plan that recomputes takes
// several compilations, and its estimate is the least certain. Among equals the simplest goes
// first.
static double handicap(const Candidate *candidate, double doubt) {
  const Options *options = &candidate->options;
  double fullness = (double)candidate->memory.peak / (double)options->memory;
  double risk =
      candidate->recomputed > 0 ? 1 : fmin(fmax((fullness - 1) / (doubt + 1e-9) + 1, 0), 1);
  if (candidate->recomputed > 0 && options->schedule == SCHEDULE_ZERO_BUBBLE)
    risk *= 3; // what is recomputed waits for the delayed weight gradients too
  int extras = (options->zero > ZERO_STATE) + (options->chunks > 1) + 2 * (options->offload != 0);
  return fmax(fullness, 1) + risk_handicap * risk + extra_handicap * extras;
}

// Estimates the candidate again, with the corrections. Returns its priority, of which the lowest is
// compiled first; infinity if it can neither fit nor get below `bar` seconds.
static double revise(Driver *driver, Estimate *estimate, double bar) {
  Options options = estimate->candidate.options;
  Correction correction;
  double nearest = correction_for(driver, &options, &correction);
  double doubt = fmin(doubt_per_distance * nearest, max_doubt) * (options.pp > 1 ? 2 : 1);
  double budget = (double)options.memory / correction.memory;
  Candidate *candidate = &estimate->candidate;
  Candidate best_case = *candidate =
      estimate_candidate(driver->estimator, &options, estimate->sample, budget);
  if (best_case.verdict != VERDICT_FITS || best_case.recomputed > 0) {
    double slack = options.recompute == RECOMPUTE_AUTO ? recomputation_doubt
                   : driver->goal == GOAL_MEMORY       ? fmin(2 * doubt, recomputation_doubt)
                                                       : doubt / 2;
    best_case =
        estimate_candidate(driver->estimator, &options, estimate->sample, budget * (1 + slack));
  }
  candidate->time.step_seconds *= correction.time;
  scale_memory(&candidate->memory, correction.memory);
  // A correction from afar need not apply at all.
  double kindest = nearest > near ? fmin(correction.time, 1) : correction.time;
  if (best_case.verdict != VERDICT_FITS ||
      best_case.time.step_seconds * kindest * (1 - doubt) >= bar)
    return INFINITY;
  if (driver->goal == GOAL_MEMORY)
    return overflow(candidate);
  return candidate->time.step_seconds * (1 - doubt / 8) * handicap(candidate, doubt / 2);
}

// Does what compile_module would, and shares the early passes between the trials of `auto`.
static void *run_job(void *context) {
  Job *job = context;
  const Estimator *estimator = job->driver->estimator;
  FILE *errors = estimator->sampler.errors;
  Options options =
      options_to_compile(estimator, &job->estimate->candidate.options, job->estimate->sample);
  Module *local = compile_draft(estimator->draft, &options, "training", errors);
  Module *module = local ? compile_exactly(local, &local->options, NULL, NULL, errors) : NULL;
  if (module)
    job->plain = job->result = compiled_candidate(module);
  if (module && job->may_recompute && !fits_device(module)) {
    if (options.recompute == RECOMPUTE_AUTO)
      module = recompute_to_fit(local, module, errors);
    if (job->driver->goal == GOAL_MEMORY)
      module = shrink_tiles_to_fit(estimator->draft, &options, module, errors);
    if (module)
      job->result = compiled_candidate(module);
  }
  module_free(local);
  job->module = module;
  return NULL;
}

static bool needs_recomputation(const Estimate *estimate) {
  const Candidate *candidate = &estimate->candidate;
  return candidate->options.recompute == RECOMPUTE_AUTO &&
         (estimate->overflowed || candidate->recomputed > 0 || candidate->verdict != VERDICT_FITS);
}

// Keeps the module if it is the fastest plan so far, and frees it otherwise.
static void note_plan(Driver *driver, Module *module, const Candidate *figures) {
  Search *search = driver->search;
  search->plan_count += figures->verdict == VERDICT_FITS;
  bool wins = candidate_cost(figures, GOAL_SPEED) < driver->best_seconds;
  driver->best_seconds = wins ? figures->time.step_seconds : driver->best_seconds;
  module_free(wins ? search->winner : module);
  search->winner = wins ? module : search->winner;
}

static void note_result(Driver *driver, Job *job) {
  Estimate *estimate = job->estimate;
  const Options *options = &estimate->candidate.options;
  Candidate expected = estimate_candidate(driver->estimator, options, estimate->sample, INFINITY);
  LIST_PUSH(&driver->frontier.arena, driver->corrections,
            (Correction){*options, job->plain.time.step_seconds / expected.time.step_seconds,
                         (double)job->plain.memory.peak / (double)expected.memory.peak});
  estimate->overflowed = job->plain.verdict == VERDICT_TOO_LARGE;
  driver->compilations += 1 + (estimate->overflowed && job->may_recompute) * RECOMPUTING_WORK;
  // One that has yet to try recomputation stays an estimate, and may be picked again.
  if (!estimate->overflowed || job->may_recompute || options->recompute != RECOMPUTE_AUTO)
    estimate->candidate = candidate_copy(&job->result, &driver->frontier.arena);
  note_plan(driver, job->module, &job->result);
}

static int64_t compilations_left(const Driver *driver) {
  const Search *search = driver->search;
  if (driver->goal == GOAL_MEMORY)
    return search->winner ? 0 : MEMORY_COMPILATIONS - driver->corrections.count;
  int64_t affordable =
      max(COMPILING_WORK / driver->estimator->draft->nodes.count, MIN_COMPILATIONS) *
      search_effort(search->gpus);
  if (driver->frontier.persists && !search->winner)
    affordable = max(affordable, PERSISTENT_COMPILATIONS);
  return affordable - driver->compilations;
}

// Returns each estimate's priority. They last as long as the frontier.
static double *revise_all(Driver *driver) {
  Frontier *frontier = &driver->frontier;
  double *priorities = ARENA_ARRAY(&frontier->arena, double, frontier->estimates.count);
  double bar = driver->best_seconds * (driver->search->plan_count < PLANS_WANTED ? widest_gap : 1);
  bool affords_recomputation =
      driver->goal == GOAL_MEMORY ||
      compilations_left(driver) >= (int64_t)ROUND_SIZE * (1 + RECOMPUTING_WORK);
  for (int i = 0; i < frontier->estimates.count; i++) {
    Estimate *estimate = &frontier->estimates.items[i];
    priorities[i] = estimate->candidate.compiled ? INFINITY : revise(driver, estimate, bar);
    if (!affords_recomputation && needs_recomputation(estimate))
      priorities[i] = INFINITY;
  }
  return priorities;
}

// Fills in the next round's jobs, and returns their number. A later pick is marked down for being
// like the first, whose result will tell much about it.
static int pick_round(Driver *driver, Job *jobs) {
  Frontier *frontier = &driver->frontier;
  double *priorities = revise_all(driver);
  int known = frontier->estimates.count, count = 0;
  frontier_advance(frontier);
  if (known < frontier->estimates.count)
    priorities = revise_all(driver);
  for (; count < (driver->goal == GOAL_SPEED ? ROUND_SIZE : 1); count++) {
    double lowest = INFINITY;
    int pick = 0;
    for (int i = 0; i < frontier->estimates.count; i++) {
      double priority = priorities[i];
      if (count && isfinite(priority))
        priority *= 1 + max_doubt / (2 + distance(&jobs->estimate->candidate.options,
                                                  &frontier->estimates.items[i].candidate.options));
      pick = priority < lowest ? i : pick;
      lowest = fmin(lowest, priority);
    }
    if (isinf(lowest))
      break;
    priorities[pick] = INFINITY;
    Estimate *estimate = &frontier->estimates.items[pick];
    jobs[count] =
        (Job){driver, estimate,
              .may_recompute = driver->goal == GOAL_MEMORY || needs_recomputation(estimate)};
  }
  return count;
}

static void run_rounds(Driver *driver) {
  bool *failed = &driver->estimator->sampler.failed;
  while (!*failed && compilations_left(driver) > 0) {
    Job jobs[ROUND_SIZE];
    int count = pick_round(driver, jobs);
    if (!count || *failed)
      return;
    run_together(run_job, jobs, sizeof *jobs, count);
    for (int i = 0; i < count; i++) {
      *failed |= !jobs[i].module;
      if (jobs[i].module)
        note_result(driver, &jobs[i]);
    }
  }
}

// Samples know only the first list of dimensions for tp, so the winner alone tries the second.
static void try_second_tp_list(Driver *driver) {
  const Estimator *estimator = driver->estimator;
  if (driver->goal == GOAL_MEMORY || estimator->space.asked.shard[SHARD_TP])
    return;
  Module *other = with_whole_attention_weights(estimator->draft, driver->search->winner,
                                               estimator->sampler.errors);
  if (!other)
    return;
  Candidate figures = compiled_candidate(other);
  LIST_PUSH(&driver->frontier.arena, driver->frontier.estimates, (Estimate){.candidate = figures});
  note_plan(driver, other, &figures);
}

// With no plan, an estimate that fits and was never compiled would only mislead, and is left out.
static void list_candidates(Driver *driver) {
  Frontier *frontier = &driver->frontier;
  Search *search = driver->search;
  revise_all(driver);
  for (int i = 0; i < frontier->estimates.count; i++) {
    const Candidate *candidate = &frontier->estimates.items[i].candidate;
    if (search->winner || candidate->verdict != VERDICT_FITS)
      LIST_PUSH(&search->arena, search->candidates, candidate_copy(candidate, &search->arena));
  }
  rank_candidates(search);
  search->ruled_out = frontier->ruled_out + frontier->heap.count;
}

// Going by speed takes long to show that nothing fits. So once the usual work has found no plan,
// the search asks by memory alone whether there is one. Only then does it go on, and if it still
// finds none, that answer stands.
void find_plans(Search *search, Estimator *estimator, Goal goal) {
  Driver driver = {search, goal, estimator, .best_seconds = INFINITY};
  Search fallback = {.gpus = search->gpus};
  frontier_start(&driver.frontier, estimator, goal, search->gpus);
  run_rounds(&driver);
  if (goal == GOAL_SPEED && !search->winner)
    find_plans(&fallback, estimator, GOAL_MEMORY);
  driver.frontier.persists = fallback.winner;
  if (fallback.winner)
    run_rounds(&driver);
  if (search->winner)
    try_second_tp_list(&driver);
  if (search->winner || goal == GOAL_MEMORY) {
    list_candidates(&driver);
    search_free(&fallback);
  } else {
    *search = fallback;
  }
  arena_free(&driver.frontier.arena);
}
