// Before the first step, each communicator does what the plan will ask of it, on numbers whose
// result is known: every kind of collective over each set of axes, and a transfer between each two
// stages that have any. Nothing can stand in for a wrong communicator, so that ends the run.
#include "runtime/cuda/device.h"

#include "runtime/support/noise.h"
#include "runtime/support/numbers.h"

#include <stdlib.h>

enum { MOST_ELEMENTS = 1 << 16 }; // of all ranks' blocks together

typedef struct {
  Device *device;
  int64_t room; // elements in each of the three
  float *host, *source, *destination;
} Rehearsal;

// Small integers, so that sums are exact in any order.
static float number_of(int rank, int64_t index) {
  return (float)(noise_hash((int64_t)rank << 32 | index) % 251 + 1);
}

static float answer(const MlcTask *task, const int *members, Group group, int64_t index) {
  const int64_t block = index / task->count, place = index % task->count;
  switch (task->kind) {
  case MLC_TASK_ALL_GATHER: return number_of(members[block], place);
  case MLC_TASK_ALL_TO_ALL: return number_of(members[block], group.index * task->count + place);
  default: break;
  }
  const int64_t own = task->kind == MLC_TASK_REDUCE_SCATTER ? group.index * task->count : 0;
  float sum = 0;
  for (int i = 0; i < group.size; i++)
    sum += number_of(members[i], own + place);
  return sum;
}

static bool set_out(const Rehearsal *rehearsal, int64_t count) {
  Device *device = rehearsal->device;
  const int64_t bytes = count * (int64_t)sizeof(float);
  for (int64_t i = 0; i < count; i++)
    rehearsal->host[i] = number_of(device->setup.team->rank, i);
  return staging_upload(device, rehearsal->source, rehearsal->host, bytes) &&
         DRIVER(device, cuMemsetD8Async, (CUdeviceptr)rehearsal->destination, 0, bytes,
                device->streams[MLC_STREAM_COMPUTE]) &&
         device_await(device, NULL, MLC_STREAM_COMPUTE);
}

static bool collect(const Rehearsal *rehearsal, const float *result, int64_t count) {
  return device_await(rehearsal->device, NULL, MLC_STREAM_COMMUNICATION) &&
         staging_download(rehearsal->device, rehearsal->host, result,
                          count * (int64_t)sizeof(float));
}

// The rank goes on, since others still wait for it.
static void compare(const Device *device, const char *what, int other, float got, float expected) {
  if (got != expected)
    failure_set(device->setup.failure,
                "NCCL gave a wrong answer at start-up: rank %d got %g for %g from %s rank %d; "
                "check the links between those GPUs with nccl-tests, and the NCCL_* settings",
                device->setup.team->rank, got, expected, what, other);
}

static bool try_collective(const Rehearsal *rehearsal, MlcTask task, Group group) {
  static const char *const names[] = {[MLC_TASK_ALL_GATHER] = "an all-gather in the group of",
                                      [MLC_TASK_REDUCE_SCATTER] =
                                          "a reduce-scatter in the group of",
                                      [MLC_TASK_ALL_REDUCE] = "an all-reduce in the group of",
                                      [MLC_TASK_ALL_TO_ALL] = "an all-to-all in the group of"};
  Device *device = rehearsal->device;
  const bool has_blocks = task.kind == MLC_TASK_ALL_GATHER || task.kind == MLC_TASK_ALL_TO_ALL;
  const int64_t count = task.count * (has_blocks ? group.size : 1);
  float *result = task.kind == MLC_TASK_ALL_REDUCE ? rehearsal->source : rehearsal->destination;
  if (!set_out(rehearsal, task.count * group.size) ||
      !collectives_run(device, &task, rehearsal->source, result, NULL) ||
      !collect(rehearsal, result, count))
    return false;
  int *members = allocate_zeroed(group.size, sizeof *members);
  for (int i = 0; i < group.size; i++)
    members[i] = grid_member(device->setup.program, device->setup.team->rank, task.axes, i);
  for (int64_t i = 0; i < count; i++)
    compare(device, names[task.kind], group.first_rank, rehearsal->host[i],
            answer(&task, members, group, i));
  free(members);
  return true;
}

