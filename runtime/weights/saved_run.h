// What a run's checkpoints remember for an export whose command leaves out --init or --data.
#ifndef MLC_RUNTIME_WEIGHTS_SAVED_RUN_H
#define MLC_RUNTIME_WEIGHTS_SAVED_RUN_H

#include "runtime/options.h"

#include <jansson.h>

// A section of the origin in the newest manifest that can be read, or NULL. The caller releases it.
json_t *saved_origin(const char *run, const char *section);

// Options like those given, but with the --init options that the run began with.
typedef struct {
  TrainerOptions options;
  json_t *texts;
} SavedInits;

void saved_inits_open(SavedInits *saved, const TrainerOptions *options);
// It may be zero-initialised.
void saved_inits_close(SavedInits *saved);

#endif
