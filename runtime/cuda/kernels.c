// Compiles kernels.cu with NVRTC for the GPU in hand, keeps the cubin on disk, and launches
// kernels.
#include "runtime/cuda/device.h"

#include "runtime/support/cache.h"
#include "runtime/support/files.h"

#include <stdio.h>
#include <stdlib.h>

enum { OPTION_COUNT = 2, HELPER_THREADS = 256, MAX_HELPER_BLOCKS = 1 << 16 };

typedef struct {
  Device *device;
  const char *name, *source, *options[OPTION_COUNT];
} Compilation;

static bool report_log(const Compilation *compilation, nvrtcProgram program) {
  Device *device = compilation->device;
  size_t bytes;
  if (!NVRTC(device, nvrtcGetProgramLogSize, program, &bytes))
    return false;
  char *log = allocate_zeroed(bytes + 1, 1);
  if (NVRTC(device, nvrtcGetProgramLog, program, log))
    failure_set(device->setup.failure, "NVRTC cannot compile %s for sm_%d:\n%s", compilation->name,
                device->architecture, log);
  free(log);
  return false;
}

static bool write_cubin(Device *device, nvrtcProgram program, const char *path) {
  size_t bytes;
  if (!NVRTC(device, nvrtcGetCUBINSize, program, &bytes))
    return false;
  char *cubin = allocate_zeroed(bytes, 1);
  bool ok = NVRTC(device, nvrtcGetCUBIN, program, cubin) &&
            file_write(path, cubin, bytes, device->setup.failure);
  free(cubin);
  return ok;
}

static bool compile(void *context, const char *path, Failure *failure) {
  (void)failure; // it is the device's
  const Compilation *compilation = context;
  Device *device = compilation->device;
  nvrtcProgram program;
  if (!NVRTC(device, nvrtcCreateProgram, &program, compilation->source, compilation->name, 0, NULL,
             NULL))
    return false;
  bool ok = device->nvidia.nvrtcCompileProgram(program, OPTION_COUNT, compilation->options)
                ? report_log(compilation, program)
                : write_cubin(device, program, path);
  device->nvidia.nvrtcDestroyProgram(&program);
  return ok;
}

// A cubin for sm_X0 runs on the later GPUs of its major version. Those between may be Tegras', as
// sm_87 and sm_101 are, which run on nothing else.
int kernels_architecture(const Device *device) {
  const int own = device->architecture, first = own / 10 * 10;
  int count = 0, chosen = 0;
  device->nvidia.nvrtcGetNumSupportedArchs(&count);
  int *known = allocate_zeroed(count, sizeof *known);
  device->nvidia.nvrtcGetSupportedArchs(known);
  for (int i = 0; i < count && chosen != own; i++)
    if (known[i] == own || known[i] == first)
      chosen = known[i];
  free(known);
  return chosen;
}

static char *find_cubin(Device *device, const char *name, const char *source) {
  const char *compiler = nvidia_library_path((void (*)(void))device->nvidia.nvrtcVersion);
  int major, minor, architecture = kernels_architecture(device);
  if (!NVRTC(device, nvrtcVersion, &major, &minor))
    return NULL;
  if (!architecture) {
    failure_set(device->setup.failure,
                "NVRTC %d.%d (%s) cannot compile for %s, which is sm_%d; put a newer one on "
                "LD_LIBRARY_PATH",
                major, minor, compiler, device->name, device->architecture);
    return NULL;
  }
  char target[32], version[32];
  snprintf(target, sizeof target, "--gpu-architecture=sm_%d", architecture);
  snprintf(version, sizeof version, "%d.%d", major, minor);
  Compilation compilation = {device, name, source, {target, "--std=c++17"}};
  // The version leaves out the patch level, so the library's path counts too.
  const char *key[] = {source, target, compilation.options[1], version, compiler, NULL};
  return cache_find(key, "cubin", compile, &compilation, device->setup.failure);
}

bool module_load(Device *device, const char *name, const char *source, CUmodule *module) {
  char *path = find_cubin(device, name, source);
  size_t bytes;
  char *cubin = path ? file_read(path, &bytes, device->setup.failure) : NULL;
  char *call = allocate_text("loading %s from %s", name, path ? path : "");
  bool ok = cubin && nvidia_check(&device->nvidia, LIBRARY_DRIVER,
                                  device->nvidia.cuModuleLoadData(module, cubin), call,
                                  device->setup.failure);
  free(call);
  free(cubin);
  free(path);
  return ok;
}

