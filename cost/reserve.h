// What a GPU holds beside the arena: CUDA's context, the libraries' code, graphs, and NCCL's
// buffers. The default budget leaves room for it. docs/memory.md has the figures' sources.
#ifndef MLC_COST_RESERVE_H
#define MLC_COST_RESERVE_H

#include "ir/ir.h"

enum { CONTEXT_BYTES = 640 << 20 };

// For the collectives that a local module has. It includes the context, and is 0 on a CPU.
int64_t module_reserve(const Module *module);

// These two leave a budget that was given as it is. The first goes by the collectives that are
// usual for the options' mesh, and the second fixes the budget by those of a local module.
void estimate_budget(Options *options);
void resolve_budget(Module *module);

#endif
