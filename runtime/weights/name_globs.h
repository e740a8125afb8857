// The language's globs, for the options that select parameters by name.
#ifndef MLC_RUNTIME_WEIGHTS_NAME_GLOBS_H
#define MLC_RUNTIME_WEIGHTS_NAME_GLOBS_H

#include <stdbool.h>

// Spaces separate patterns, `!` before one excludes, and the last that matches decides.
bool name_is_selected(const char *globs, const char *name);

#endif
