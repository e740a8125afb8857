// A Hugging Face folder beside its weights: the config, and the tokenizer's files.
#ifndef MLC_RUNTIME_WEIGHTS_MODEL_FOLDER_H
#define MLC_RUNTIME_WEIGHTS_MODEL_FOLDER_H

#include "runtime/weights/export_plan.h"

#define FOLDER_CONFIG "config.json"

// Whether all that an export takes from the folder `origin` can be read.
bool model_folder_check_origin(const char *origin, Failure *failure);
// Makes the plan's folder from the finished file `weights`, which it moves, and from its origin.
// In a folder that exists, it replaces the files of those names and any old shards, and no other.
bool model_folder_publish(const ExportPlan *plan, const char *weights, Failure *failure);

#endif
