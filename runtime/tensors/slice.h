// A rank's part of a tensor, as runs of elements that are adjacent both in the rank's memory and in
// the whole tensor. Padding is in no run.
#ifndef MLC_RUNTIME_TENSORS_SLICE_H
#define MLC_RUNTIME_TENSORS_SLICE_H

#include "runtime/support/grid.h"

typedef struct {
  const MlcDim *dims;
  int rank;
  Place place;
} Slice;

// In elements.
typedef struct {
  int64_t local, whole, count;
} SliceRun;

// With padding.
int64_t slice_elements(const Slice *slice);
// Moves `run` on to the next run, cut off at local element `end`; false if there is none. To begin
// at element n, pass (SliceRun){.local = n}.
bool slice_next_run(const Slice *slice, int64_t end, SliceRun *run);

#endif