// NCCL sets up buffers for each algorithm that it picks, so no kind or size is tried that the step
// would not reach.
static bool try_groups(const Rehearsal *rehearsal) {
  const DeviceSetup *setup = &rehearsal->device->setup;
  unsigned tried[AXIS_SETS] = {0}; // a bit for each kind
  bool ok = true;
  for (int i = 0; i < setup->stage->task_count && ok; i++) {
    const MlcTask *task = &setup->stage->tasks[i];
    if (task->kind < MLC_TASK_ALL_GATHER || task->kind > MLC_TASK_ALL_TO_ALL ||
        tried[task->axes] >> task->kind & 1)
      continue;
    tried[task->axes] |= 1U << task->kind;
    const Group group = grid_group(setup->program, setup->team->rank, task->axes);
    const int64_t count = greatest(1, least(task->count, rehearsal->room / group.size));
    const MlcTask small = {task->kind, .format = MLC_F32, .axes = task->axes, .count = count};
    ok = group.size == 1 || try_collective(rehearsal, small, group);
  }
  return ok;
}

static bool stage_sends(const MlcStage *stage, int to) {
  for (int i = 0; i < stage->task_count; i++)
    if (stage->tasks[i].kind == MLC_TASK_SEND && stage->tasks[i].index == to)
      return true;
  return false;
}

static bool try_transfer(const Rehearsal *rehearsal, bool is_send, int other_stage) {
  const int64_t count = least(rehearsal->room, 4096);
  Device *device = rehearsal->device;
  Place place = grid_place(device->setup.program, device->setup.team->rank);
  place.stage = other_stage;
  const Transfer transfer = {.is_send = is_send,
                             .peer = grid_rank(device->setup.program, place),
                             .data = is_send ? rehearsal->source : rehearsal->destination,
                             .format = MLC_F32,
                             .count = count};
  if (!set_out(rehearsal, count) || !collectives_exchange(device, &transfer, 1) ||
      !collect(rehearsal, transfer.data, count))
    return false;
  for (int i = 0; i < count && !is_send; i++)
    compare(device, "a transfer from", transfer.peer, rehearsal->host[i],
            number_of(transfer.peer, i));
  return true;
}

// All stages go through the pairs in one order, so none waits in a circle.
static bool try_transfers(const Rehearsal *rehearsal) {
  const MlcProgram *program = rehearsal->device->setup.program;
  const int own = (int)(rehearsal->device->setup.stage - program->stages);
  bool ok = true;
  for (int from = 0; from < program->stage_count; from++)
    for (int to = 0; to < program->stage_count && ok; to++)
      if ((from == own) != (to == own) && stage_sends(&program->stages[from], to))
        ok = try_transfer(rehearsal, from == own, from == own ? to : from);
  return ok;
}

// The same on every rank, and no more than the smallest arena holds, if that has one for each rank.
static int64_t find_room(const DeviceSetup *setup) {
  int64_t room = MOST_ELEMENTS;
  for (int i = 0; i < setup->program->stage_count; i++)
    room = least(room, setup->program->stages[i].arena_bytes / 2 / (int64_t)sizeof(float));
  return greatest(room, setup->team->size);
}

int64_t known_answers_bytes(const DeviceSetup *setup) {
  return 2 * find_room(setup) * (int64_t)sizeof(float);
}

bool known_answers_check(Device *device) {
  const Team *team = device->setup.team;
  if (team->size == 1)
    return true;
  Rehearsal rehearsal = {device, find_room(&device->setup), .source = (float *)device->arena};
  rehearsal.destination = rehearsal.source + rehearsal.room;
  rehearsal.host = allocate_zeroed(rehearsal.room, sizeof(float));
  whereabouts_wait(team->whereabouts, WAIT_CONNECTION);
  const bool ok = try_groups(&rehearsal) && try_transfers(&rehearsal);
  whereabouts_go_on(team->whereabouts);
  free(rehearsal.host);
  return ok &&
         DRIVER(device, cuMemsetD8Async, (CUdeviceptr)device->arena, 0,
                known_answers_bytes(&device->setup), device->streams[MLC_STREAM_COMPUTE]) &&
         device_await(device, NULL, MLC_STREAM_COMPUTE);
}
