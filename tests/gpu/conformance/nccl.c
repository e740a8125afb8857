// NCCL between processes, mostly through the back end.
#include "suite.h"

#include <stdlib.h>

enum { COUNT = 12, ROWS = 3, MAX_ELEMENTS = 4 * COUNT, RESULT = 1024, SCRATCH = 2048 };
enum { DP = 1 << MLC_AXIS_DP, TP = 1 << MLC_AXIS_TP };

static const MlcTask axes_in_use[] = {
    {MLC_TASK_ALL_GATHER, .axes = DP, .rows = ROWS},
    {MLC_TASK_ALL_REDUCE, .axes = TP, .dtype = DTYPE_F32, .reduction = MLC_MAX},
    {MLC_TASK_ALL_REDUCE, .axes = DP | TP}};

// Small enough that sums of four are exact in every format.
static int value_of(int rank, int64_t index) {
  return (rank * 7 + index * (rank + 2)) % 31;
}

static void put_values(DType dtype) {
  float values[MAX_ELEMENTS];
  for (int i = 0; i < MAX_ELEMENTS; i++)
    put_number(values, dtype, i, value_of(world.rank, i));
  put(0, values, (size_t)MAX_ELEMENTS * dtype_bytes(dtype));
}

static int member_rank(Group group, unsigned axes, int member) {
  return group.first_rank + member * (axes == DP ? 2 : 1);
}

static int expected_value(const MlcTask *task, Group group, int index) {
  int width = COUNT / task->rows;
  if (task->kind == MLC_TASK_ALL_GATHER || task->kind == MLC_TASK_ALL_TO_ALL) {
    int row = index / width / group.size;
    int block = task->kind == MLC_TASK_ALL_TO_ALL ? group.index : 0;
    return value_of(member_rank(group, task->axes, index / width % group.size),
                    block * COUNT + row * width + index % width);
  }
  if (task->kind == MLC_TASK_REDUCE_SCATTER)
    index = (index / width * group.size + group.index) * width + index % width;
  int result = value_of(group.first_rank, index);
  for (int member = 1; member < group.size; member++) {
    int value = value_of(member_rank(group, task->axes, member), index);
    if (task->reduction == MLC_SUM)
      result += value;
    else if ((value > result) == (task->reduction == MLC_MAX))
      result = value;
  }
  return result;
}

static void check_collective(MlcTask task) {
  Group group = grid_group(gpu->setup.program, world.rank, task.axes);
  int64_t result = task.kind == MLC_TASK_ALL_REDUCE ? 0 : RESULT;
  bool is_reduction = task.kind == MLC_TASK_ALL_REDUCE || task.kind == MLC_TASK_REDUCE_SCATTER;
  put_values(task.dtype);
  EXPECT(mlc_backend.collective(gpu, &task, arena, arena + result, arena + SCRATCH));
  float values[MAX_ELEMENTS];
  get(values, result, sizeof values);
  for (int i = 0; i < COUNT * (is_reduction ? 1 : group.size); i++)
    EXPECT(number_at(values, task.dtype, i) == expected_value(&task, group, i) ||
           FAIL(&failure, "kind %d, format %d, axes %u", task.kind, task.dtype, task.axes));
}

static void collectives(void) {
  open_program((MlcProgram){.axis_size = {[MLC_AXIS_DP] = world.size / 2, [MLC_AXIS_TP] = 2}},
               (MlcStage){.task_count = 3, .tasks = axes_in_use});
  for (int set = 0; set < 3; set++)
    for (MlcTaskKind kind = MLC_TASK_ALL_GATHER; kind <= MLC_TASK_ALL_TO_ALL; kind++)
      for (DType dtype = DTYPE_BOOL; dtype <= DTYPE_F32; dtype++)
        check_collective((MlcTask){
            kind, .dtype = dtype, .reduction = (dtype + set) % 3, .axes = axes_in_use[set].axes,
            .count = COUNT, .rows = set == 2 || kind == MLC_TASK_ALL_REDUCE ? 1 : ROWS + set});
}

static void transfers(void) {
  enum { LARGE = 1 << 20 }; // more than NCCL buffers, so the sends really block
  open_gpu();
  int other = !world.rank;
  put(4L * LARGE - 4, &(float){10 + world.rank}, 4);
  put(0, &(float){20 + world.rank}, 4);
  Transfer run[] = {{true, other, arena, DTYPE_F32, LARGE, NULL, 0},
                    {true, other, arena, DTYPE_F32, 1, NULL, 0},
                    {false, other, arena + 4L * LARGE, DTYPE_F32, LARGE, NULL, 0},
                    {false, other, arena + 8L * LARGE, DTYPE_F32, 1, NULL, 0}};
  EXPECT(mlc_backend.exchange(gpu, run, 4));
  EXPECT(get_float(8L * LARGE - 4) == 10 + other && get_float(8L * LARGE) == 20 + other);
}

static void answers(void) {
  open_gpu();
  put(0, &(float){1 + world.rank}, 4);
  send_and_answer(2, false);
  EXPECT(get_float(world.rank ? 0 : ARENA_BYTES / 2) == 1);
}

static void in_place(void) {
  open_gpu();
  char *own = arena + 4L * COUNT * world.rank;
  put_values(DTYPE_F32);
  EXPECT(NCCL(gpu, ncclReduceScatter, arena, own, COUNT, ncclFloat32, ncclSum, gpu->world, side));
  EXPECT(NCCL(gpu, ncclAllGather, own, arena, COUNT, ncclFloat32, gpu->world, side));
  for (int64_t i = 0; i < 2L * COUNT; i++)
    EXPECT(get_float(4 * i) == value_of(0, i) + value_of(1, i));
  EXPECT(api->ncclSend(arena, 1, ncclFloat32, world.size, gpu->world, side) != ncclSuccess);
}

static void duplicate_gpu(void) {
  static Nvidia nvidia;
  CUcontext context;
  ncclUniqueId id;
  ncclComm_t comm;
  setenv("NCCL_SOCKET_IFNAME", "lo", false);
  EXPECT(nvidia_load(&nvidia, LIBRARY_DRIVER, &failure) &&
         nvidia_load(&nvidia, LIBRARY_NCCL, &failure));
  EXPECT(!nvidia.cuInit(0) && !nvidia.cuDevicePrimaryCtxRetain(&context, 0) &&
         !nvidia.cuCtxSetCurrent(context));
  EXPECT(world.rank > 0 || !nvidia.ncclGetUniqueId(&id));
  process_group_broadcast(&world, &id, sizeof id);
  EXPECT(nvidia.ncclCommInitRank(&comm, world.size, id, world.rank) != ncclSuccess);
}

const Case nccl_cases[] = {
    {"every collective and format on 2 ranks", collectives, 2},
    {"every collective and format on 2 x 2 ranks", collectives, 4},
    {"grouped transfers progress together, and match in order", transfers, 2},
    {"a run may hold sends and the answers to them", answers, 2},
    {"collectives work in place", in_place, 2},
    {"two ranks on one GPU of one host are refused", duplicate_gpu, 2},
    {0},
};
