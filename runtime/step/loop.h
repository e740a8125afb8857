// The steps of a run, with the saves and evaluations between them.
#ifndef MLC_RUNTIME_STEP_LOOP_H
#define MLC_RUNTIME_STEP_LOOP_H

#include "runtime/checkpoint/checkpoint.h"
#include "runtime/step/timeline.h"

// All ranks call it. It ends at the last step, on a signal to stop, or when --patience runs out,
// and the latest step is then saved.
bool loop_run(Timeline *timeline, Checkpoints *checkpoints);

#endif
