// A Hugging Face folder, of a model or an adapter, beside its weights: the configs, the index of
// shards, and the tokenizer's files.
#ifndef MLC_RUNTIME_WEIGHTS_MODEL_FOLDER_H
#define MLC_RUNTIME_WEIGHTS_MODEL_FOLDER_H

#include "runtime/weights/export_plan.h"

// Whether all that an export takes from the folder `origin` can be read.
bool model_folder_check_origin(const char *origin, const json_t *generation, Failure *failure);
// Makes the plan's folder from `staging`, which holds the finished weights, and from its origin.
// In a folder that exists, it replaces the files of those names and any old shards. Files that
// would overrule the new ones, such as an old adapter, move into a folder `replaced-N` there.
bool model_folder_publish(const ExportPlan *plan, const json_t *generation, const char *staging,
                          Failure *failure);

#endif
