// A weighted mix of files: which of them gives each example of the run. Like the shuffle, it is
// computed from the example's number alone.
#ifndef MLC_RUNTIME_DATA_MIX_H
#define MLC_RUNTIME_DATA_MIX_H

#include <stdint.h>

// The weights as whole numbers, summed: file i has the share from bounds[i] to bounds[i + 1]. The
// caller frees them.
int64_t *mix_bounds(const double *weights, int count);

// The file that gives example number `position` of the run. `drawn` gets how many it gave before.
int mix_draw(const int64_t *bounds, int count, int64_t position, int64_t *drawn);

#endif
