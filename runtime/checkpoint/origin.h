// What a run was made from: the model with its settings, the data, and --init. The layout and the
// precision are no part of it.
#ifndef MLC_RUNTIME_CHECKPOINT_ORIGIN_H
#define MLC_RUNTIME_CHECKPOINT_ORIGIN_H

#include "runtime/job.h"

#include <jansson.h>

// An object for each of "model", "data", "length", "init" and "weights", from names to texts. It
// takes `weights` over, which are the checksums of --init.
json_t *origin_describe(const Job *job, json_t *weights);
// Gives `current` the saved checksums of each --init whose files are gone.
void origin_inherit(json_t *saved, json_t *current);

// A line for each difference, for the caller to free; NULL if there is none. A trainer that will
// take no step may leave out the data, --epochs and --init.
char *origin_differences(json_t *saved, json_t *current, bool will_train);
// Whether --init is given, and is not what the saved run started from.
bool origin_has_other_init(json_t *saved, json_t *current);

// The saved run's batch, or 0 if its definition is no plain number.
int64_t origin_batch(json_t *saved);
uint32_t origin_checksum_data(const Dataset *dataset);

#endif
