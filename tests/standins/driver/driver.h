// What the files of the stand-in driver share.
#ifndef MLC_STANDIN_DRIVER_H
#define MLC_STANDIN_DRIVER_H

#include "../standin.h"
#include "grid.h"

// The simulated device has an H100's limits.
enum {
  ARCHITECTURE = 90,
  MAX_THREADS = 1024,
  MAX_GRID_YZ = 65535,
  MAX_BLOCK_Z = 64,
  REGISTERS_PER_BLOCK = 65536,
  DEFAULT_SHARED_BYTES = 48 * 1024,
  MAX_SHARED_BYTES = 227 * 1024,
};

int64_t setting_number(const char *variable, int64_t fallback);

// Whether MLC_STANDIN_ALLOCATION is set, and concerns this process's device.
bool context_runs_out(void);
// From here on, every call in the context returns `error`.
CUresult context_fail(CUresult error);
CUdevice context_device(void);

enum { MAX_STREAMS = 64 };

// A point in a stream. An event that was never recorded has no stream, and counts as reached.
typedef struct {
  CUstream stream;
  uint64_t position;
  uint64_t capture; // if not 0, the position is among that capture's entries
} Mark;

int stream_number(CUstream stream);
Mark stream_end(CUstream stream);
void stream_wait(CUstream stream, Mark mark);
CUresult mark_await(Mark mark);

// For a stream that is in the capture.
void capture_add(CUstream stream, Work *work);
Mark capture_mark(CUstream stream);
// For a stream that is in the capture, or a mark that is from one.
CUresult capture_wait(CUstream stream, Mark mark);
// Fails once the stream's capture is spoilt.
CUresult capture_check(CUstream stream);
// Says why, spoils the capture under way if there is one, and returns `status`.
CUresult capture_refuse(CUresult status, const char *why);

CUresult streams_finish(void);
void streams_discard(void);

// The address that a kernel uses for a pointer that it is given. It faults unless the pointer is to
// the device or to pinned memory.
void *memory_for_kernel(const void *pointer);
bool memory_is_poison(const char *bytes, size_t count);
bool memory_margins_intact(void);
void memory_discard(void);

// Loads `source` as a host library with a HostKernel `standin_kernel_NAME` for each name, or NULL.
void *host_library_load(const char *source, const char *const *names, int name_count);

typedef struct {
  const HostKernel *kernel;
  const char *name;
  Dim3 grid, block;
  unsigned shared_bytes;
  uint64_t serial; // varies the order of blocks and threads
  const void *parameters;
} Grid;

CUresult grid_run(const Grid *grid);

// For instructions, while a kernel runs.
unsigned grid_thread(void); // within its block
_Noreturn void grid_fault(CUresult status, const char *what);
bool grid_is_dynamic_shared(const void *address, size_t bytes);
// Waits for the whole warp. Its last lane to come calls `act`, with what each lane gave.
void grid_act_as_warp(void (*act)(void *const *lanes), void *own);

#endif
