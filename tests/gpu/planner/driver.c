// As much of a driver as cuDNN needs to build a plan: it loads the kernels that it has compiled.
#include <cuda.h>

static char loaded;

// The prototypes are NVIDIA's.
// NOLINTBEGIN(readability-non-const-parameter)
CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
  (void)jit_options, (void)jit_values, (void)jit_count, (void)options, (void)values, (void)count;
  *library = (CUlibrary)&loaded;
  return code ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
// NOLINTEND(readability-non-const-parameter)

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
  *kernel = (CUkernel)library;
  return name ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLibraryUnload(CUlibrary library) {
  return library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  (void)attribute, (void)value, (void)device;
  return kernel ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// cuDNN only checks that these exist. The labels get round the header's prototypes and macros.
#define NEEDS_A_GPU(name)                                                                          \
  CUresult refuse_##name(void) __asm__(#name);                                                     \
  CUresult refuse_##name(void) {                                                                   \
    return CUDA_ERROR_NO_DEVICE;                                                                   \
  }
NEEDS_A_GPU(cuGetErrorName)
NEEDS_A_GPU(cuGetErrorString)
NEEDS_A_GPU(cuCtxGetCurrent)
NEEDS_A_GPU(cuCtxGetLimit)
NEEDS_A_GPU(cuCtxPopCurrent)
NEEDS_A_GPU(cuCtxPushCurrent)
NEEDS_A_GPU(cuStreamGetCtx)
NEEDS_A_GPU(cuLinkCreate)
NEEDS_A_GPU(cuLinkAddData)
NEEDS_A_GPU(cuLinkComplete)
NEEDS_A_GPU(cuLinkDestroy)
NEEDS_A_GPU(cuLaunchKernel)
NEEDS_A_GPU(cuLaunchCooperativeKernel)
NEEDS_A_GPU(cuLaunchKernelEx)
NEEDS_A_GPU(cuDeviceGetCount)
NEEDS_A_GPU(cuDeviceGet)
NEEDS_A_GPU(cuLibraryLoadFromFile)
NEEDS_A_GPU(cuKernelGetAttribute)
NEEDS_A_GPU(cuOccupancyMaxPotentialClusterSize)
NEEDS_A_GPU(cuModuleLoadData)
NEEDS_A_GPU(cuModuleGetFunction)
NEEDS_A_GPU(cuModuleUnload)
NEEDS_A_GPU(cuTensorMapEncodeIm2col)
NEEDS_A_GPU(cuTensorMapEncodeTiled)
NEEDS_A_GPU(cuKernelGetFunction)
