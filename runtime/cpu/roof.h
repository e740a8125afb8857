// The roofline of a CPU rank (peak bandwidth and FLOP/s), from a short measurement.
#ifndef MLC_RUNTIME_CPU_ROOF_H
#define MLC_RUNTIME_CPU_ROOF_H

#include "runtime/backend.h"

// The ranks of a machine measure at once, so each finds its own share.
bool roof_measure(const ProcessGroup *world, int threads, Roof *roof, Failure *failure);

#endif
