// RUN/checkpoints/best.json, which names the checkpoint with the lowest held-out loss so far.
#ifndef MLC_RUNTIME_CHECKPOINT_BEST_H
#define MLC_RUNTIME_CHECKPOINT_BEST_H

#include "runtime/support/failure.h"

#include <stdint.h>

typedef struct {
  int64_t step; // 0 for none
  float loss;
  uint32_t held_out;      // a checksum of the examples that the losses are of
  int64_t evaluated_step; // the latest
  int64_t stalls;         // the evaluations after `step`
} Best;

// A run without the file has no best step.
bool best_read(const char *run, Best *best, Failure *failure);
// Replaces the file whole, or removes it where there is no best step. It needs the run's lock.
bool best_write(const char *run, const Best *best, Failure *failure);
// Takes an evaluation into account, and returns whether it is the new best. A step that is
// evaluated again, after a resume, stalls only once.
bool best_consider(Best *best, int64_t step, float loss);

#endif
