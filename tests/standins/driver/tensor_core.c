// mma.sync, ldmatrix and cp.async, for the thread that is running.
//
// An asynchronous copy spoils its destination at once, and delivers only when its thread waits for
// its group. So a missing wait reads NaN, and so does a warp that was not yet done with the buffer.
#include <stdlib.h>

#include "driver.h"
#include "fragments.h"

typedef struct {
  void *to;
  unsigned bytes, group;
  char data[16];
} Copy;

typedef struct {
  unsigned long long block_serial;
  unsigned groups; // how many have been committed
  int count, room;
  Copy *copies;
} Queue;

static void multiply_bf16(void *const *lanes) {
  fragments_multiply(lanes, true);
}

static void multiply_f16(void *const *lanes) {
  fragments_multiply(lanes, false);
}

// MLC_STANDIN_MMA=wrong mistakes the layout: a's second and third squares change places. The
// results stay finite, and of the usual size.
void standin_mma(float sums[4], const unsigned a[4], unsigned b0, unsigned b1, int is_bf16) {
  static int is_wrong = -1;
  if (is_wrong < 0)
    is_wrong = standin_setting_is("MLC_STANDIN_MMA", "wrong");
  const uint32_t mistaken[4] = {a[0], a[2], a[1], a[3]};
  grid_act_as_warp(is_bf16 ? multiply_bf16 : multiply_f16,
                   &(MmaLane){sums, is_wrong ? mistaken : a, {b0, b1}});
}

static void check_shared(const void *address, size_t bytes) {
  if ((uintptr_t)address % bytes)
    grid_fault(CUDA_ERROR_MISALIGNED_ADDRESS, "ldmatrix or cp.async at a misaligned address");
  if (!grid_is_dynamic_shared(address, bytes))
    grid_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "ldmatrix or cp.async outside dynamic shared memory");
}

static void load_straight(void *const *lanes) {
  fragments_load(lanes, false);
}

static void load_transposed(void *const *lanes) {
  fragments_load(lanes, true);
}

void standin_ldmatrix(unsigned to[4], const void *row, int transposed) {
  check_shared(row, 16);
  grid_act_as_warp(transposed ? load_transposed : load_straight, &(LoadLane){to, row});
}

static Queue *own_queue(void) {
  static Queue queues[MAX_THREADS];
  Queue *queue = &queues[grid_thread()];
  if (queue->block_serial != standin_running.block_serial)
    *queue = (Queue){standin_running.block_serial, .room = queue->room, .copies = queue->copies};
  return queue;
}

void standin_copy_async(void *to, const void *from, unsigned bytes, int is_there) {
  check_shared(to, bytes);
  if ((uintptr_t)from % bytes)
    grid_fault(CUDA_ERROR_MISALIGNED_ADDRESS, "cp.async from a misaligned address");
  Queue *queue = own_queue();
  if (queue->count == queue->room) {
    queue->room = 2 * queue->room + 16;
    Copy *more = realloc(queue->copies, queue->room * sizeof *more);
    if (!more)
      abort();
    queue->copies = more;
  }
  Copy *copy = &queue->copies[queue->count++];
  *copy = (Copy){to, bytes, .group = queue->groups};
  if (is_there)
    memcpy(copy->data, from, bytes);
  memset(to, POISON, bytes);
}

void standin_commit_copies(void) {
  own_queue()->groups++;
}

void standin_await_copies(unsigned pending_groups) {
  Queue *queue = own_queue();
  int done = 0;
  for (; done < queue->count && queue->copies[done].group + pending_groups < queue->groups; done++)
    memcpy(queue->copies[done].to, queue->copies[done].data, queue->copies[done].bytes);
  queue->count -= done;
  if (queue->count)
    memmove(queue->copies, queue->copies + done, queue->count * sizeof *queue->copies);
}
