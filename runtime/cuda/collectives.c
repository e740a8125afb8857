// Collectives and transfers through NCCL. Every rank starts them in the order in which the compiler
// proved them free of deadlock: by NCCL's own ordering of two streams, or else on one.
#include "runtime/cuda/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const ncclDataType_t types[] = {[MLC_BOOL] = ncclUint8,
                                       [MLC_I32] = ncclInt32,
                                       [MLC_BF16] = ncclBfloat16,
                                       [MLC_F16] = ncclFloat16,
                                       [MLC_F32] = ncclFloat32};
static const ncclRedOp_t reductions[] = {
    [MLC_SUM] = ncclSum, [MLC_MAX] = ncclMax, [MLC_MIN] = ncclMin};

bool ranks_share_gpus(void) {
  const char *setting = getenv("MLC_SHARE_GPUS");
  return setting && strcmp(setting, "1") == 0;
}

// NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and they
// meet over the loopback interface.
static void pose_as_own_host(int rank) {
  char host[32];
  snprintf(host, sizeof host, "mlc-rank-%d", rank);
  setenv("NCCL_HOSTID", host, true);
  setenv("NCCL_NET", "Socket", false);
  setenv("NCCL_SOCKET_IFNAME", "lo", false);
}

// From 2.26 on, NCCL can start a GPU's operations in the order of the calls, whatever their streams
// and communicators. Without that, two at once may deadlock.
static bool order_launches(Device *device) {
  enum { FIRST_TO_ORDER_LAUNCHES = 22600 };
  const char *variable = "NCCL_LAUNCH_ORDER_IMPLICIT";
  int version = 0;
  if (!NCCL(device, ncclGetVersion, &version))
    return false;
  if (version >= FIRST_TO_ORDER_LAUNCHES) {
    setenv(variable, "1", false);
    const char *setting = getenv(variable);
    device->buckets_have_stream = setting && strcmp(setting, "1") == 0;
  }
  return true;
}

bool collectives_load(Device *device) {
  const Team *team = device->setup.team;
  if (team->size == 1)
    return true;
  if (ranks_share_gpus())
    pose_as_own_host(team->rank);
  return nvidia_load(&device->nvidia, LIBRARY_NCCL, device->setup.failure) &&
         order_launches(device);
}

