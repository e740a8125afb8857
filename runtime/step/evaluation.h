// Evaluation on the held-out examples.
#ifndef MLC_RUNTIME_STEP_EVALUATION_H
#define MLC_RUNTIME_STEP_EVALUATION_H

#include "runtime/metrics/metrics.h"
#include "runtime/metrics/progress.h"
#include "runtime/step/timeline.h"

// Whether the options ask for an evaluation after this step.
bool evaluation_is_due(const TrainerOptions *options, int64_t step);

// All ranks call it, between two steps. It leaves parameters and state as they are, and the first
// rank logs and shows the result. A signal to stop ends it early, with no result and no failure.
bool evaluate(Timeline *timeline, int64_t step, Metrics *metrics, Progress *progress);

#endif
