// Maps a rank's elements to those of the whole tensor. The rank that holds columns 4 to 7 of a [2,
// 8] tensor has two runs of 4: local 0 is whole 4, and local 4 is whole 12.
#include "runtime/tensors/slice.h"

#include "runtime/support/numbers.h"

int64_t slice_elements(const Slice *slice) {
  int64_t count = 1;
  for (int i = 0; i < slice->rank; i++)
    count *= slice->dims[i].extent;
  return count;
}

// The longest stretch from `local` that is all one run, or all padding. Says which.
static bool stretch_at(const Slice *slice, int64_t local, SliceRun *run) {
  // The dimensions that the rank holds whole, at the end, make one block.
  int64_t block = 1;
  int last = slice->rank - 1;
  for (; last >= 0; last--) {
    const MlcDim *dim = &slice->dims[last];
    if (dim->extent != dim->size || position_at(&dim->start, &slice->place) != 0)
      break;
    block *= dim->size;
  }
  int64_t within = local % block, rest = local / block, stride = block;
  *run = (SliceRun){.local = local, .whole = within, .count = block - within};
  bool is_data = true;
  for (int i = last; i >= 0; i--) {
    const MlcDim *dim = &slice->dims[i];
    int64_t index = rest % dim->extent, position = position_at(&dim->start, &slice->place) + index;
    is_data &= position < dim->size;
    if (i == last) {
      int64_t blocks = dim->extent - index;
      run->count = (is_data ? min(blocks, dim->size - position) : blocks) * block - within;
    }
    run->whole += position * stride;
    stride *= dim->size;
    rest /= dim->extent;
  }
  return is_data;
}

bool slice_next_run(const Slice *slice, int64_t end, SliceRun *run) {
  while (run->local + run->count < end)
    if (stretch_at(slice, run->local + run->count, run)) {
      run->count = min(run->count, end - run->local);
      return true;
    }
  return false;
}
