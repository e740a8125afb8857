// Loads NCCL, chooses its settings, and makes a communicator for each set of axes.
#include "runtime/cuda/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_set(const char *variable) {
  const char *setting = getenv(variable);
  return setting && strcmp(setting, "1") == 0;
}

bool ranks_share_gpus(void) {
  return is_set("MLC_SHARE_GPUS");
}

// NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and they
// meet over the loopback interface.
static void pose_as_own_host(int rank) {
  char host[32];
  snprintf(host, sizeof host, "mlc-rank-%d", rank);
  setenv("NCCL_HOSTID", host, true);
  setenv("NCCL_NET", "Socket", false);
  setenv("NCCL_SOCKET_IFNAME", "lo", false);
  setenv("NCCL_MNNVL_ENABLE", "0", false); // or NVLink would join those hosts again
}

// The user's own settings stand.
static void choose_settings(Device *device, int version) {
  // From 2.26 on, NCCL can start a GPU's operations in the order of the calls, whatever their
  // streams and communicators. Without that, two at once may deadlock.
  enum { FIRST_TO_ORDER_LAUNCHES = 22600 };
  if (version >= FIRST_TO_ORDER_LAUNCHES) {
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", false);
    device->buckets_have_stream = is_set("NCCL_LAUNCH_ORDER_IMPLICIT");
  }
  // A capture would register the whole arena with the network, and might then sum in another order.
  setenv("NCCL_GRAPH_REGISTER", "0", false);
  // A switch that sums does so in no fixed order.
  if (device->setup.deterministic)
    setenv("NCCL_NVLS_ENABLE", "0", false);
  if (ranks_share_gpus())
    pose_as_own_host(device->setup.team->rank);
}

bool communicators_load(Device *device) {
  int version;
  if (device->setup.team->size == 1)
    return true;
  if (!nvidia_load(&device->nvidia, LIBRARY_NCCL, device->setup.failure) ||
      !NCCL(device, ncclGetVersion, &version))
    return false;
  choose_settings(device, version);
  return true;
}

bool communicators_connect(Device *device) {
  const MlcProgram *program = device->setup.program;
  const Team *team = device->setup.team;
  if (team->size == 1)
    return true;
  struct {
    ncclUniqueId id;
    bool is_made;
  } invitation = {0};
  if (team->rank == 0)
    invitation.is_made = NCCL(device, ncclGetUniqueId, &invitation.id);
  team_broadcast(team, &invitation, sizeof invitation);
  if (!invitation.is_made)
    return FAIL(device->setup.failure, "rank 0 could not start NCCL");
  whereabouts_wait(team->whereabouts, WAIT_CONNECTION);
  bool ok = NCCL(device, ncclCommInitRank, &device->world, team->size, invitation.id, team->rank);
  for (unsigned axes = 0; axes < AXIS_SETS && ok; axes++) {
    Group group = grid_group(program, team->rank, axes);
    if (group.size > 1 && grid_uses_axes(program, axes))
      ok = NCCL(device, ncclCommSplit, device->world, group.first_rank, group.index,
                &device->groups[axes], NULL);
  }
  whereabouts_go_on(team->whereabouts);
  return ok;
}

void communicators_disconnect(Device *device) {
  for (int axes = 0; axes < AXIS_SETS; axes++)
    if (device->groups[axes])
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
