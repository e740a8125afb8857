// Sorts runs of transfers into meetings. A send and its receive are always in the same one.
#ifndef MLC_RUNTIME_STEP_MEETINGS_H
#define MLC_RUNTIME_STEP_MEETINGS_H

#include "runtime/step/plays.h"

// The meeting of each transfer that the stage has in the play, in their order. A run's meetings all
// come before the next run's. The array comes from malloc.
int *meetings_find(const MlcProgram *program, int stage, Play play);

#endif
