// Liveness: when a plan needs each buffer, and how buffers share memory.
#ifndef MLC_PLAN_LIFETIMES_H
#define MLC_PLAN_LIFETIMES_H

#include "plan/plan.h"

// Whether it persists from step to step: the home of a parameter or of state.
bool buffer_lasts(const Buffer *buffer);

// By id, the owners of the buffers that have their memory to themselves: parameters, state,
// accumulates, what the prologue makes for the rest of the step, and what buckets leave.
const bool *find_persistent(const Module *module, const Storage *storage, Arena *arena);

// For each task of a phase, the index of the one by which the compute stream knows that it has
// ended.
const int *find_endings(const Stage *stage, const TaskList *tasks, Arena *arena);

// Memory that is needed from one moment to another, both included.
typedef struct {
  int first, last;
  int64_t bytes, offset;
} Lifetime;

// The peak of live bytes, which is a lower bound for any packing.
int64_t fullest_moment(const Lifetime *lifetimes, int count, int moment_count, Arena *arena);
// Sets offsets, from 0, such that no two that live at the same moment overlap. Moments are below
// `moment_count`. Returns the bytes that they take together.
int64_t pack_lifetimes(Lifetime *lifetimes, int count, int moment_count);

#endif
