// Turns the statuses of NVIDIA's libraries into messages, and recognises a full GPU behind them.
#include "runtime/cuda/nvidia.h"

#include <string.h>

// The most that a library asks for at once: NCCL for buffers, and the others for their code.
enum { MIB = 1 << 20, NCCL_REQUEST = 512 * MIB, CODE_REQUEST = 64 * MIB };

static const char out_of_memory[] = "the GPU is out of memory";

static void describe(const Nvidia *nvidia, Library library, unsigned status, const char *call,
                     Failure *cause) {
  const char *name = NULL;
  switch (library) {
  case LIBRARY_DRIVER: nvidia->cuGetErrorString(status, &name); break;
  case LIBRARY_NVRTC: name = nvidia->nvrtcGetErrorString(status); break;
  case LIBRARY_BLAS: name = nvidia->cublasLtGetStatusName(status); break;
  case LIBRARY_CUDNN: name = nvidia->cudnnGetErrorString(status); break;
  case LIBRARY_NCCL:
    failure_set(cause, "%s failed: %s. %s", call, nvidia->ncclGetErrorString(status),
                nvidia->ncclGetLastError(NULL));
    return;
  }
  failure_set(cause, "%s failed: %s (%u)", call, name ? name : "unknown error", status);
}

static bool has_less_free(const Nvidia *nvidia, size_t bytes) {
  size_t available, total;
  return nvidia->cuMemGetInfo && !nvidia->cuMemGetInfo(&available, &total) && available < bytes;
}

// NCCL has no status for it, and its last message is that of the allocation or of its caller.
static bool nccl_lacked_memory(const Nvidia *nvidia, unsigned status, const char *text) {
  return !strstr(text, "host alloc") &&
         (strstr(text, "out of memory") || strstr(text, "Failed to CUDA") ||
          (status == ncclUnhandledCudaError && has_less_free(nvidia, NCCL_REQUEST)));
}

// cuBLASLt and cuDNN load a kernel at its first use, and report only that it did not run.
static bool lacked_memory(const Nvidia *nvidia, Library library, unsigned status,
                          const char *text) {
  switch (library) {
  case LIBRARY_DRIVER: return status == CUDA_ERROR_OUT_OF_MEMORY;
  case LIBRARY_NCCL: return nccl_lacked_memory(nvidia, status, text);
  case LIBRARY_BLAS:
    return status == CUBLAS_STATUS_ALLOC_FAILED ||
           (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE &&
            has_less_free(nvidia, CODE_REQUEST));
  case LIBRARY_CUDNN:
    return status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ||
           ((status == CUDNN_STATUS_NOT_INITIALIZED || status >= CUDNN_STATUS_INTERNAL_ERROR) &&
            has_less_free(nvidia, CODE_REQUEST));
  default: return false;
  }
}

static bool fail_for_memory(const Failure *cause, Failure *failure) {
  return FAIL(failure, "%s (%s); free it of other programs, or compile with a smaller --memory",
              out_of_memory, cause->message);
}

bool nvidia_check(const Nvidia *nvidia, Library library, unsigned status, const char *call,
                  Failure *failure) {
  if (status == 0)
    return true;
  Failure cause = {0};
  describe(nvidia, library, status, call, &cause);
  if (!lacked_memory(nvidia, library, status, cause.message))
    return FAIL(failure, "%s", cause.message);
  if (strcmp(call, "cuMemAllocHost") == 0)
    return FAIL(failure, "cannot pin host memory (%s); raise the job's limit on memory",
                cause.message);
  return fail_for_memory(&cause, failure);
}

bool nvidia_lacked_memory(const Failure *failure) {
  return strstr(failure->message, out_of_memory);
}

bool nvidia_check_room(const Nvidia *nvidia, const Failure *refusal, Failure *failure) {
  if (nvidia_lacked_memory(refusal))
    return FAIL(failure, "%s", refusal->message);
  return !has_less_free(nvidia, CODE_REQUEST) || fail_for_memory(refusal, failure);
}
