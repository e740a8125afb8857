// Which forward values wait in memory for the backward pass. Each function marks them by id; the
// backward pass computes the others again.
#ifndef MLC_PASSES_CHECKPOINT_KEEP_H
#define MLC_PASSES_CHECKPOINT_KEEP_H

#include "ir/ir.h"

// Keeps all but the elementwise results that cost no more to make again than to read.
bool *keep_costly_values(const Module *module, Arena *arena);
// Keeps only what crosses a few thin cuts in each stage (`full`).
bool *keep_segment_boundaries(const Module *module, Arena *arena);
// Keeps those, and of the rest what is not cheap for its size (`selective`), or all but the
// cheapest share that the options give for each stage (`auto`).
bool *keep_expensive_values(const Module *module, Arena *arena);

// Whether a gathered activation waits whole, and is not gathered again.
bool keeps_gathered_values(const Options *options);

#endif
