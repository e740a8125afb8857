// Loads each of NVIDIA's libraries and opens the first GPU, to report their versions.
#include "runtime/cuda/survey.h"

#include "runtime/cuda/device.h"

#include <stdio.h>

// Each library packs major, minor and patch into one number, with a factor for the first two.
static void describe_library(const Nvidia *nvidia, Library library, CudaSurvey *survey) {
  int number = 0, minor = 0, factors[] = {10000, 100};
  void (*function)(void) = NULL;
  switch (library) {
  case LIBRARY_DRIVER:
    nvidia->cuDriverGetVersion(&number);
    number *= 10;
    function = (void (*)(void))nvidia->cuDriverGetVersion;
    break;
  case LIBRARY_NVRTC:
    nvidia->nvrtcVersion(&number, &minor);
    number = number * factors[0] + minor * factors[1];
    function = (void (*)(void))nvidia->nvrtcVersion;
    break;
  case LIBRARY_BLAS:
    number = (int)nvidia->cublasLtGetVersion();
    function = (void (*)(void))nvidia->cublasLtGetVersion;
    break;
  case LIBRARY_NCCL:
    nvidia->ncclGetVersion(&number);
    function = (void (*)(void))nvidia->ncclGetVersion;
    break;
  case LIBRARY_CUDNN:
    number = (int)nvidia->cudnnGetVersion();
    function = (void (*)(void))nvidia->cudnnGetVersion;
    break;
  }
  snprintf(survey->libraries[library].version, sizeof survey->libraries[library].version, "%d.%d",
           number / factors[0], number % factors[0] / factors[1]);
  survey->libraries[library].path = nvidia_library_path(function);
}

static void describe_gpus(const Nvidia *nvidia, CudaSurvey *survey) {
  ProcessGroup alone = {.size = 1, .local_size = 1};
  Device device = {.setup = {.world = &alone, .failure = &survey->gpu_failure}, .nvidia = *nvidia};
  DeviceInfo info;
  if (device_attach(&device, &info) && DRIVER(&device, cuDeviceGetCount, &survey->gpus)) {
    snprintf(survey->gpu_name, sizeof survey->gpu_name, "%s", info.description);
    survey->architecture = device.architecture;
    survey->gpu_bytes = info.free_bytes;
  }
  if (device.context)
    nvidia->cuDevicePrimaryCtxRelease(device.gpu);
}

__attribute__((visibility("default"))) CudaSurveyor mlc_survey_cuda;

void mlc_survey_cuda(CudaSurvey *survey) {
  Nvidia nvidia = {0};
  for (int library = 0; library < SURVEYED_LIBRARIES; library++)
    if (nvidia_load(&nvidia, library, &survey->libraries[library].failure))
      describe_library(&nvidia, library, survey);
  if (!has_failed(&survey->libraries[LIBRARY_DRIVER].failure))
    describe_gpus(&nvidia, survey);
}
