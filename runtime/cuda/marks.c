// Shows the rank's watchdog which collective the GPU is in. The host cannot tell, since it has long
// queued the rest of the step, so the stream itself writes to pinned memory around each.
#include "runtime/cuda/device.h"

#include <string.h>

bool marks_create(Device *device) {
  const size_t bytes = MLC_STREAMS * sizeof *device->marks;
  void *memory = NULL;
  if (!device->setup.world->watchdog)
    return true;
  if (!DRIVER(device, cuMemAllocHost, &memory, bytes))
    return false;
  device->marks = memset(memory, 0, bytes);
  watchdog_follow(device->setup.world->watchdog, device->marks, device->setup.stage->task_count);
  return true;
}

void marks_destroy(Device *device) {
  watchdog_follow(device->setup.world->watchdog, NULL, 0);
  if (device->marks)
    device->nvidia.cuMemFreeHost(device->marks);
}

static bool write_mark(Device *device, MlcStream stream, uint32_t mark) {
  return DRIVER(device, cuStreamWriteValue32, device->streams[stream],
                (CUdeviceptr)&device->marks[stream], mark, 0);
}

bool marks_enter(Device *device, MlcStream stream, const MlcTask *task) {
  const MlcStage *stage = device->setup.stage;
  return !device->marks || write_mark(device, stream,
                                      watchdog_mark((int)(task - stage->tasks), stage->task_count,
                                                    device->mark_count++));
}

bool marks_leave(Device *device, MlcStream stream) {
  return !device->marks || write_mark(device, stream, 0);
}
