// The parts of the `memory` pass.
#ifndef MLC_PASSES_MEMORY_MEMORY_H
#define MLC_PASSES_MEMORY_MEMORY_H

#include "plan/lifetimes.h"

// When one microbatch uses a stage's buffers, on the line of time that holds each phase once.
typedef struct {
  const Lifetime *buffers; // with the bytes of one slot, or 0 for one that is persistent
  const int *starts;       // by phase
  int end;                 // the moment after the last
} StageUses;

// By stage.
const StageUses *plan_uses(const Module *module, Arena *arena);

// Moves a placed entry point into the arenas of the training step, and enlarges those if it must.
// It then overwrites anything there that does not last between steps. The training step must hold
// all of its state, if only by initializing it.
void share_arenas(Module *entry, Module *training);

#endif
