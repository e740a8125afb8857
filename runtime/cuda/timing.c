// What a trace needs of a GPU: timing events, and the roofline from its attributes.
#include "runtime/cuda/device.h"

#include <stdlib.h>

bool timing_events_make(Device *device, int count) {
  device->timing_events = allocate_zeroed(count, sizeof(CUevent));
  for (; device->timing_event_count < count; device->timing_event_count++)
    if (!DRIVER(device, cuEventCreate, &device->timing_events[device->timing_event_count], 0))
      return false;
  return true;
}

void timing_events_destroy(Device *device) {
  for (int i = 0; i < device->timing_event_count; i++)
    device->nvidia.cuEventDestroy(device->timing_events[i]);
  free(device->timing_events);
}

bool timing_events_take(Device *device, MlcStream stream, int number) {
  return DRIVER(device, cuEventRecord, device->timing_events[number], device->streams[stream]);
}

bool timing_events_between(Device *device, int earlier, int later, double *seconds) {
  float milliseconds = 0;
  bool ok = DRIVER(device, cuEventElapsedTime, &milliseconds, device->timing_events[earlier],
                   device->timing_events[later]);
  *seconds = milliseconds / 1e3;
  return ok;
}

// What one multiprocessor does in a cycle, from NVIDIA's papers on the A100 and the H100. No
// attribute says, and other architectures differ from model to model.
static Roof flops_in_cycle(int architecture) {
  switch (architecture) {
  case 80: return (Roof){.flops_16_bit = 2048, .flops_32_bit = 128};
  case 90: return (Roof){.flops_16_bit = 4096, .flops_32_bit = 256};
  default: return (Roof){0};
  }
}

bool roof_find(Device *device, Roof *roof) {
  int processors, kilohertz, memory_kilohertz, bus_bits;
  if (!DRIVER(device, cuDeviceGetAttribute, &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
              device->gpu) ||
      !DRIVER(device, cuDeviceGetAttribute, &kilohertz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
              device->gpu) ||
      !DRIVER(device, cuDeviceGetAttribute, &memory_kilohertz,
              CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device->gpu) ||
      !DRIVER(device, cuDeviceGetAttribute, &bus_bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
              device->gpu))
    return false;
  double cycles = 1e3 * kilohertz * processors;
  *roof = flops_in_cycle(device->architecture);
  if (device->setup.program->allows_tf32)
    roof->flops_32_bit = roof->flops_16_bit / 2;
  roof->flops_16_bit *= cycles;
  roof->flops_32_bit *= cycles;
  roof->bytes_per_second = 2 * 1e3 * memory_kilohertz * bus_bits / 8; // on both edges of the clock
  return true;
}
