// Writes the tensors of an export into its files, whose headers are in place.
#ifndef MLC_RUNTIME_WEIGHTS_EXPORT_VALUES_H
#define MLC_RUNTIME_WEIGHTS_EXPORT_VALUES_H

#include "runtime/rank.h"
#include "runtime/weights/export_plan.h"

// The file in the staging folder that holds, for a while, the tensors that formulas read.
#define EXPORT_OPERANDS "operands"

// All ranks call it, and get the same result. `step` is the last that was taken.
bool export_write_values(const Rank *rank, const ExportPlan *plan, const char *staging,
                         int64_t step);

#endif
