// The stand-in for NCCL's interface: communicators, groups, and the rules for each call's buffers.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "exchange.h"

enum { OLDEST_VERSION = 21800, FIRST_TO_ORDER_LAUNCHES = 22600, NEWEST_VERSION = 22800 };

// What each rank tells the others when a communicator is made.
typedef struct {
  int color, key, rank;
  CUdevice device;
  uint64_t host;
  CUuuid gpu;
} Member;

static struct {
  int depth, count;
  ncclResult_t error;
  CUstream stream;
  Operation operations[MAX_BATCH];
} group;

static char last_error[2200];

ncclResult_t refuse(ncclResult_t status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return standin_reject(status, "NCCL: %s", last_error);
}

// NCCL's own words.
static ncclResult_t take_memory(const char *call) {
  if (!standin_take_memory(call))
    return ncclSuccess;
  snprintf(last_error, sizeof last_error, "Failed to CUDA calloc 10485760 bytes");
  return ncclUnhandledCudaError;
}

static int version(void) {
  return standin_setting_is("MLC_STANDIN_NCCL", "old") ? OLDEST_VERSION : NEWEST_VERSION;
}

ncclResult_t ncclGetVersion(int *result) {
  *result = version();
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  static const char *const texts[] = {"no error",       "CUDA error",       "system error",
                                      "internal error", "invalid argument", "invalid usage",
                                      "remote error",   "in progress"};
  return result <= ncclInProgress ? texts[result] : "unknown result";
}

const char *ncclGetLastError(ncclComm_t comm) {
  (void)comm;
  return last_error;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  if (!comm)
    return ncclInvalidArgument;
  *error = world_error(comm->world);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  return world_create(id);
}

static ncclComm_t new_comm(World *world, uint64_t id, int size) {
  ncclComm_t comm = standin_allocate(sizeof *comm + size * sizeof *comm->peers);
  *comm = (struct ncclComm){.world = world, .id = id, .size = size};
  return comm;
}

// Blocks the host until all ranks of `comm` have called it.
static ncclResult_t gather_members(ncclComm_t comm, int color, int key, Member *members) {
  const char *host = getenv("NCCL_HOSTID");
  Member self = {color, key, comm->rank, .host = host ? standin_hash(1, host, strlen(host)) : 0};
  CUstream stream;
  if (group.depth)
    return refuse(ncclInvalidUsage, "making a communicator within a group is not simulated");
  if (cuCtxGetDevice(&self.device) || cuDeviceGetUuid_v2(&self.gpu, self.device) ||
      cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING))
    return ncclUnhandledCudaError;
  Operation join = {{JOIN, ncclUint8, ncclSum, .count = sizeof self},
                    comm,
                    .input = (char *)&self,
                    .input_bytes = sizeof self,
                    .output = (char *)members};
  exchange_enqueue(stream, &join, 1);
  if (cuStreamSynchronize(stream) || cuStreamDestroy(stream))
    return world_error(comm->world) ? world_error(comm->world) : ncclUnhandledCudaError;
  return ncclSuccess;
}

static void free_comm(ncclComm_t comm) {
  world_release(comm->world);
  free(comm);
}

ncclResult_t ncclCommInitRank(ncclComm_t *result, int size, ncclUniqueId id, int rank) {
  if (size < 1 || size > MAX_RANKS || rank < 0 || rank >= size)
    return refuse(ncclInvalidArgument, "there is no rank %d of %d", rank, size);
  World *world;
  STANDIN_TRY(take_memory(__func__));
  STANDIN_TRY(world_join(&world, &id, size, rank));
  ncclComm_t comm = new_comm(world, 1, size);
  comm->rank = rank;
  for (int i = 0; i < size; i++)
    comm->peers[i].world_rank = i;
  Member *members = standin_allocate(size * sizeof *members);
  ncclResult_t status = gather_members(comm, 0, 0, members);
  for (int i = 0; i < size; i++)
    for (int j = 0; j < i && !status; j++)
      if (memcmp(&members[i].gpu, &members[j].gpu, sizeof(CUuuid)) == 0 &&
          members[i].host == members[j].host)
        status = refuse(ncclInvalidUsage, "duplicate GPU: ranks %d and %d are both on device %d", j,
                        i, members[i].device);
  free(members);
  if (status)
    free_comm(comm);
  *result = status ? NULL : comm;
  return status;
}

