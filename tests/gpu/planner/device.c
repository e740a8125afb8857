// A GPU as the JSON that cuDNN writes for one.
#include "tests/gpu/planner/device.h"

#include <cudnn_graph.h>
#include <dlfcn.h>
#include <stdio.h>

static void *library;
static cudnnBackendDescriptor_t device;

#define REAL(name) ((__typeof__(&(name)))dlsym(library, #name))

bool pretend_device(int architecture) {
  // An A100, an H100 and a B200. The smaller GPUs of each generation have less shared memory.
  const int processors = architecture == 80 ? 108 : architecture == 100 ? 148 : 132;
  const int shared_bytes = architecture == 80                          ? 166912
                           : architecture == 90 || architecture == 100 ? 232448
                                                                       : 101376;
  char text[1024];
  int length = snprintf(
      text, sizeof text,
      "{\"deviceName\": \"sm_%d\", \"deviceVer\": %d, \"driverVer\": 13000, \"cudaDeviceId\": 0,"
      " \"pciDeviceId\": 0, \"isTccDriver\": 0, \"supportCoopLaunch\": 1,"
      " \"multiProcessorCount\": %d, \"maxSharedMemoryPerBlockOptin\": %d,"
      " \"maxSharedMemoryPerBlock\": 49152, \"reservedSharedMemoryPerBlock\": 1024,"
      " \"warpSize\": 32, \"maxThreadsPerBlock\": 1024, \"maxThreadsPerSM\": 2048,"
      " \"maxCtasPerSM\": 32, \"regsPerBlock\": 65536, \"maxRegistersPerSM\": 65536,"
      " \"maxBlockSize\": [1024, 1024, 64], \"maxGridSize\": [2147483647, 65535, 65535],"
      " \"totalGlobalMem\": 85899345920, \"l2CacheSize\": 41943040,"
      " \"smClockRateKHz\": 1410000, \"memClockRateKHz\": 1593000, \"memoryBusWidth\": 5120}",
      architecture, 10 * architecture, processors, shared_bytes);
  library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);
  return library &&
         !REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &device) &&
         !REAL(cudnnBackendSetAttribute)(device, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                         CUDNN_TYPE_CHAR, length + 1, text) &&
         !REAL(cudnnBackendFinalize)(device);
}

static cudnnStatus_t set_device(void *descriptor, cudnnBackendAttributeName_t name) {
  return REAL(cudnnBackendSetAttribute)(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                        &device);
}

unsigned set_attribute_without_handle(void *descriptor, unsigned name, unsigned type, int64_t count,
                                      const void *values) {
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE)
    return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE)
    return set_device(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  cudnnStatus_t status = REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
  if (!status && name == CUDNN_ATTR_ENGINEHEUR_MODE)
    return set_device(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
  if (!status && name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX)
    return set_device(descriptor, CUDNN_ATTR_ENGINE_DEVICEPROP);
  return status;
}
