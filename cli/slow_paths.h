// Warns of the model's lines that lose a GPU much time, because they run far off its fast paths.
#ifndef MLC_CLI_SLOW_PATHS_H
#define MLC_CLI_SLOW_PATHS_H

#include <stdio.h>

#include "ir/ir.h"

// Where the command line says that the trainer will run. One trainer serves both.
typedef enum { TARGET_UNKNOWN, TARGET_GPU, TARGET_CPU } Target;

// For a placed module. Without a target, only a step that is too large for CPUs gets warnings.
void warn_of_slow_paths(const Module *module, Target target, FILE *out);

#endif