static int compare_members(const void *left, const void *right) {
  const Member *a = left, *b = right;
  return a->key != b->key ? (a->key < b->key ? -1 : 1) : a->rank - b->rank;
}

static int count_colors_below(const Member *members, int count, int color) {
  int colors = 0;
  for (int i = 0; i < count; i++) {
    int first = 0;
    while (members[first].color != members[i].color)
      first++;
    colors += first == i && members[i].color < color;
  }
  return colors;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *result,
                           ncclConfig_t *config) {
  if (!parent || config || color < NCCL_SPLIT_NOCOLOR)
    return refuse(ncclInvalidArgument, "a split needs a parent, a color and no configuration");
  STANDIN_TRY(take_memory(__func__));
  Member *members = standin_allocate(parent->size * sizeof *members);
  ncclResult_t status = gather_members(parent, color, key, members);
  *result = NULL;
  if (!status && color != NCCL_SPLIT_NOCOLOR) {
    int size = 0, turn = count_colors_below(members, parent->size, color);
    for (int i = 0; i < parent->size; i++)
      if (members[i].color == color)
        members[size++] = members[i];
    qsort(members, size, sizeof *members, compare_members);
    uint64_t origin = parent->collectives << 32 | (uint32_t)color;
    *result = new_comm(parent->world, standin_hash(parent->id, &origin, sizeof origin), size);
    (*result)->turn = turn;
    world_retain(parent->world);
    for (int i = 0; i < size; i++) {
      (*result)->peers[i].world_rank = parent->peers[members[i].rank].world_rank;
      if (members[i].rank == parent->rank)
        (*result)->rank = i;
    }
  }
  free(members);
  return status;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm)
    return ncclSuccess;
  if (standin_graphs_hold(exchange_uses, comm))
    return refuse(ncclInvalidUsage,
                  "a graph still uses the communicator, and NCCL would wait for it");
  CUresult status = cuCtxSynchronize();
  free_comm(comm);
  return status ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
  group.depth++;
  return ncclSuccess;
}

// NCCL deals a group's transfers to rounds. In round r a rank sends to the one r above it, and
// receives from the one r below. A second transfer with the same peer waits for a second pass
// through the rounds. Steps that share a channel run in turn, and here all do.
static int step_of(const Operation *op) {
  int size = op->comm->size, pass = 0;
  for (const Operation *earlier = group.operations; earlier < op; earlier++)
    pass += earlier->peer == op->peer && earlier->signature.kind == op->signature.kind;
  int distance = op->signature.kind == SEND ? op->peer - op->comm->rank : op->comm->rank - op->peer;
  bool reversed = standin_setting_is("MLC_STANDIN_PRIORITY", "reverse");
  return pass * size + ((reversed ? -distance : distance) + size) % size;
}

static int compare_steps(const void *left, const void *right) {
  return ((const Operation *)left)->step - ((const Operation *)right)->step;
}

// Returns whether the transfer is the first in its direction.
static bool connect_peer(const Operation *op) {
  bool *is_connected = &op->comm->peers[op->peer].is_connected[op->signature.kind == SEND];
  bool is_first = !*is_connected;
  *is_connected = true;
  return is_first;
}

// Where a round has the same peer both ways, one message sets up whichever directions are new.
static void launch_step(Operation *first, int count) {
  int connected = 0;
  for (int i = 0; i < count; i++)
    connected += first[i].signature.kind >= SEND && connect_peer(&first[i]);
  for (int i = 0; i < count; i++)
    first[i].signature.connects_both_ways = connected == 2 && first[0].peer == first[1].peer;
  exchange_enqueue(group.stream, first, count);
}

static void launch_group(void) {
  Operation *const end = group.operations + group.count;
  for (Operation *op = group.operations; op < end; op++)
    op->step = op->signature.kind >= SEND ? step_of(op) : -1;
  qsort(group.operations, group.count, sizeof *group.operations, compare_steps);
  for (Operation *first = group.operations, *next = first; first < end; first = next) {
    while (next < end && next->step == first->step)
      next++;
    launch_step(first, (int)(next - first));
  }
}

ncclResult_t ncclGroupEnd(void) {
  if (!group.depth)
    return refuse(ncclInvalidUsage, "ncclGroupEnd without ncclGroupStart");
  if (--group.depth)
    return ncclSuccess;
  ncclResult_t status = group.error;
  if (!status)
    launch_group();
  group.count = 0;
  group.error = ncclSuccess;
  return status;
}

