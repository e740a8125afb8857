// Times the methods of each large product once, and keeps the fastest in the kernel cache.
//
// That happens before the arena holds anything, at the addresses of the product's first task. The
// operands are noise, since a GPU draws less power on zeros and then clocks higher.
#include "runtime/cuda/products.h"

#include "runtime/support/cache.h"
#include "runtime/support/files.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 3, RUNS_IN_ROUND = 4, LEAST_MULTIPLICATIONS = 1 << 24 };

// A later method must win by this factor, so that noise does not decide between equals.
static const float clear_win = 0.99F;

typedef struct {
  Device *device;
  int index;
  char *operands[OPERANDS];
  CUevent start, end;
  bool arena_is_used;
} Tuning;

static int64_t span_bytes(const MlcMatrix *matrix, int64_t batch, int64_t rows, int64_t columns) {
  return format_bytes(matrix->format) *
         ((batch - 1) * matrix->batch_stride + (rows - 1) * matrix->row_stride +
          (columns - 1) * matrix->column_stride + 1);
}

static bool prepare_operands(Tuning *tuning) {
  Device *device = tuning->device;
  const MlcProduct *product = &device->setup.program->products[tuning->index];
  const MlcTask *task = device->products[tuning->index].task;
  for (int i = 0; i < MATRICES + product->has_bias; i++)
    tuning->operands[i] =
        device->arena + device->setup.stage->arguments[task->first_argument + i].buffer.offset.base;
  tuning->arena_is_used = true;
  return plain_noise_fill(device, tuning->operands[A],
                          span_bytes(&product->a, product->batch, product->m, product->k)) &&
         plain_noise_fill(device, tuning->operands[B],
                          span_bytes(&product->b, product->batch, product->k, product->n));
}

static bool run_once(const Tuning *tuning) {
  char *const *operands = tuning->operands;
  return products_run(tuning->device, tuning->index, operands[A], operands[B], operands[C],
                      operands[BIAS]);
}

// cuBLASLt may refuse to launch what its own heuristic has proposed.
static bool launches(const Tuning *tuning) {
  DeviceSetup *setup = &tuning->device->setup;
  Failure *failure = setup->failure, refusal = {0};
  setup->failure = &refusal;
  const bool ok = run_once(tuning);
  setup->failure = failure;
  return ok;
}

// The run before the clock starts loads the method's code, and keeps the GPU from waiting for us.
static bool time_chosen_method(const Tuning *tuning, float *milliseconds) {
  Device *device = tuning->device;
  CUstream stream = device->streams[MLC_STREAM_COMPUTE];
  *milliseconds = INFINITY;
  if (!launches(tuning))
    return true;
  bool ok = DRIVER(device, cuEventRecord, tuning->start, stream);
  for (int run = 0; run < RUNS_IN_ROUND && ok; run++)
    ok = run_once(tuning);
  return ok && DRIVER(device, cuEventRecord, tuning->end, stream) &&
         device_await(device, tuning->end, MLC_STREAM_COMPUTE) &&
         DRIVER(device, cuEventElapsedTime, milliseconds, tuning->start, tuning->end);
}

// The methods take turns, so that a change in the clock rate meets all of them.
static bool write_fastest(void *context, const char *path, Failure *failure) {
  Tuning *tuning = context;
  ProductPlan *plan = &tuning->device->products[tuning->index];
  float least[MOST_METHODS] = {0};
  bool ok = prepare_operands(tuning);
  for (int round = 0; round < ROUNDS; round++) {
    for (int method = 0; method < plan->method_count && ok; method++) {
      float milliseconds = 0;
      plan->chosen = method;
      ok = time_chosen_method(tuning, &milliseconds);
      if (!round || milliseconds < least[method])
        least[method] = milliseconds;
    }
  }
  int fastest = 0;
  for (int method = 1; method < plan->method_count; method++)
    if (least[method] < least[fastest] * clear_win)
      fastest = method;
  char text[16];
  return ok && file_write(path, text, snprintf(text, sizeof text, "%d\n", fastest), failure);
}

