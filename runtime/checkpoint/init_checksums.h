// What the files of each --init hold, so that new weights at an old path are noticed.
#ifndef MLC_RUNTIME_CHECKPOINT_INIT_CHECKSUMS_H
#define MLC_RUNTIME_CHECKPOINT_INIT_CHECKSUMS_H

#include "runtime/rank.h"

#include <jansson.h>

// From "--init 1" and so on to texts, without those whose files are gone. All ranks call it, and
// each reads a share of every file.
json_t *init_checksums(const Rank *rank);

#endif