static ncclResult_t bind_buffers(Operation *op, const void *input, void *output) {
  Kind kind = op->signature.kind;
  size_t element = type_bytes(op->signature.type), block = op->signature.count * element;
  op->input_bytes = kind == RECEIVE ? 0 : block * (kind == REDUCE_SCATTER ? op->comm->size : 1);
  op->output_bytes = kind == SEND ? 0 : block * (kind == ALL_GATHER ? op->comm->size : 1);
  op->input = standin_device_bytes(input, op->input_bytes);
  op->output = standin_device_bytes(output, op->output_bytes);
  if ((op->input_bytes && !op->input) || (op->output_bytes && !op->output))
    return refuse(ncclInvalidArgument, "a buffer is not within one device allocation");
  if (((uintptr_t)input | (uintptr_t)output) % element)
    return refuse(ncclInvalidArgument, "a buffer is misaligned for its type");

  ptrdiff_t own = op->comm->rank * block;
  ptrdiff_t in_place = kind == ALL_GATHER ? own : kind == REDUCE_SCATTER ? -own : 0;
  if (overlap(op->input, op->input_bytes, op->output, op->output_bytes) &&
      op->input - op->output != in_place)
    return refuse(ncclInvalidArgument, "the buffers overlap, but not as in-place ones must");
  for (const Operation *other = group.operations; other < group.operations + group.count; other++)
    if (overlap(op->output, op->output_bytes, other->output, other->output_bytes) ||
        overlap(op->output, op->output_bytes, other->input, other->input_bytes) ||
        overlap(op->input, op->input_bytes, other->output, other->output_bytes))
      return refuse(ncclInvalidUsage, "one operation of a group writes what another uses");
  return ncclSuccess;
}

static ncclResult_t add_to_group(Operation op, const void *input, void *output, CUstream stream) {
  ncclComm_t comm = op.comm;
  ncclRedOp_t reduction = op.signature.reduction;
  if (!comm || op.peer < 0 || op.peer >= comm->size)
    return refuse(ncclInvalidArgument, "no such communicator or peer");
  if (!type_bytes(op.signature.type) ||
      (reduction != ncclSum && reduction != ncclMax && reduction != ncclMin))
    return refuse(ncclInvalidArgument, "this type or reduction is not simulated");
  STANDIN_TRY(world_error(comm->world));
  if (standin_check_stream(stream))
    return ncclUnhandledCudaError;
  if (group.count == MAX_BATCH ||
      (group.count && (stream != group.stream || comm->world != group.operations->comm->world)))
    return refuse(ncclInvalidUsage, "a group is too large, or has several streams or ids");
  if (exchange_is_busy_elsewhere(stream) &&
      !(version() >= FIRST_TO_ORDER_LAUNCHES &&
        standin_setting_is("NCCL_LAUNCH_ORDER_IMPLICIT", "1")))
    return refuse(
        ncclInvalidUsage,
        "operations on two streams may deadlock, unless NCCL_LAUNCH_ORDER_IMPLICIT orders them");
  STANDIN_TRY(bind_buffers(&op, input, output));
  if (!(comm->kinds_used >> op.signature.kind & 1)) // it connects at the first use
    STANDIN_TRY(take_memory(op.signature.kind >= SEND ? "transfer" : "collective"));
  comm->kinds_used |= 1U << op.signature.kind;
  group.stream = stream;
  group.operations[group.count++] = op;
  return ncclSuccess;
}

static ncclResult_t call(Signature signature, ncclComm_t comm, int peer, const void *input,
                         void *output, CUstream stream) {
  ncclGroupStart();
  ncclResult_t status =
      add_to_group((Operation){signature, comm, .peer = peer}, input, output, stream);
  if (status)
    group.error = status;
  ncclGroupEnd();
  return status;
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return call((Signature){ALL_GATHER, type, ncclSum, .count = count}, comm, 0, input, output,
              stream);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return call((Signature){REDUCE_SCATTER, type, reduction, .count = count}, comm, 0, input, output,
              stream);
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return call((Signature){ALL_REDUCE, type, reduction, .count = count}, comm, 0, input, output,
              stream);
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return call((Signature){SEND, type, ncclSum, .count = count}, comm, peer, input, NULL, stream);
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return call((Signature){RECEIVE, type, ncclSum, .count = count}, comm, peer, NULL, output,
              stream);
}
