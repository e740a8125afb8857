// Compiles a model under given options, and settles those left open so that its plan fits.
#ifndef MLC_SEARCH_FIT_H
#define MLC_SEARCH_FIT_H

#include "passes/compile.h"

// Takes an elaborated module to a plan that fits, under its options, and returns it as a new
// module. The observer, which may be NULL, sees only the attempt that fits. Returns NULL after
// saying why on `errors`; for a plan that is too large, that includes what would fit.
Module *compile_module(const Module *elaborated, Observer *observer, void *context, FILE *errors);

#endif
