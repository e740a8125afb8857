// Combines the ranks' contributions to a collective.
#ifndef MLC_RUNTIME_CPU_REDUCE_H
#define MLC_RUNTIME_CPU_REDUCE_H

#include "runtime/mlc_program.h"

// result[i] = parts[0][i], parts[1][i], ... combined in that order. `result` may be one of the
// parts. A maximum or minimum with a NaN is NaN, integer sums wrap, a sum of booleans is their
// "or", and a 16-bit sum is rounded once, at the end.
void reduce_parts(DType dtype, MlcReduction reduction, const void *const *parts, int part_count,
                  int64_t count, void *result);

#endif
