// Judges and ranks candidates.
#include "search/candidate.h"

#include <math.h>
#include <stdlib.h>

#include "support/numbers.h"

Candidate compiled_candidate(const Module *module) {
  Candidate candidate = {module->options,
                         count_step_microbatches(module),
                         .compiled = true,
                         .time = predict_step(module),
                         .memory = fullest_rank_memory(module),
                         .recomputed = recomputed_share(module)};
  candidate.verdict = judge_memory(&candidate, (double)module->options.memory);
  return candidate;
}

Verdict judge_memory(const Candidate *candidate, double budget) {
  const MemoryUse *use = &candidate->memory;
  if ((double)use->peak > budget)
    return VERDICT_TOO_LARGE;
  return (double)use->host > candidate->options.cluster.host_memory ? VERDICT_TOO_LARGE_FOR_HOST
                                                                    : VERDICT_FITS;
}

double overflow(const Candidate *candidate) {
  return fmax((double)candidate->memory.peak / (double)candidate->options.memory,
              (double)candidate->memory.host / candidate->options.cluster.host_memory);
}

double candidate_cost(const Candidate *candidate, Goal goal) {
  if (goal == GOAL_MEMORY)
    return overflow(candidate);
  return candidate->verdict == VERDICT_FITS ? candidate->time.step_seconds : INFINITY;
}

Candidate candidate_copy(const Candidate *candidate, Arena *arena) {
  Candidate copy = *candidate;
  copy.options.remat_permille = NULL;
  copy.options = options_copy(&copy.options, arena);
  return copy;
}

void scale_memory(MemoryUse *use, double factor) {
  int64_t peak = (int64_t)fmin((double)use->peak * factor, 0x1p62);
  use->activations = max(use->activations + peak - use->peak, 0);
  use->peak = use->parameters + use->gradients + use->optimizer + use->activations + use->workspace;
}

static int by_rank(const void *left, const void *right) {
  const Candidate *a = *(const Candidate *const *)left, *b = *(const Candidate *const *)right;
  bool a_fits = a->verdict == VERDICT_FITS, b_fits = b->verdict == VERDICT_FITS;
  if (a_fits != b_fits)
    return b_fits - a_fits;
  if (a_fits && a->compiled != b->compiled)
    return b->compiled - a->compiled;
  double difference =
      a_fits ? a->time.step_seconds - b->time.step_seconds : overflow(a) - overflow(b);
  return difference != 0 ? (difference > 0 ? 1 : -1) : (a > b) - (a < b);
}

// Sorts pointers, so that equals stay in their order on every system.
void rank_candidates(Search *search) {
  Arena scratch = {0};
  int count = search->candidates.count;
  Candidate *unranked = ARENA_ARRAY(&scratch, Candidate, count);
  const Candidate **order = ARENA_ARRAY(&scratch, const Candidate *, count);
  for (int i = 0; i < count; i++) {
    unranked[i] = search->candidates.items[i];
    order[i] = &unranked[i];
  }
  qsort(order, (size_t)count, sizeof *order, by_rank);
  for (int i = 0; i < count; i++)
    search->candidates.items[i] = *order[i];
  arena_free(&scratch);
}