static char *describe_matrix(const MlcMatrix *matrix, uint32_t alignment) {
  return allocate_text("%d %" PRId64 " %" PRId64 " %" PRId64 " %u", matrix->format,
                       matrix->batch_stride, matrix->row_stride, matrix->column_stride, alignment);
}

// The key holds all that the heuristic's list depends on. The entry is a place in that list.
static char *find_entry(Tuning *tuning) {
  Device *device = tuning->device;
  const MlcProduct *product = &device->setup.program->products[tuning->index];
  const ProductPlan *plan = &device->products[tuning->index];
  char *key[] = {allocate_text("%s, cuBLASLt %zu, %" PRId64 " bytes of workspace, %d methods",
                               device->name, device->nvidia.cublasLtGetVersion(),
                               device->setup.stage->workspace_bytes, plan->method_count),
                 allocate_text("%" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 " %d %u",
                               product->batch, product->m, product->n, product->k,
                               product->accumulate, plan->alignment[BIAS]),
                 describe_matrix(&product->a, plan->alignment[A]),
                 describe_matrix(&product->b, plan->alignment[B]),
                 describe_matrix(&product->c, plan->alignment[C]),
                 NULL};
  char *path =
      cache_find((const char *const *)key, "method", write_fastest, tuning, device->setup.failure);
  for (char **text = key; *text; text++)
    free(*text);
  return path;
}

// A damaged entry costs only speed: the heuristic's first method stands in.
static bool choose_method(Tuning *tuning) {
  ProductPlan *plan = &tuning->device->products[tuning->index];
  char *path = find_entry(tuning);
  size_t bytes;
  char *text = path ? file_read(path, &bytes, tuning->device->setup.failure) : NULL;
  long method = text ? strtol(text, NULL, 10) : 0;
  plan->chosen = method > 0 && method < plan->method_count ? (int)method : 0;
  bool ok = text != NULL;
  free(text);
  free(path);
  return ok;
}

static bool is_worth_timing(const MlcProduct *product, const ProductPlan *plan) {
  return plan->method_count > 1 &&
         (double)product->batch * product->m * product->n * product->k >= LEAST_MULTIPLICATIONS;
}

bool products_tune(Device *device) {
  const MlcProgram *program = device->setup.program;
  if (device->setup.deterministic)
    return true;
  Tuning tuning = {.device = device};
  bool ok = DRIVER(device, cuEventCreate, &tuning.start, 0) &&
            DRIVER(device, cuEventCreate, &tuning.end, 0);
  for (; tuning.index < program->product_count && ok; tuning.index++)
    if (is_worth_timing(&program->products[tuning.index], &device->products[tuning.index]))
      ok = plain_products_load(device) && choose_method(&tuning);
  if (tuning.start)
    device->nvidia.cuEventDestroy(tuning.start);
  if (tuning.end)
    device->nvidia.cuEventDestroy(tuning.end);
  return ok && (!tuning.arena_is_used ||
                DRIVER(device, cuMemsetD8Async, (CUdeviceptr)device->arena, 0,
                       device->setup.stage->arena_bytes, device->streams[MLC_STREAM_COMPUTE]));
}

void products_agree(Device *device) {
  const Team *team = device->setup.team;
  const int count = device->setup.program->product_count;
  if (team->size == 1 || !count)
    return;
  const int stages = device->setup.program->stage_count, stage_ranks = team->size / stages;
  uint8_t *choices = allocate_zeroed(stages, count);
  uint8_t *first = choices + (size_t)(team->rank / stage_ranks) * count;
  for (int i = 0; team->rank % stage_ranks == 0 && i < count; i++)
    first[i] = device->products[i].chosen;
  team_merge(team, choices, (size_t)stages * count);
  for (int i = 0; i < count; i++)
    device->products[i].chosen = first[i] < device->products[i].method_count ? first[i] : 0;
  free(choices);
}
