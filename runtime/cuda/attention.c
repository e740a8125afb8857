// Gives cuDNN each attention kernel that it will take. The others, or all where there is no cuDNN,
// run as they were generated.
#include "runtime/cuda/cudnn_graph.h"
#include "runtime/cuda/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Releases up to 9.10.1 have known faults in attention. Up to 9.15.0, the backward pass is only
// right for whole tiles of keys.
enum { OLDEST_VERSION = 91002, LAST_WITH_WHOLE_TILES = 91500, KEY_TILE = 128 };
enum { WINDOW_FAULT_VERSION = 91400 };

// Multiply-adds in a forward pass, from which a slow kernel is worth a warning.
#define NOTICEABLE_WORK 1e9

// NVIDIA's front end enforces these limits, and cuDNN itself plans graphs that break them.
static const char *known_limit(const MlcAttention *a, int architecture, size_t version) {
  const int64_t widest = a->backward && architecture / 10 != 9 ? 128 : 256;
  if (a->depth > widest || a->value > widest)
    return "its heads are too wide for cuDNN on this GPU";
  if (a->queries == 1 || a->keys == 1 || (a->window && a->queries > a->keys))
    return "cuDNN does not take its numbers of queries and keys";
  if ((a->backward && version <= LAST_WITH_WHOLE_TILES && a->keys % KEY_TILE) ||
      (version == WINDOW_FAULT_VERSION && a->window && !a->causal))
    return "it needs a newer cuDNN";
  return NULL;
}

bool attentions_open(Device *device, Failure *cause) {
  Nvidia *nvidia = &device->nvidia;
  if (!nvidia_load(nvidia, LIBRARY_CUDNN, cause))
    return false;
  size_t version = nvidia->cudnnGetVersion();
  if (version < OLDEST_VERSION)
    return FAIL(cause, "cuDNN is %zu.%zu.%zu, and 9.10.2 or later is needed", version / 10000,
                version / 100 % 100, version % 100);
  cudnnHandle_t handle;
  if (!nvidia_check(nvidia, LIBRARY_CUDNN, nvidia->cudnnCreate(&handle), "cudnnCreate", cause))
    return false;
  device->cudnn = handle;
  return nvidia_check(nvidia, LIBRARY_CUDNN,
                      nvidia->cudnnSetStream(handle, device->streams[MLC_STREAM_COMPUTE]),
                      "cudnnSetStream", cause);
}

CudnnGraph *attention_plan(const Device *device, const MlcAttention *attention, Failure *cause) {
  const Nvidia *nvidia = &device->nvidia;
  const char *limit = known_limit(attention, device->architecture, nvidia->cudnnGetVersion());
  if (limit) {
    failure_set(cause, "%s", limit);
    return NULL;
  }
  CudnnGraph *graph = allocate_zeroed(1, sizeof *graph);
  graph->nvidia = nvidia;
  graph->handle = device->cudnn;
  cudnn_attention(graph, attention);
  if (cudnn_plan(graph, device->setup.stage->workspace_bytes))
    return graph;
  if (nvidia_check(nvidia, LIBRARY_CUDNN, graph->status, "planning with cuDNN", cause))
    failure_set(cause, "cuDNN has no engine for it that fits the workspace");
  cudnn_destroy(graph);
  free(graph);
  return NULL;
}

static bool stage_launches(const MlcStage *stage, int kernel) {
  for (int i = 0; i < stage->task_count; i++)
    if (stage->tasks[i].kind == MLC_TASK_KERNEL && stage->tasks[i].index == kernel)
      return true;
  return false;
}

static bool is_noticeable(const Device *device, const MlcAttention *a) {
  const Team *team = device->setup.team;
  return team->rank % (team->size / device->setup.program->stage_count) == 0 &&
         (double)a->batch * a->heads * a->queries * a->keys * (a->depth + a->value) >
             NOTICEABLE_WORK;
}

void attentions_plan(Device *device) {
  const MlcProgram *program = device->setup.program;
  device->attentions = allocate_zeroed(program->kernel_count, sizeof(CudnnGraph *));
  const char *setting = getenv("MLC_CUDNN");
  if (setting && strcmp(setting, "0") == 0)
    return;
  Failure missing = {0};
  bool has_warned = false;
  for (int i = 0; i < program->kernel_count; i++) {
    const MlcAttention *attention = program->kernels[i].attention;
    // cuDNN's backward pass adds up dq with atomics.
    if (!attention || !stage_launches(device->setup.stage, i) ||
        (attention->backward && device->setup.deterministic))
      continue;
    if (!device->cudnn && !has_failed(&missing))
      attentions_open(device, &missing);
    Failure cause = missing;
    if (!has_failed(&cause))
      device->attentions[i] = attention_plan(device, attention, &cause);
    if (!device->attentions[i] && !has_warned && is_noticeable(device, attention)) {
      fprintf(stderr, "warning: %s runs without tensor cores, and so slowly: %s\n",
              program->kernels[i].name, cause.message);
      has_warned = true;
    }
  }
}

void attentions_destroy(Device *device) {
  for (int i = 0; device->attentions && i < device->setup.program->kernel_count; i++) {
    if (device->attentions[i])
      cudnn_destroy(device->attentions[i]);
    free(device->attentions[i]);
  }
  free(device->attentions);
  if (device->cudnn)
    device->nvidia.cudnnDestroy(device->cudnn);
}

bool attentions_run(Device *device, int kernel, const MlcValue *arguments) {
  cudnnStatus_t status = cudnn_run(device->attentions[kernel], arguments,
                                   device->arena + device->setup.stage->workspace_offset);
  // An error may be that of earlier work, which NCCL explains better.
  return !status || (communicators_are_sound(device) &&
                     nvidia_check(&device->nvidia, LIBRARY_CUDNN, status, "attention in cuDNN",
                                  device->setup.failure));
}