bool module_launch(Device *device, CUmodule module, const char *name, int64_t items,
                   int64_t arguments[MAX_HELPER_ARGUMENTS]) {
  void *parameters[MAX_HELPER_ARGUMENTS];
  for (int i = 0; i < MAX_HELPER_ARGUMENTS; i++)
    parameters[i] = &arguments[i];
  const int64_t blocks = (items - 1) / HELPER_THREADS + 1;
  CUfunction kernel;
  return DRIVER(device, cuModuleGetFunction, &kernel, module, name) &&
         DRIVER(device, cuLaunchKernel, kernel,
                blocks < MAX_HELPER_BLOCKS ? blocks : MAX_HELPER_BLOCKS, 1, 1, HELPER_THREADS, 1, 1,
                0, device->streams[MLC_STREAM_COMPUTE], parameters, NULL);
}

static bool check_launch(Device *device, const MlcLaunch *launch, CUresult status) {
  if (status == CUDA_SUCCESS)
    return true;
  char call[256];
  snprintf(call, sizeof call, "kernel %s", launch->name);
  // An error may be that of earlier work, which NCCL explains better.
  return communicators_are_sound(device) &&
         nvidia_check(&device->nvidia, LIBRARY_DRIVER, status, call, device->setup.failure);
}

bool launch_find(Device *device, CUmodule module, const MlcLaunch *launch, CUfunction *function) {
  const Nvidia *nvidia = &device->nvidia;
  CUresult status = nvidia->cuModuleGetFunction(function, module, launch->name);
  // More than 48 KiB in all must be asked for.
  if (status == CUDA_SUCCESS && launch->shared_bytes)
    status = nvidia->cuFuncSetAttribute(*function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        launch->shared_bytes);
  if (launch->blocks > INT32_MAX)
    status = CUDA_ERROR_INVALID_VALUE;
  return check_launch(device, launch, status);
}

bool launch_run(Device *device, const MlcLaunch *launch, CUfunction function, void **parameters) {
  return check_launch(device, launch,
                      device->nvidia.cuLaunchKernel(function, launch->blocks, 1, 1, launch->threads,
                                                    1, 1, launch->shared_bytes,
                                                    device->streams[MLC_STREAM_COMPUTE], parameters,
                                                    NULL));
}

static MlcLaunch launch_of(const MlcKernel *kernel) {
  return (MlcLaunch){kernel->name, kernel->blocks, kernel->threads, kernel->shared_bytes};
}

bool kernels_load(Device *device) {
  const MlcProgram *program = device->setup.program;
  const MlcStage *stage = device->setup.stage;
  int max_arguments = 0;
  for (int i = 0; i < stage->task_count; i++)
    if (stage->tasks[i].argument_count > max_arguments)
      max_arguments = stage->tasks[i].argument_count;
  device->parameters = allocate_zeroed(max_arguments + 1, sizeof(void *)); // and the workspace
  device->kernels = allocate_zeroed(program->kernel_count, sizeof(CUfunction));
  if (program->kernel_count == 0)
    return true;

  char *path = allocate_text("%s/kernels.cu", device->setup.folder);
  size_t bytes;
  char *source = file_read(path, &bytes, device->setup.failure);
  bool ok = source && module_load(device, "kernels.cu", source, &device->module);
  for (int i = 0; i < program->kernel_count && ok; i++) {
    const MlcLaunch launch = launch_of(&program->kernels[i]);
    ok = launch_find(device, device->module, &launch, &device->kernels[i]);
  }
  free(source);
  free(path);
  return ok && tensor_core_attention_load(device);
}

void kernels_unload(Device *device) {
  tensor_core_attention_unload(device);
  if (device->module)
    device->nvidia.cuModuleUnload(device->module);
  free(device->kernels);
  free(device->parameters);
}

bool kernels_launch_plain(Device *device, int index, const MlcValue *arguments,
                          int argument_count) {
  const MlcLaunch launch = launch_of(&device->setup.program->kernels[index]);
  for (int i = 0; i < argument_count; i++)
    device->parameters[i] = (void *)&arguments[i];
  return launch_run(device, &launch, device->kernels[index], device->parameters);
}
