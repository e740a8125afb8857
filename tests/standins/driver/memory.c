// Device and pinned memory, and copies.
//
// A device address is a host address with a high bit flipped, so the host faults when it follows
// one. An allocation starts poisoned, and lies between inaccessible pages. What alignment leaves
// between it and those pages is a margin, which must stay poisoned.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "driver.h"

#define DEVICE_BIT ((uintptr_t)1 << 54)
#define DEFAULT_MEMORY ((int64_t)80 << 30)
enum { ALIGNMENT = 256, PAGE = 1 << 16, GUARD = 1 << 24, WATCHED_MARGIN = 256 };

typedef struct Allocation {
  struct Allocation *next;
  char *mapping, *start;
  size_t bytes;
  bool pinned;
} Allocation;

typedef struct {
  Work work;
  char *to;
  const char *from; // NULL to fill with `value`
  size_t bytes;
  int value;
  char staged[];
} Copy;

static Allocation *allocations;
static bool is_full; // from an allocation that is made to fail, until the next

static size_t round_up(size_t bytes, size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}
static size_t mapping_bytes(size_t bytes) {
  return round_up(bytes + 1, PAGE) + PAGE + 2L * GUARD;
}

static void *flip(uintptr_t address) {
  return (void *)(address ^ DEVICE_BIT); // NOLINT(performance-no-int-to-ptr)
}

static Allocation *holder(const void *host, size_t bytes, bool pinned) {
  for (Allocation *at = allocations; at; at = at->next) {
    size_t offset = (uintptr_t)host - (uintptr_t)at->start;
    if (at->pinned == pinned && offset <= at->bytes && bytes <= at->bytes - offset)
      return at;
  }
  return NULL;
}

static void *device_bytes(CUdeviceptr device, size_t bytes) {
  return holder(flip(device), bytes, false) ? flip(device) : NULL;
}

void *standin_device_bytes(const void *device, size_t bytes) {
  return device_bytes((uintptr_t)device, bytes);
}

void *memory_for_kernel(const void *pointer) {
  return !pointer || holder(pointer, 0, true) ? (void *)pointer : flip((uintptr_t)pointer);
}

bool memory_is_poison(const char *bytes, size_t count) {
  return !count || (*bytes == (char)POISON && memcmp(bytes, bytes + 1, count - 1) == 0);
}

bool memory_margins_intact(void) {
  for (Allocation *at = allocations; at; at = at->next)
    if (!memory_is_poison(at->start - WATCHED_MARGIN, WATCHED_MARGIN) ||
        !memory_is_poison(at->start + at->bytes, round_up(at->bytes, ALIGNMENT) - at->bytes))
      return false;
  return true;
}

