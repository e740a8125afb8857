// What an export holds, and where. Every rank works out the same plan.
#ifndef MLC_RUNTIME_WEIGHTS_EXPORT_PLAN_H
#define MLC_RUNTIME_WEIGHTS_EXPORT_PLAN_H

#include "runtime/options.h"
#include "runtime/tensors/safetensors_header.h"

#include <limits.h>

typedef struct {
  const MlcTensor *tensor;
  const char *name; // in the file
  int stage;        // the first that holds it
  int64_t offset;   // from the end of the header
} ExportEntry;

typedef struct {
  const char *destination;
  // For a folder, the --init that gives its config and tokenizer. NULL for a single file.
  const InitOption *origin;
  Element element;
  ExportEntry *entries;
  int count;
  SafetensorsHeader header;
} ExportPlan;

// Free the plan whatever the result.
bool export_plan_make(ExportPlan *plan, const MlcProgram *program, const TrainerOptions *options,
                      Failure *failure);
void export_plan_free(ExportPlan *plan);
// A name that no other run uses, from which a rename reaches the destination.
void export_name_temporary(const ExportPlan *plan, char path[PATH_MAX]);

#endif
