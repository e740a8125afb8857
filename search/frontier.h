// Branch and bound over the search space: it estimates the candidates whose bounds might win.
#ifndef MLC_SEARCH_FRONTIER_H
#define MLC_SEARCH_FRONTIER_H

#include "search/estimator.h"

// A candidate that has been estimated, and perhaps compiled since.
typedef struct {
  Candidate candidate;
  const Sample *sample;
  bool overflowed; // it was compiled with no recomputation, as estimated, and did not fit
} Estimate;

typedef struct Branch Branch;

typedef struct {
  Arena arena;
  Estimator *estimator;
  Space space; // the estimator's, with this search's goal
  LIST(Branch *) heap;
  LIST(Estimate) estimates;
  int64_t pushed, ruled_out; // branches; the latter cannot fit
  int64_t work_limit;        // for Sampler.work
  bool persists;             // beyond that limit, until an estimate fits
} Frontier;

// A factor on the limits to the work. A larger cluster is worth a longer search.
int64_t search_effort(int gpus);

void frontier_start(Frontier *frontier, Estimator *estimator, Goal goal, int gpus);
// Adds estimates, until no bound that is left comes near the best of them or the work is spent.
void frontier_advance(Frontier *frontier);

#endif