bool collectives_connect(Device *device) {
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

void collectives_disconnect(Device *device) {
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

bool collectives_are_sound(Device *device) {
  bool ok = is_sound(device, device->world);
  for (int axes = 0; axes < AXIS_SETS && ok; axes++)
    ok = is_sound(device, device->groups[axes]);
  return ok;
}

static bool start_group(Device *device) {
  return nvidia_check(&device->nvidia, LIBRARY_NCCL, device->nvidia.ncclGroupStart(),
                      "ncclGroupStart", device->setup.failure);
}

static bool end_group(Device *device) {
  return nvidia_check(&device->nvidia, LIBRARY_NCCL, device->nvidia.ncclGroupEnd(), "ncclGroupEnd",
                      device->setup.failure);
}

static bool transfer(Device *device, ncclComm_t comm, Transfer what) {
  CUstream stream = device->streams[MLC_STREAM_COMMUNICATION];
  ncclDataType_t type = types[what.format];
  return what.is_send
             ? NCCL(device, ncclSend, what.data, what.count, type, what.peer, comm, stream)
             : NCCL(device, ncclRecv, what.data, what.count, type, what.peer, comm, stream);
}

// The first transfer of the earliest meeting after `meeting`, or `count`.
static int next_meeting(const Transfer *transfers, int count, int meeting) {
  int next = count;
  for (int i = 0; i < count; i++)
    if (transfers[i].meeting > meeting &&
        (next == count || transfers[i].meeting < transfers[next].meeting))
      next = i;
  return next;
}

static bool meet(Device *device, const Transfer *transfers, int count) {
  if (!marks_enter(device, MLC_STREAM_COMMUNICATION, transfers[0].task) || !start_group(device))
    return false;
  bool ok = true;
  for (int i = 0; i < count && ok; i++)
    if (transfers[i].meeting == transfers[0].meeting)
      ok = transfer(device, device->world, transfers[i]);
  return end_group(device) && ok;
}

// A group for each meeting. NCCL orders a group's transfers as it likes, and sets up both
// directions to a peer in one message, so the two ends of a group must match.
bool collectives_exchange(Device *device, const Transfer *transfers, int count) {
  bool ok = true;
  for (int first = next_meeting(transfers, count, -1); first < count && ok;
       first = next_meeting(transfers, count, transfers[first].meeting))
    ok = meet(device, transfers + first, count - first);
  return ok && marks_leave(device, MLC_STREAM_COMMUNICATION);
}

static bool copy(Device *device, CUstream stream, char *to, const char *from, int64_t bytes) {
  return to == from ||
         DRIVER(device, cuMemcpyDtoDAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

// Rows of `width` bytes, which lie `pitch` apart.
typedef struct {
  char *first;
  int64_t pitch;
} Rows;

static bool copy_rows(Device *device, Rows to, Rows from, int64_t count, int64_t width) {
  if (to.pitch > INT32_MAX || from.pitch > INT32_MAX) { // more than a 2-D copy takes
    bool ok = true;
    for (int64_t row = 0; row < count && ok; row++)
      ok = copy(device, device->streams[MLC_STREAM_COMMUNICATION], to.first + row * to.pitch,
                from.first + row * from.pitch, width);
    return ok;
  }
  CUDA_MEMCPY2D plan = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                        .srcDevice = (CUdeviceptr)from.first,
                        .srcPitch = from.pitch,
                        .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                        .dstDevice = (CUdeviceptr)to.first,
                        .dstPitch = to.pitch,
                        .WidthInBytes = width,
                        .Height = count};
  return DRIVER(device, cuMemcpy2DAsync, &plan, device->streams[MLC_STREAM_COMMUNICATION]);
}

// Copies between the ranks' blocks in the scratch and their rows in `interleaved`.
static bool interleave(Device *device, const MlcTask *task, int ranks, char *interleaved,
                       char *scratch, bool from_scratch) {
  int64_t block = task->count * format_bytes(task->format), width = block / task->rows;
  bool ok = true;
  for (int peer = 0; peer < ranks && ok; peer++) {
    Rows among = {interleaved + peer * width, ranks * width},
         apart = {scratch + peer * block, width};
    ok = copy_rows(device, from_scratch ? among : apart, from_scratch ? apart : among, task->rows,
                   width);
  }
  return ok;
}

// As sends and receives, because ncclAlltoAll exists only from NCCL 2.28 on.
static bool all_to_all(Device *device, const MlcTask *task, int ranks, char *source,
                       char *destination) {
  ncclComm_t comm = device->groups[task->axes];
  int64_t block = task->count * format_bytes(task->format);
  if (!start_group(device))
    return false;
  bool ok = true;
  for (int i = 0; i < 2 * ranks && ok; i++) {
    Transfer part = {.is_send = i % 2, .peer = i / 2, .format = task->format, .count = task->count};
    part.data = (part.is_send ? source : destination) + part.peer * block;
    ok = transfer(device, comm, part);
  }
  return end_group(device) && ok;
}

static MlcStream stream_of(const MlcTask *task) {
  return task->stream == MLC_STREAM_BUCKETS ? task->stream : MLC_STREAM_COMMUNICATION;
}

static bool call_nccl(Device *device, const MlcTask *task, int ranks, void *source,
                      void *destination) {
  ncclComm_t comm = device->groups[task->axes];
  CUstream stream = device->streams[stream_of(task)];
  ncclDataType_t type = types[task->format];
  ncclRedOp_t reduction = reductions[task->reduction];
  switch (task->kind) {
  case MLC_TASK_ALL_GATHER:
    return NCCL(device, ncclAllGather, source, destination, task->count, type, comm, stream);
  case MLC_TASK_REDUCE_SCATTER:
    return NCCL(device, ncclReduceScatter, source, destination, task->count, type, reduction, comm,
                stream);
  case MLC_TASK_ALL_REDUCE:
    return NCCL(device, ncclAllReduce, source, destination, task->count, type, reduction, comm,
                stream);
  default: return all_to_all(device, task, ranks, source, destination);
  }
}

static bool move_blocks(Device *device, const MlcTask *task, int ranks, void *source,
                        void *destination) {
  return marks_enter(device, stream_of(task), task) &&
         call_nccl(device, task, ranks, source, destination) &&
         marks_leave(device, stream_of(task));
}

bool collectives_run(Device *device, const MlcTask *task, void *source, void *destination,
                     void *scratch) {
  int ranks = grid_group(device->setup.program, device->setup.team->rank, task->axes).size;
  if (ranks == 1)
    return copy(device, device->streams[stream_of(task)], destination, source,
                task->count * format_bytes(task->format));
  if (task->rows <= 1)
    return move_blocks(device, task, ranks, source, destination);
  if (task->kind == MLC_TASK_REDUCE_SCATTER)
    return interleave(device, task, ranks, source, scratch, false) &&
           move_blocks(device, task, ranks, scratch, destination);
  return move_blocks(device, task, ranks, source, scratch) &&
         interleave(device, task, ranks, destination, scratch, true);
}
