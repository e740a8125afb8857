// The driver's rules for contexts, memory, copies, streams and events.
#include "suite.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SLOW = 1 << 20 }; // rounds of store_slowly

static void needs_context(void) {
  Nvidia driver;
  int count;
  CUdeviceptr memory;
  EXPECT(nvidia_load(&driver, LIBRARY_DRIVER, &failure));
  EXPECT(driver.cuDeviceGetCount(&count) != CUDA_SUCCESS);
  EXPECT(driver.cuInit(0) == CUDA_SUCCESS && driver.cuDeviceGetCount(&count) == CUDA_SUCCESS);
  EXPECT(driver.cuDeviceGet(&(CUdevice){0}, count) != CUDA_SUCCESS);
  EXPECT(driver.cuMemAlloc(&memory, 256) != CUDA_SUCCESS);
}

static void fork_loses_driver(void) {
  open_gpu();
  pid_t child = fork();
  if (child == 0)
    _exit(api->cuMemAlloc(&(CUdeviceptr){0}, 256) == CUDA_SUCCESS);
  int status;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static void allocation(void) {
  open_gpu();
  size_t available, total;
  CUdeviceptr memory;
  EXPECT(api->cuMemGetInfo(&available, &total) == CUDA_SUCCESS && available + ARENA_BYTES <= total);
  EXPECT(api->cuMemAlloc(&memory, 2 * total) == CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT(api->cuMemAlloc(&memory, 0) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(api->cuMemAlloc(&memory, 3) == CUDA_SUCCESS && memory % 256 == 0);
  EXPECT(api->cuMemFree(memory) == CUDA_SUCCESS);
  EXPECT(get_float(ARENA_BYTES - 4) == 0);
}

static void copy_bounds(void) {
  open_gpu();
  char bytes[16] = {0};
  CUdeviceptr near_end = at(ARENA_BYTES - 8);
  EXPECT(api->cuMemcpyHtoDAsync(near_end, bytes, 16, compute) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(api->cuMemcpyDtoHAsync(bytes, near_end, 16, compute) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(api->cuMemsetD8Async(near_end, 0, 16, compute) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(api->cuMemcpyHtoDAsync(near_end, bytes, 8, compute) == CUDA_SUCCESS);
  EXPECT(drain(compute) == CUDA_SUCCESS);
}

static void pageable_copies(void) {
  open_gpu();
  float value = 5;
  EXPECT(!launch(kernel_named("store_slowly"), 1, 1, 0, compute, at(0), SLOW));
  EXPECT(!api->cuMemcpyHtoDAsync(at(4), &value, 4, compute));
  value = 6;
  EXPECT(!api->cuMemcpyDtoHAsync(&value, at(0), 4, compute) && value == SLOW);
  EXPECT(get_float(4) == 5);
}

static void staged_uploads(void) {
  enum { WORDS = (STAGING_SEGMENTS + 2) * SEGMENT_BYTES / 4, PIECE = 70001 };
  open_gpu();
  int32_t *words = allocate_zeroed(WORDS, 4), *piece = allocate_zeroed(PIECE, 4);
  EXPECT(!launch(kernel_named("store_slowly"), 1, 1, 0, compute, at(4L * WORDS), SLOW));
  for (int64_t first = 0; first < WORDS; first += PIECE) {
    int64_t count = WORDS - first < PIECE ? WORDS - first : PIECE;
    for (int i = 0; i < count; i++)
      piece[i] = first + i;
    EXPECT(mlc_backend.upload(gpu, arena + 4 * first, piece, 4 * count));
  }
  get(words, 0, 4L * WORDS);
  for (int i = 0; i < WORDS; i++)
    EXPECT(words[i] == i);
  free(words);
  free(piece);
}

static void events_order_streams(void) {
  open_gpu();
  CUfunction slow = kernel_named("store_slowly");
  for (int64_t first = 0; first < MLC_STREAMS; first++) {
    CUstream writer = gpu->streams[first], reader = gpu->streams[!first];
    EXPECT(!launch(slow, 1, 1, 0, writer, at(8 * first), SLOW));
    EXPECT(mlc_backend.record(gpu, first, 0) && mlc_backend.wait(gpu, !first, 0));
    // A wait keeps the mark that it found, even when the event is recorded again.
    EXPECT(!api->cuMemcpyDtoDAsync(at(8 * first + 4), at(8 * first), 4, reader));
    EXPECT(mlc_backend.record(gpu, !first, 0));
    EXPECT(get_float(8 * first + 4) == SLOW);
  }
}

static void unrecorded_event(void) {
  open_gpu();
  EXPECT(api->cuEventQuery(gpu->events[0]) == CUDA_SUCCESS);
  EXPECT(mlc_backend.wait(gpu, MLC_STREAM_COMPUTE, 0) && mlc_backend.finish(gpu));
}

static void elapsed_time(void) {
  open_gpu();
  CUevent start, end;
  float milliseconds = 0;
  EXPECT(!api->cuEventCreate(&start, 0) && !api->cuEventCreate(&end, 0));
  EXPECT(!api->cuEventRecord(start, compute));
  EXPECT(api->cuEventElapsedTime(&milliseconds, start, end));
  EXPECT(!launch(kernel_named("store_slowly"), 1, 1, 0, compute, (CUdeviceptr)arena, SLOW));
  EXPECT(!api->cuEventRecord(end, compute) && mlc_backend.record(gpu, MLC_STREAM_COMPUTE, 0));
  EXPECT(!drain(compute) && !api->cuEventElapsedTime(&milliseconds, start, end) &&
         milliseconds > 0);
  EXPECT(api->cuEventElapsedTime(&milliseconds, start, gpu->events[0]));
  EXPECT(!api->cuEventDestroy(start) && !api->cuEventDestroy(end));
}

static void host_arena(void) {
  open_gpu();
  char *pinned;
  EXPECT(mlc_backend.pin(gpu, 1024, &pinned) && (uintptr_t)pinned % 256 == 0);
  float *host = (float *)pinned;
  host[1] = 5;
  EXPECT(!launch(kernel_named("store_slowly"), 1, 1, 0, compute, (CUdeviceptr)host, SLOW));
  EXPECT(mlc_backend.record(gpu, MLC_STREAM_COMPUTE, 0) &&
         mlc_backend.wait(gpu, MLC_STREAM_FETCH, 0));
  EXPECT(mlc_backend.copy(gpu, MLC_STREAM_FETCH, arena, host, 8));
  EXPECT(mlc_backend.record(gpu, MLC_STREAM_FETCH, 0) &&
         mlc_backend.wait(gpu, MLC_STREAM_STORE, 0));
  EXPECT(mlc_backend.copy(gpu, MLC_STREAM_STORE, host + 2, arena, 8) && mlc_backend.finish(gpu));
  EXPECT(host[0] == SLOW && host[2] == SLOW && host[3] == 5 && host[4] == 0);
}

static void timing_events_and_roof(void) {
  open_gpu();
  CUfunction slow = kernel_named("store_slowly");
  EXPECT(mlc_backend.make_timing_events(gpu, 2) &&
         mlc_backend.timing_event(gpu, MLC_STREAM_COMPUTE, 0));
  EXPECT(!launch(slow, 1, 1, 0, compute, at(0), SLOW));
  EXPECT(mlc_backend.record(gpu, MLC_STREAM_COMPUTE, 0) &&
         mlc_backend.wait(gpu, MLC_STREAM_STORE, 0));
  double seconds = 0;
  EXPECT(mlc_backend.timing_event(gpu, MLC_STREAM_STORE, 1) && mlc_backend.finish(gpu) &&
         mlc_backend.seconds_between(gpu, 0, 1, &seconds) && seconds > 0);
  Roof roof;
  EXPECT(mlc_backend.find_roof(gpu, &roof) && roof.bytes_per_second > 1e10 &&
         roof.bytes_per_second < 1e14);
}

static void written_values(void) {
  open_gpu();
  char *pinned;
  EXPECT(mlc_backend.pin(gpu, 1024, &pinned));
  const volatile uint32_t *words = (uint32_t *)pinned;
  EXPECT(!api->cuStreamWriteValue32(compute, (CUdeviceptr)pinned, 7, 0));
  EXPECT(!launch(kernel_named("store_slowly"), 1, 1, 0, compute, (CUdeviceptr)pinned + 4, SLOW));
  EXPECT(!api->cuStreamWriteValue32(compute, (CUdeviceptr)pinned + 4, 9, 0));
  EXPECT(drain(compute) == CUDA_SUCCESS && words[0] == 7 && words[1] == 9 && words[2] == 0);
}

static void identities(void) {
  open_gpu();
  int count;
  CUuuid first, again, last;
  EXPECT(!api->cuDeviceGetCount(&count) && !api->cuDeviceGetUuid(&first, 0));
  EXPECT(!api->cuDeviceGetUuid(&again, 0) && !api->cuDeviceGetUuid(&last, count - 1));
  EXPECT(memcmp(&first, &again, sizeof first) == 0 &&
         memcmp(&first, &(CUuuid){0}, sizeof first) != 0);
  EXPECT((memcmp(&first, &last, sizeof first) == 0) == (count == 1));
}

const Case driver_cases[] = {
    {"times compare across streams, and attributes give a roof", .run = timing_events_and_roof},
    {"calls need cuInit and a context", .run = needs_context},
    {"a forked child cannot use the driver", .run = fork_loses_driver},
    {"allocations are aligned and limited", .run = allocation},
    {"a copy may not leave its allocation", .run = copy_bounds},
    {"pageable memory is done with when a copy returns", .run = pageable_copies},
    {"uploads survive the staging ring's wrap", .run = staged_uploads},
    {"kernels and copies share pinned memory with the host", .run = host_arena},
    {"a stream writes values to pinned memory in its order", .run = written_values},
    {"each GPU has an identity of its own", .run = identities},
    {"events order streams", .run = events_order_streams},
    {"an event never recorded holds nothing up", .run = unrecorded_event},
    {"only events that are recorded, with timing, have a time between them", .run = elapsed_time},
    {0},
};
