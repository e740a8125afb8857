// Evaluation on the held-out examples.
#ifndef MLC_RUNTIME_STEP_EVALUATION_H
#define MLC_RUNTIME_STEP_EVALUATION_H

#include "runtime/step/timeline.h"

// Whether the options ask for an evaluation after this step.
bool evaluation_is_due(const Rank *rank, int64_t step);

// All ranks call it, between two steps, and get the losses and metrics among the program's reports.
// It leaves parameters and state as they are. A signal to stop ends it early, with no result and no
// failure.
bool evaluate(Timeline *timeline, int64_t step, float *reports);

#endif
