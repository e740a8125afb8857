// Loads and runs the launches that compute a 16-bit attention on tensor cores.
#include "runtime/cuda/device.h"

#include <stdlib.h>

bool tensor_core_attention_load(Device *device) {
  const MlcProgram *program = device->setup.program;
  device->tensor_core = allocate_zeroed(program->kernel_count, sizeof *device->tensor_core);
  bool ok = true;
  for (int i = 0; i < program->kernel_count; i++)
    for (int j = 0; j < program->kernels[i].tensor_core_count && ok; j++)
      ok = launch_find(device, device->module, &program->kernels[i].tensor_core[j],
                       &device->tensor_core[i][j]);
  return ok;
}

void tensor_core_attention_unload(Device *device) {
  free(device->tensor_core);
}

bool tensor_core_attention_run(Device *device, int index, const MlcValue *arguments,
                               int argument_count) {
  const MlcKernel *kernel = &device->setup.program->kernels[index];
  char *workspace = device->arena + device->setup.stage->workspace_offset;
  for (int i = 0; i < argument_count; i++)
    device->parameters[i] = (void *)&arguments[i];
  device->parameters[argument_count] = &workspace;
  bool ok = true;
  for (int i = 0; i < kernel->tensor_core_count && ok; i++)
    ok = launch_run(device, &kernel->tensor_core[i], device->tensor_core[index][i],
                    device->parameters);
  return ok;
}
