// Patterns on stored names: `*` is any run of characters and `?` is one. Spaces separate patterns,
// `!` before one excludes, and the last that matches decides.
#ifndef MLC_SUPPORT_GLOBS_H
#define MLC_SUPPORT_GLOBS_H

#include <stdbool.h>

typedef struct {
  const char *start, *end; // without the `!`
  bool excludes;
} Glob;

// Reads one pattern and moves `text` past it. Returns false at the end.
bool next_glob(const char **text, Glob *glob);
bool glob_matches(Glob glob, const char *name);
bool globs_select(const char *globs, const char *name);
// A bound on the cost of a match, in the units of the front end's work budget (MAX_WORK).
int glob_work(const char *globs, const char *name);

#endif
