// Deterministic weighted sampling, by recursive bisection of the list of files. Of the first n
// examples that come to a group of files, its first half gives n times its share, rounded. So every
// stretch of the run has each file's share, to within one example for each halving.
//
// Weights of 3 and 1 draw from the files 0, 0, 1, 0, and then repeat.
#include "runtime/data/mix.h"

#include "runtime/support/failure.h"

#include <math.h>

__extension__ typedef __int128 Wide;

static const double resolution = 0x1p40;

int64_t *mix_bounds(const double *weights, int count) {
  double largest = 0;
  for (int i = 0; i < count; i++)
    largest = fmax(largest, weights[i]);
  int64_t *bounds = allocate_zeroed(count + 1, sizeof *bounds);
  for (int i = 0; i < count; i++)
    bounds[i + 1] = bounds[i] + (int64_t)ceil(weights[i] / largest * resolution);
  return bounds;
}

static int64_t rounded_share(int64_t examples, int64_t part, int64_t whole) {
  return (int64_t)(((Wide)examples * part + whole / 2) / whole);
}

int mix_draw(const int64_t *bounds, int count, int64_t position, int64_t *drawn) {
  int low = 0, high = count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    int64_t part = bounds[middle] - bounds[low], whole = bounds[high] - bounds[low];
    int64_t from_first_half = rounded_share(position, part, whole);
    if (rounded_share(position + 1, part, whole) > from_first_half) {
      position = from_first_half;
      high = middle;
    } else {
      position -= from_first_half;
      low = middle;
    }
  }
  *drawn = position;
  return low;
}
