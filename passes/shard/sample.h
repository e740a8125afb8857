// A part of a long graph that shows every kind of node, for a search that cannot afford all of it.
#ifndef MLC_PASSES_SHARD_SAMPLE_H
#define MLC_PASSES_SHARD_SAMPLE_H

#include "ir/ir.h"

// By id: the body outside the model's loops and in a few of their iterations, and the weights and
// gradients that those nodes touch.
bool *sample_body(const Module *module, Arena *arena);

#endif
