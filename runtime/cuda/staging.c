// Copies between the host and the device, through pinned memory.
//
// The GPU reads pinned memory when a copy runs, which may be long after it was queued. So uploads
// take fresh room in a ring, and a segment is filled again only once its copies have ended.
#include "runtime/cuda/device.h"

#include "runtime/support/numbers.h"

#include <string.h>

enum { COPY_ALIGNMENT = 256 };

static char *segment_start(const Staging *staging, int64_t segment) {
  return staging->memory + segment * SEGMENT_BYTES;
}

bool staging_create(Device *device) {
  Staging *staging = &device->staging;
  void *memory = NULL;
  bool ok = DRIVER(device, cuMemAllocHost, &memory, (size_t)(STAGING_SEGMENTS + 1) * SEGMENT_BYTES);
  staging->memory = memory;
  for (int i = 0; i < STAGING_SEGMENTS && ok; i++)
    ok = DRIVER(device, cuEventCreate, &staging->drained[i], CU_EVENT_DISABLE_TIMING);
  return ok;
}

void staging_destroy(Device *device) {
  for (int i = 0; i < STAGING_SEGMENTS; i++)
    if (device->staging.drained[i])
      device->nvidia.cuEventDestroy(device->staging.drained[i]);
  if (device->staging.memory)
    device->nvidia.cuMemFreeHost(device->staging.memory);
}

static bool next_segment(Device *device) {
  Staging *staging = &device->staging;
  CUevent filled = staging->drained[staging->segment];
  staging->segment = (staging->segment + 1) % STAGING_SEGMENTS;
  staging->used = 0;
  return DRIVER(device, cuEventRecord, filled, device->streams[MLC_STREAM_COMPUTE]) &&
         device_await(device, staging->drained[staging->segment], MLC_STREAM_COMPUTE);
}

bool staging_upload(Device *device, void *destination, const void *source, int64_t bytes) {
  Staging *staging = &device->staging;
  if (device->graphs.is_capturing) // the source is then in the inbox
    return DRIVER(device, cuMemcpyHtoDAsync, (CUdeviceptr)destination, source, bytes,
                  device->streams[MLC_STREAM_COMPUTE]);
  for (int64_t done = 0, piece; done < bytes; done += piece) {
    if (staging->used == SEGMENT_BYTES && !next_segment(device))
      return false;
    piece = min(bytes - done, SEGMENT_BYTES - staging->used);
    char *pinned = segment_start(staging, staging->segment) + staging->used;
    memcpy(pinned, (const char *)source + done, piece);
    staging->used += divide_up(piece, COPY_ALIGNMENT) * COPY_ALIGNMENT;
    if (!DRIVER(device, cuMemcpyHtoDAsync, (CUdeviceptr)destination + done, pinned, piece,
                device->streams[MLC_STREAM_COMPUTE]))
      return false;
  }
  return true;
}

bool staging_download(Device *device, void *destination, const void *source, int64_t bytes) {
  char *pinned = segment_start(&device->staging, STAGING_SEGMENTS);
  for (int64_t done = 0, piece; done < bytes; done += piece) {
    piece = min(bytes - done, SEGMENT_BYTES);
    if (!DRIVER(device, cuMemcpyDtoHAsync, pinned, (CUdeviceptr)source + done, piece,
                device->streams[MLC_STREAM_COMPUTE]) ||
        !device_await(device, NULL, MLC_STREAM_COMPUTE))
      return false;
    memcpy((char *)destination + done, pinned, piece);
  }
  return true;
}