static CUresult allocate(void **start, size_t bytes, bool pinned) {
  STANDIN_TRY(standin_check_no_capture("allocating"));
  if (!bytes)
    return CUDA_ERROR_INVALID_VALUE;
  size_t total = mapping_bytes(bytes), usable = total - 2L * GUARD;
  char *mapping = mmap(NULL, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED)
    return CUDA_ERROR_OUT_OF_MEMORY;
  if (mprotect(mapping + GUARD, usable, PROT_READ | PROT_WRITE)) {
    munmap(mapping, total);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  memset(mapping + GUARD, POISON, usable);
  *start = mapping + GUARD + usable - round_up(bytes, ALIGNMENT);
  Allocation *allocation = standin_allocate(sizeof *allocation);
  *allocation = (Allocation){allocations, mapping, *start, bytes, pinned};
  allocations = allocation;
  return CUDA_SUCCESS;
}

static void unlink_allocation(Allocation **link) {
  Allocation *allocation = *link;
  *link = allocation->next;
  munmap(allocation->mapping, mapping_bytes(allocation->bytes));
  free(allocation);
}

static CUresult release(const void *start, bool pinned) {
  STANDIN_TRY(cuCtxSynchronize());
  for (Allocation **link = &allocations; *link; link = &(*link)->next)
    if ((*link)->start == start && (*link)->pinned == pinned) {
      unlink_allocation(link);
      return CUDA_SUCCESS;
    }
  return standin_reject(CUDA_ERROR_INVALID_VALUE, "freeing what was not allocated");
}

void memory_discard(void) {
  while (allocations)
    unlink_allocation(&allocations);
}

CUresult standin_take_memory(const char *call) {
  static int64_t count;
  if (!context_runs_out())
    return CUDA_SUCCESS;
  const int64_t failing = setting_number("MLC_STANDIN_ALLOCATION", 0);
  is_full = ++count == failing;
  if (!failing)
    fprintf(stderr, "stand-in: allocation %lld is in %s\n", (long long)count, call);
  return is_full ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
  STANDIN_TRY(standin_check_context());
  *available = *total = setting_number("MLC_STANDIN_MEMORY", DEFAULT_MEMORY);
  for (Allocation *at = allocations; at; at = at->next)
    *available -= at->pinned ? 0 : at->bytes;
  *available = is_full ? 0 : *available;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *device, size_t bytes) {
  size_t available, total;
  STANDIN_TRY(standin_take_memory("cuMemAlloc"));
  STANDIN_TRY(cuMemGetInfo(&available, &total));
  if (bytes > available)
    return CUDA_ERROR_OUT_OF_MEMORY;
  void *start;
  STANDIN_TRY(allocate(&start, bytes, false));
  *device = (uintptr_t)start ^ DEVICE_BIT;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **host, size_t bytes) {
  STANDIN_TRY(standin_check_context());
  return allocate(host, bytes, true);
}

CUresult cuMemFree(CUdeviceptr device) {
  return release(flip(device), false);
}
CUresult cuMemFreeHost(void *host) {
  return release(host, true);
}

static CUresult run_copy(Work *work) {
  Copy *copy = (Copy *)work;
  if (copy->from)
    memcpy(copy->to, copy->from, copy->bytes);
  else if (copy->bytes)
    memset(copy->to, copy->value, copy->bytes);
  return CUDA_SUCCESS;
}

// With `staged`, the source is read now and not when the copy runs.
static CUresult enqueue_copy(CUstream stream, Copy plan, bool staged) {
  Copy *copy = standin_allocate(sizeof *copy + (staged ? plan.bytes : 0));
  *copy = plan;
  copy->work.run = run_copy;
  if (staged)
    copy->from = memcpy(copy->staged, plan.from, plan.bytes);
  standin_enqueue(stream, &copy->work);
  return CUDA_SUCCESS;
}

static CUresult check_device(CUdeviceptr device, size_t bytes) {
  if (bytes && !device_bytes(device, bytes))
    return standin_reject(CUDA_ERROR_INVALID_VALUE,
                          "%zu bytes at %#llx are not within one device allocation", bytes, device);
  return CUDA_SUCCESS;
}

static CUresult check_transfer(const void *host, CUdeviceptr device, size_t bytes,
                               CUstream stream) {
  STANDIN_TRY(standin_check_stream(stream));
  if (holder(host, 1, true) && !holder(host, bytes, true))
    return standin_reject(CUDA_ERROR_INVALID_VALUE, "a copy overruns its pinned buffer");
  if (bytes && !holder(host, 1, true) && standin_capture_of(stream))
    return capture_refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                          "a captured copy needs pinned memory");
  return check_device(device, bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  STANDIN_TRY(check_transfer(from, to, bytes, stream));
  Copy copy = {.to = flip(to), .from = from, .bytes = bytes};
  return enqueue_copy(stream, copy, !holder(from, bytes, true));
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  STANDIN_TRY(check_transfer(to, from, bytes, stream));
  Copy copy = {.to = to, .from = flip(from), .bytes = bytes};
  STANDIN_TRY(enqueue_copy(stream, copy, false));
  return holder(to, bytes, true) ? CUDA_SUCCESS : cuStreamSynchronize(stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  STANDIN_TRY(standin_check_stream(stream));
  STANDIN_TRY(check_device(to, bytes));
  STANDIN_TRY(check_device(from, bytes));
  if (overlap(flip(to), bytes, flip(from), bytes))
    return standin_reject(CUDA_ERROR_INVALID_VALUE, "a copy's source and destination overlap");
  return enqueue_copy(stream, (Copy){.to = flip(to), .from = flip(from), .bytes = bytes}, false);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  STANDIN_TRY(standin_check_stream(stream));
  STANDIN_TRY(check_device(to, bytes));
  Copy fill = {.to = flip(to), .bytes = bytes, .value = value};
  return enqueue_copy(stream, fill, false);
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr to, cuuint32_t value, unsigned flags) {
  STANDIN_TRY(standin_check_stream(stream));
  char *pinned = (char *)to; // NOLINT(performance-no-int-to-ptr)
  if (flags || to % sizeof value)
    return standin_reject(CUDA_ERROR_INVALID_VALUE,
                          "a value is written aligned, and without flags");
  if (!holder(pinned, sizeof value, true))
    return standin_reject(CUDA_ERROR_NOT_SUPPORTED, "values are written to pinned memory only");
  Copy copy = {.to = pinned, .from = (const char *)&value, .bytes = sizeof value};
  return enqueue_copy(stream, copy, true);
}
