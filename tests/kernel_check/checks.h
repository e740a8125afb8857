// Each check prints a line for what it compared, and returns whether all of it agreed.
#ifndef MLC_TESTS_KERNEL_CHECK_CHECKS_H
#define MLC_TESTS_KERNEL_CHECK_CHECKS_H

#include "tests/kernel_check/rig.h"

// Attention kernels of awkward sizes, strides and masks, against the definition. A seed other than
// 0 draws them.
bool check_attention(const Target *target, int seed);
// How many tiles the kernels for tensor cores visit at real sizes, against what the mask needs.
bool check_attention_tiles(const Target *target);
// Every generated kernel of a compiled module, against the interpreter.
bool check_model(const Target *target, const Module *module);

#endif
