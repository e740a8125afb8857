// A launcher may show each rank only one GPU. Then no rank can tell alone whether there are enough.
#ifndef MLC_RUNTIME_LAUNCH_GPU_CLAIMS_H
#define MLC_RUNTIME_LAUNCH_GPU_CLAIMS_H

#include "runtime/backend.h"

// All ranks call it. Rank 0's failure is set if two of them have opened the same GPU.
void gpus_check_own(const Team *team, const DeviceInfo *info, Failure *failure);

#endif
