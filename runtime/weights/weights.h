// --init and --export. Each rank handles its own part of each parameter, so no rank ever holds the
// model.
#ifndef MLC_RUNTIME_WEIGHTS_WEIGHTS_H
#define MLC_RUNTIME_WEIGHTS_WEIGHTS_H

#include "runtime/rank.h"

// Opens each --init, and checks that together they have every parameter that --init-partial does
// not excuse, in its shape and in a type that we read.
bool weights_open_init(Job *job, Failure *failure);
// From those files. It fails only by losing the rank.
bool weights_load(Rank *rank);

// Whether the export can be made, has room, and destroys nothing that it does not replace.
bool weights_check_export(const MlcProgram *program, const TrainerOptions *options,
                          Failure *failure);
// All ranks call it. Each file appears whole, or not at all.
bool weights_export(Rank *rank);

#endif
