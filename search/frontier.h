// Goes through the space from the lowest bound up, and estimates what might be fast enough.
#ifndef MLC_SEARCH_FRONTIER_H
#define MLC_SEARCH_FRONTIER_H

#include "search/estimator.h"

typedef struct {
  Candidate candidate;
  const Sample *sample;
  bool overflowed; // it was compiled with no recomputation, as estimated, and did not fit
} Entrant;

typedef struct Lead Lead;

typedef struct {
  Arena arena;
  Estimator *estimator;
  LIST(Lead *) heap;
  LIST(Options) references; // the options of those that have been sampled
  LIST(Entrant) entrants;
  int64_t ruled_out; // the leads that cannot fit
  int64_t work_limit;
  bool persists; // beyond the limit, until an estimate fits
} Frontier;

// A factor on the limits to the work. A larger cluster is worth a longer search.
int64_t search_effort(int gpus);

void frontier_start(Frontier *frontier, Estimator *estimator, int gpus);
void frontier_free(Frontier *frontier);

// Goes on until the next bound is more than `margin` times `seconds`, or times any new estimate
// that fits. False after an error.
bool frontier_advance(Frontier *frontier, double seconds, double margin);

#endif
