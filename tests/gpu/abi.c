// Prints what runtime/cuda/ assumes of NVIDIA's binary interface. With REAL_HEADERS it prints what
// their headers say, and fails to compile if a prototype differs. The two lists must be equal.
#ifdef REAL_HEADERS
#define __CUDA_BF16_TYPES_EXIST__ // or older headers leave ncclBfloat16 out of C
#include <cublasLt.h>
#include <cuda.h>
#include <cudnn_graph.h>
#include <nccl.h>
#include <nvrtc.h>
#else
#include "runtime/cuda/nvidia.h"
#endif

#include <stddef.h>
#include <stdio.h>

#define TEXT(name) #name
#define TYPE(name) printf("type %s %zu %zu\n", #name, sizeof(name), _Alignof(name))
#define FIELD(type, name)                                                                          \
  printf("field %s %zu %zu\n", #name, offsetof(type, name), sizeof((type){0}.name))

static void print_table(void) {
#ifdef REAL_HEADERS
  // The header's macros turn `name` into the versioned symbol.
#define FUNCTION(library, result, name, suffix, parameters)                                        \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters), #name);        \
  printf("function %s %s\n", #library, TEXT(name));
#else
#define FUNCTION(library, result, name, suffix, parameters)                                        \
  printf("function %s %s\n", #library, #name suffix);
#endif
#define CONSTANT(name, value) printf("constant %s %d\n", #name, name);
#include "runtime/cuda/nvidia.def"
}

int main(void) {
  print_table();
  // clang-format off
  TYPE(CUdevice); TYPE(CUdeviceptr); TYPE(CUresult); TYPE(CUdevice_attribute);
  TYPE(CUfunction_attribute); TYPE(CUcontext); TYPE(CUstream); TYPE(CUevent);
  TYPE(CUmodule); TYPE(CUfunction); TYPE(nvrtcResult); TYPE(nvrtcProgram);
  TYPE(CUstreamCaptureMode); TYPE(CUgraph); TYPE(CUgraphExec); TYPE(CUuuid);
  TYPE(cublasStatus_t); TYPE(cublasComputeType_t); TYPE(cudaDataType_t); TYPE(cublasLtHandle_t);
  TYPE(cublasLtMatmulDesc_t); TYPE(cublasLtMatmulDescAttributes_t); TYPE(cublasLtMatrixLayout_t);
  TYPE(cublasLtMatrixLayoutAttribute_t); TYPE(cublasLtMatmulPreference_t);
  TYPE(cublasLtMatmulPreferenceAttributes_t); TYPE(cublasLtMatmulAlgo_t);
  TYPE(ncclResult_t); TYPE(ncclDataType_t); TYPE(ncclRedOp_t); TYPE(ncclComm_t); TYPE(ncclUniqueId);
  TYPE(cudnnStatus_t); TYPE(cudnnDataType_t); TYPE(cudnnPointwiseMode_t); TYPE(cudnnHandle_t);
  TYPE(cudnnReduceTensorOp_t); TYPE(cudnnBackendDescriptor_t); TYPE(cudnnBackendDescriptorType_t);
  TYPE(cudnnBackendAttributeName_t); TYPE(cudnnBackendAttributeType_t); TYPE(cudnnBackendHeurMode_t);

  TYPE(cublasLtMatmulHeuristicResult_t);
  FIELD(cublasLtMatmulHeuristicResult_t, algo); FIELD(cublasLtMatmulHeuristicResult_t, state);
  FIELD(cublasLtMatmulHeuristicResult_t, workspaceSize);
  // clang-format on
  return 0;
}
