// Rank 0 compares the identities of the ranks' devices.
#include "runtime/launch/gpu_claims.h"

#include <stdlib.h>
#include <string.h>

void gpus_check_own(const Team *team, const DeviceInfo *info, Failure *failure) {
  enum { BYTES = sizeof info->identity };
  static const char none[BYTES];
  char(*identities)[BYTES] = allocate_zeroed(team->size, BYTES);
  team_gather(team, info->identity, identities, BYTES);
  for (int second = 1; team->rank == 0 && second < team->size; second++)
    for (int first = 0; first < second && memcmp(identities[second], none, BYTES) != 0; first++)
      if (memcmp(identities[first], identities[second], BYTES) == 0)
        failure_set(failure,
                    "the ranks need a GPU each, but ranks %d and %d were given the same one; ask "
                    "the launcher for as many GPUs as ranks, or compile for fewer ranks",
                    first, second);
  free(identities);
}
