// The order of the examples: a permutation that is computed, and never stored.
#ifndef MLC_RUNTIME_DATA_SHUFFLE_H
#define MLC_RUNTIME_DATA_SHUFFLE_H

#include <stdint.h>

// Which of `count` examples is number `position` of the run. Each epoch takes each of them once.
int64_t shuffled_example(uint64_t seed, int64_t position, int64_t count);

#endif
