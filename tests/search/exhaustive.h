// The search's yardstick, which shares none of its code.
#ifndef MLC_TESTS_SEARCH_EXHAUSTIVE_H
#define MLC_TESTS_SEARCH_EXHAUSTIVE_H

#include "search/search.h"

// Compiles every lossless candidate with up to two chunks, and with the stages of ZeRO and the
// offload that the pins allow. Returns the step of the fastest that fits, or infinity.
double fastest_of_all(const Module *elaborated, Pins pins, int gpus);

#endif
