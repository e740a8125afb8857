// Brings the examples of a later step into memory while the rank computes, so that no step waits
// for a disk or a network. It copies nothing, and so takes no memory beyond the page cache.
#ifndef MLC_RUNTIME_DATA_PREFETCH_H
#define MLC_RUNTIME_DATA_PREFETCH_H

#include "runtime/data/dataset.h"

#include <pthread.h>

// The caller fills in the first three.
typedef struct {
  const Dataset *dataset;
  const MlcStage *stage;
  Place place;
  int64_t step;
  pthread_t thread;
  bool is_running;
} Prefetch;

// Waits for the step that was begun before, and begins this one.
void prefetch_begin(Prefetch *prefetch, int64_t step);
// Call it before the dataset closes.
void prefetch_wait(Prefetch *prefetch);

#endif
