// Loads NCCL, and makes a communicator for each set of axes.
#include "runtime/cuda/device.h"

bool communicators_load(Device *device) {
  int version;
  if (device->setup.world->size == 1)
    return true;
  if (!nvidia_load(&device->nvidia, LIBRARY_NCCL, device->setup.failure) ||
      !NCCL(device, ncclGetVersion, &version))
    return false;
  nccl_choose_settings(device, version);
  return true;
}

// Each communicator has buffers of its own, so a rank joins only those that its stage uses, and
// makes no second one of all ranks.
static bool join_group(Device *device, unsigned axes) {
  const ProcessGroup *world = device->setup.world;
  Group group = grid_group(device->setup.program, world->rank, axes);
  if (group.size == 1 || !grid_uses_axes(device->setup.program, axes))
    return true;
  if (group.size == world->size) {
    device->groups[axes] = device->world;
    return true;
  }
  int color = stage_uses_axes(device->setup.stage, axes) ? group.first_rank : NCCL_SPLIT_NOCOLOR;
  return NCCL(device, ncclCommSplit, device->world, color, group.index, &device->groups[axes],
              NULL);
}

bool communicators_connect(Device *device) {
  const ProcessGroup *world = device->setup.world;
  if (world->size == 1)
    return true;
  struct {
    ncclUniqueId id;
    bool is_made;
  } invitation = {0};
  if (world->rank == 0)
    invitation.is_made = NCCL(device, ncclGetUniqueId, &invitation.id);
  process_group_broadcast(world, &invitation, sizeof invitation);
  if (!invitation.is_made)
    return FAIL(device->setup.failure, "rank 0 could not start NCCL");
  watchdog_wait(world->watchdog, WAIT_CONNECTION);
  bool ok = NCCL(device, ncclCommInitRank, &device->world, world->size, invitation.id, world->rank);
  for (unsigned axes = 0; axes < AXIS_SETS && ok; axes++)
    ok = join_group(device, axes);
  watchdog_resume(world->watchdog);
  return ok;
}

void communicators_disconnect(Device *device) {
  for (int axes = 0; axes < AXIS_SETS; axes++)
    if (device->groups[axes] && device->groups[axes] != device->world)
      device->nvidia.ncclCommDestroy(device->groups[axes]);
  if (device->world)
    device->nvidia.ncclCommDestroy(device->world);
}

static bool is_sound(Device *device, ncclComm_t comm) {
  ncclResult_t status = ncclSuccess;
  return !comm ||
         (NCCL(device, ncclCommGetAsyncError, comm, &status) &&
          (status == ncclInProgress || nvidia_check(&device->nvidia, LIBRARY_NCCL, status,
                                                    "communication", device->setup.failure)));
}

bool communicators_are_sound(Device *device) {
  bool ok = is_sound(device, device->world);
  for (int axes = 0; axes < AXIS_SETS && ok; axes++)
    ok = is_sound(device, device->groups[axes]);
  return ok;
}
