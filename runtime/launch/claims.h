// Whether the machines have what the ranks claim of them: a GPU each, and memory. No rank can tell
// alone, since ranks share a machine's memory, and a launcher may show each only one GPU.
#ifndef MLC_RUNTIME_LAUNCH_CLAIMS_H
#define MLC_RUNTIME_LAUNCH_CLAIMS_H

#include "runtime/backend.h"

// All ranks call it. If a claim cannot be met, at least one rank's failure is set.
void claims_check(const ProcessGroup *world, const MlcStage *stage, const DeviceInfo *info,
                  Failure *failure);

#endif
