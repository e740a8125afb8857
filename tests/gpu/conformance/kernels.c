// Compiling and launching kernels: limits, barriers, shuffles and faults.
#include "suite.h"

#include <string.h>

static void grid_numbers(void) {
  open_gpu();
  EXPECT(!launch(kernel_named("number_threads"), 3, 100, 0, compute, at(0), 290));
  float out[300];
  get(out, 0, sizeof out);
  for (int i = 0; i < 300; i++)
    EXPECT(out[i] == (i < 290 ? i + 3 : 0));
}

static void launch_limits(void) {
  open_gpu();
  CUfunction store = kernel_named("store"), bounded = kernel_named("number_threads");
  EXPECT(launch(store, 0, 32, 0, compute, at(0), 1) != CUDA_SUCCESS);
  EXPECT(launch(store, 1, 1025, 0, compute, at(0), 1) != CUDA_SUCCESS);
  EXPECT(launch(bounded, 1, 129, 0, compute, at(0), 1) != CUDA_SUCCESS);
  void *parameters[] = {&arena, &(int64_t){1}};
  EXPECT(api->cuLaunchKernel(store, 1, 65536, 1, 1, 1, 1, 0, compute, parameters, NULL));
  EXPECT(api->cuModuleGetFunction(&bounded, gpu->module, "missing") != CUDA_SUCCESS);
  EXPECT(!launch(store, 1, 1024, 0, compute, at(0), 7) && get_float(4L * 1023) == 7);
}

static void shared_limits(void) {
  enum { KIB = 1024, ATTRIBUTE = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES };
  open_gpu();
  CUfunction sum = kernel_named("sum_shared");
  EXPECT(!launch(sum, 1, 64, 16 * KIB, compute, at(0), 4096) && get_float(0) == 1.5 * 4096);
  EXPECT(launch(sum, 1, 64, 16 * KIB + 16, compute, at(0), 4096) != CUDA_SUCCESS);
  EXPECT(api->cuFuncSetAttribute(sum, ATTRIBUTE, 256 * KIB) != CUDA_SUCCESS);
  EXPECT(api->cuFuncSetAttribute(sum, ATTRIBUTE, 64 * KIB) == CUDA_SUCCESS);
  EXPECT(!launch(sum, 1, 64, 64 * KIB, compute, at(0), 16384) && get_float(0) == 1.5 * 16384);
}

static void barriers(void) {
  open_gpu();
  EXPECT(!launch(kernel_named("reverse"), 4, 64, 0, compute, at(0), true));
  float out[4 * 64];
  get(out, 0, sizeof out);
  for (int i = 0; i < 4 * 64; i++)
    EXPECT(out[i] == 63 - i % 64);
}

static void shuffles(void) {
  open_gpu();
  for (int width = 8; width <= 32; width *= 2) {
    EXPECT(!launch(kernel_named("shuffle"), 1, 64, 0, compute, at(0), width));
    int32_t out[64][6];
    get(out, 0, sizeof out);
    for (int i = 0; i < 64; i++) {
      int lane = i % width;
      int32_t expected[6] = {
          i - lane + 3, i ^ 5, lane >= 2 ? i - 2 : i, lane + 2 < width ? i + 2 : i, 0xf, 32};
      EXPECT(memcmp(out[i], expected, sizeof expected) == 0);
    }
  }
}

static void atomics(void) {
  open_gpu();
  EXPECT(!launch(kernel_named("count_atomically"), 5, 100, 0, compute, at(0), 2));
  EXPECT(get_float(0) == 1000);
}

static void misaligned_vector(void) {
  open_gpu();
  CUfunction copy = kernel_named("copy_four");
  EXPECT(!launch(copy, 1, 1, 0, compute, at(16), 1) && drain(compute) == CUDA_SUCCESS);
  EXPECT(!launch(copy, 1, 1, 0, compute, at(4), 1));
  EXPECT(drain(compute) == CUDA_ERROR_MISALIGNED_ADDRESS);
}

static void wild_access(void) {
  open_gpu();
  EXPECT(!launch(kernel_named("store"), 1, 1, 0, compute, 4096, 1));
  EXPECT(drain(compute) == CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT(api->cuMemAlloc(&(CUdeviceptr){0}, 256) == CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT(!mlc_backend.finish(gpu) && strstr(failure.message, "(700)"));
}

static void compile_error(void) {
  open_gpu();
  CUmodule module;
  EXPECT(!module_load(gpu, "wrong.cu", "\n__device__ uint32_t x;", &module));
  EXPECT(strstr(failure.message, "wrong.cu(2)") && strstr(failure.message, "uint32_t"));
}

static void wrong_architecture(void) {
  open_gpu();
  CUmodule module;
  gpu->architecture = gpu->architecture / 10 == 8 ? 90 : 80;
  EXPECT(!module_load(gpu, "other.cu", "extern \"C\" __global__ void nothing() {}", &module));
  EXPECT(strstr(failure.message, "loading other.cu"));
}

static void unknown_architecture(void) {
  const char *source = "extern \"C\" __global__ void nothing() {}";
  open_gpu();
  int own = gpu->architecture;
  gpu->architecture = own == 90 ? 98 : own; // other major versions have several GPUs
  EXPECT(module_load(gpu, "near.cu", source, &gpu->module));
  gpu->architecture = 990;
  EXPECT(!module_load(gpu, "far.cu", source, &(CUmodule){0}));
  EXPECT(strstr(failure.message, "sm_990; put a newer one"));
}

static const int known_to_12_8[] = {50, 52, 53, 60, 61, 62,  70,  72, 75,
                                    80, 86, 87, 89, 90, 100, 101, 120};

static nvrtcResult count_of_12_8(int *count) {
  *count = sizeof known_to_12_8 / sizeof *known_to_12_8;
  return 0;
}

static nvrtcResult list_of_12_8(int *architectures) {
  memcpy(architectures, known_to_12_8, sizeof known_to_12_8);
  return 0;
}

static void no_cubin_of_a_tegra(void) {
  static const int choices[][2] = {{103, 100}, {101, 101}, {121, 120}, {89, 89}, {110, 0}};
  static Device device = {.nvidia = {.nvrtcGetNumSupportedArchs = count_of_12_8,
                                     .nvrtcGetSupportedArchs = list_of_12_8}};
  for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
    device.architecture = choices[i][0];
    EXPECT(kernels_architecture(&device) == choices[i][1]);
  }
}

const Case kernel_cases[] = {
    {"threads know their place in the grid", .run = grid_numbers},
    {"launches keep to the limits of grids and blocks", .run = launch_limits},
    {"more than 48 KiB of shared memory must be asked for", .run = shared_limits},
    {"a barrier orders shared memory", .run = barriers},
    {"shuffles and votes", .run = shuffles},
    {"atomic additions", .run = atomics},
    {"a misaligned vector faults", .run = misaligned_vector},
    {"a wild access ends the context", .run = wild_access},
    {"a compile error gives NVRTC's log", .run = compile_error},
    {"a cubin for another architecture is refused", .run = wrong_architecture},
    {"a GPU that NVRTC does not know takes a cubin of its family", .run = unknown_architecture},
    {"that cubin is never a Tegra's", .run = no_cubin_of_a_tegra},
    {0},
};
