// Which checkpoint a command starts from. All ranks call each function that returns a result. It
// sets `step` and `manifest`, and holds the checkpoint, so that a live trainer leaves it in place.
#ifndef MLC_RUNTIME_CHECKPOINT_PICK_H
#define MLC_RUNTIME_CHECKPOINT_PICK_H

#include "runtime/checkpoint/checkpoint.h"

// The one that the options name, or else the newest that is sound, or none in a new run.
bool pick_wanted(Checkpoints *checkpoints);
// That one and no other.
bool pick_step(Checkpoints *checkpoints, int64_t step);
void pick_release(Checkpoints *checkpoints);

#endif
