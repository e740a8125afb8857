// Has the real cuDNN plan a trainer's attention kernels, through the back end's own code, with no
// GPU. That shows that cuDNN takes the graphs, and within the planned workspace. It says nothing
// about their numbers. The trainer is its train.c as a shared object, which calls this mlc_main.
#include "runtime/cuda/attention.h"
#include "tests/gpu/planner/device.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static Device device;

static bool plan_kernel(const MlcKernel *kernel) {
  Failure cause = {0};
  CudnnGraph *graph =
      kernel->attention ? attention_find_engines(&device, kernel->attention, &cause) : NULL;
  if (!graph) {
    printf("refused %s: %s\n", kernel->name,
           kernel->attention ? cause.message : "the compiler does not offer it");
    return false;
  }
  bool fits = false;
  for (int engine = 0; engine < graph->engine_count && !fits; engine++)
    fits = cudnn_build(graph, engine, device.setup.stage->workspace_bytes);
  printf("%s %s: %d engines, %" PRId64 " + %" PRId64 " of %" PRId64 " bytes\n",
         fits ? "planned" : "refused", kernel->name, graph->engine_count, graph->buffer_bytes,
         graph->engine_bytes, device.setup.stage->workspace_bytes);
  cudnn_destroy(graph);
  free(graph);
  return fits;
}

int mlc_main(const MlcProgram *program, int argc, char **argv) {
  (void)argc, (void)argv;
  device.setup.stage = &program->stages[0];
  bool ok = true;
  for (int i = 0; i < program->kernel_count; i++)
    if (strncmp(program->kernels[i].name, "attention_", strlen("attention_")) == 0)
      ok &= plan_kernel(&program->kernels[i]);
  return !ok;
}

int main(int argc, char **argv) {
  if (argc != 3 && (argc != 4 || strcmp(argv[3], "--deterministic") != 0)) {
    fputs("usage: cudnn_planner ARCHITECTURE TRAIN.so [--deterministic]\n", stderr);
    return 2;
  }
  device.architecture = (int)strtol(argv[1], NULL, 10);
  device.setup.deterministic = argc == 4;
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *trainer = dlopen(argv[2], RTLD_NOW);
  if (!driver || !trainer) {
    fprintf(stderr, "error: %s\n", dlerror());
    return 1;
  }
  device.nvidia.cuDriverGetVersion = (CUresult(*)(int *))dlsym(driver, "cuDriverGetVersion");
  Failure failure = {0};
  if (!nvidia_load(&device.nvidia, LIBRARY_NVRTC, &failure) ||
      !nvidia_load(&device.nvidia, LIBRARY_CUDNN, &failure) ||
      !pretend_device(device.architecture)) {
    fprintf(stderr, "error: cannot describe a GPU to cuDNN. %s\n", failure.message);
    return 1;
  }
  device.nvidia.cudnnBackendSetAttribute = set_attribute_without_handle;
  return ((int (*)(int, char **))dlsym(trainer, "main"))(1, argv);
}
