// Runs a grid on the host, one block at a time.
//
// A thread runs until it ends or must wait for others. Only one that waits holds on to a fiber, so
// a kernel that never synchronises is a plain loop. A warp runs as far ahead of the others as is
// legal, and the order of blocks, warps and lanes varies, which is what exposes a missing barrier.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "driver.h"

enum { WARP = 32, SHARED_MARGIN = 4096 };
// CUDA's limit on local memory, and an odd number of cache lines more, to spread the stacks' tops.
enum { STACK_BYTES = 512 * 1024 + 67 * 64 };

typedef struct Fiber {
  void *jump[5];
  struct Fiber *next_idle;
} Fiber;

typedef struct {
  Fiber *fiber; // NULL until the thread first waits
  Dim3 index;
  unsigned mask, source_lane;
  unsigned long long value;
  WarpResult result;
} Thread;

typedef struct {
  unsigned live, ready, rendezvous; // a bit for each lane
  unsigned acting;                  // the lanes that wait to do `act`
  void (*act)(void *const *lanes);
  void *operands[WARP];
} Warp;

Running standin_running;
_Alignas(128) char standin_shared_memory[DYNAMIC_SHARED_OFFSET + MAX_SHARED_BYTES + SHARED_MARGIN];

static struct {
  const Grid *grid;
  Thread threads[MAX_THREADS];
  Warp warps[MAX_THREADS / WARP];
  unsigned ready_warps, current, live;
  bool warps_descend, lanes_descend;
  BarrierResult barrier, last_barrier;
  int barrier_line;
  CUresult status;
  char fault[200];
} block;

static struct {
  Fiber host, pool[MAX_THREADS], *running, *idle;
  int count;
  char *stacks;
} fibers;

// The compiler's own jumps save three words and make no system call, unlike swapcontext.
static __attribute__((noinline)) _Noreturn void enter(Fiber *fiber) {
  fibers.running = fiber;
  __builtin_longjmp(fiber->jump, 1);
}

static __attribute__((noinline)) void switch_to(Fiber *fiber) {
  if (!__builtin_setjmp(fibers.running->jump))
    enter(fiber);
}

static _Noreturn void fault(CUresult status, const char *what, int line) {
  block.status = status;
  snprintf(block.fault, sizeof block.fault, line ? "%s, on line %d" : "%s", what, line);
  enter(&fibers.host);
}

static unsigned first_bit(unsigned bits, bool descend) {
  return descend ? 31 - __builtin_clz(bits) : __builtin_ctz(bits);
}

static Thread *take_ready_thread(void) {
  if (!block.ready_warps)
    fault(CUDA_ERROR_LAUNCH_FAILED, "threads wait for each other at different places", 0);
  unsigned index = first_bit(block.ready_warps, block.warps_descend);
  Warp *warp = &block.warps[index];
  standin_running.lane = first_bit(warp->ready, block.lanes_descend);
  warp->ready &= ~(1U << standin_running.lane);
  if (!warp->ready)
    block.ready_warps &= ~(1U << index);
  block.current = index * WARP + standin_running.lane;
  standin_running.thread = block.threads[block.current].index;
  return &block.threads[block.current];
}

static void make_ready(unsigned warp, unsigned lanes) {
  block.warps[warp].ready |= lanes;
  block.ready_warps |= (unsigned)(lanes != 0) << warp;
}

// Lets the lanes of `mask` go on, if all that are left of them have come.
static void release_warp(unsigned index, unsigned mask) {
  Warp *warp = &block.warps[index];
  Thread *lanes = &block.threads[(size_t)index * WARP];
  unsigned members = mask & warp->live, ballot = 0;
  if (members & ~warp->rendezvous)
    return;
  for (unsigned rest = members; rest; rest &= rest - 1) {
    unsigned lane = __builtin_ctz(rest);
    if (lanes[lane].mask != mask)
      return;
    ballot |= (unsigned)(lanes[lane].value != 0) << lane;
  }
  for (unsigned rest = members; rest; rest &= rest - 1) {
    unsigned lane = __builtin_ctz(rest), source = lanes[lane].source_lane;
    lanes[lane].result = (WarpResult){members >> source & 1 ? lanes[source].value : ~0ULL, ballot};
  }
  warp->rendezvous &= ~members;
  make_ready(index, members);
}

static void release_block(void) {
  if (!block.live || block.barrier.threads < block.live)
    return;
  block.last_barrier = block.barrier;
  block.barrier = (BarrierResult){0};
  for (unsigned warp = 0; warp < MAX_THREADS / WARP; warp++)
    make_ready(warp, block.warps[warp].live);
}

static void end_thread(void) {
  unsigned index = block.current / WARP;
  Warp *warp = &block.warps[index];
  warp->live &= ~(1U << standin_running.lane);
  block.live--;
  block.threads[block.current].fiber = NULL;
  for (unsigned rest = warp->rendezvous; rest; rest &= (rest - 1) & warp->rendezvous)
    release_warp(index, block.threads[index * WARP + __builtin_ctz(rest)].mask);
  release_block();
}

// A fiber is entered to start the current thread, and takes on further ones while they are new.
static void fiber_main(void) {
  for (;;) {
    block.grid->kernel->run(block.grid->parameters);
    end_thread();
    Fiber *next = block.live ? take_ready_thread()->fiber : &fibers.host;
    if (next) {
      fibers.running->next_idle = fibers.idle;
      fibers.idle = fibers.running;
      switch_to(next);
    }
  }
}

static __attribute__((noinline)) void enter_new_fiber(void) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers.stacks + (size_t)fibers.count * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  fibers.running = &fibers.pool[fibers.count++];
  setcontext(&context);
}

static __attribute__((noinline)) void start_current_thread(void) {
  Fiber *fiber = fibers.idle;
  if (fiber) {
    fibers.idle = fiber->next_idle;
    switch_to(fiber);
  } else if (!__builtin_setjmp(fibers.running->jump)) {
    enter_new_fiber();
  }
}

static void yield(void) {
  block.threads[block.current].fiber = fibers.running;
  Fiber *next = take_ready_thread()->fiber;
  if (!next)
    start_current_thread();
  else if (next != fibers.running)
    switch_to(next);
}

const WarpResult *standin_meet_warp(unsigned mask, unsigned long long value, unsigned source_lane) {
  Thread *thread = &block.threads[block.current];
  if (!(mask >> standin_running.lane & 1))
    fault(CUDA_ERROR_LAUNCH_FAILED, "a warp operation's mask leaves out its own lane", 0);
  thread->mask = mask;
  thread->value = value;
  thread->source_lane = source_lane;
  block.warps[block.current / WARP].rendezvous |= 1U << standin_running.lane;
  release_warp(block.current / WARP, mask);
  yield();
  return &thread->result;
}

void grid_act_as_warp(void (*act)(void *const *lanes), void *own) {
  Warp *warp = &block.warps[block.current / WARP];
  if (warp->live != ~0U || (warp->acting && warp->act != act))
    grid_fault(CUDA_ERROR_LAUNCH_FAILED, "only a part of the warp runs a warp-wide instruction");
  warp->act = act;
  warp->operands[standin_running.lane] = own;
  warp->acting |= 1U << standin_running.lane;
  if (warp->acting != ~0U) {
    yield();
    return;
  }
  warp->acting = 0;
  act(warp->operands);
  make_ready(block.current / WARP, ~(1U << standin_running.lane));
}

unsigned grid_thread(void) {
  return block.current;
}

void grid_fault(CUresult status, const char *what) {
  fault(status, what, 0);
}

bool grid_is_dynamic_shared(const void *address, size_t bytes) {
  const uintptr_t offset =
      (uintptr_t)address - (uintptr_t)(standin_shared_memory + DYNAMIC_SHARED_OFFSET);
  return offset <= block.grid->shared_bytes && bytes <= block.grid->shared_bytes - offset;
}

BarrierResult standin_meet_block(int line, int vote) {
  if (block.barrier.threads && block.barrier_line != line)
    fault(CUDA_ERROR_LAUNCH_FAILED, "the threads of a block are at different barriers", line);
  block.barrier_line = line;
  block.barrier.threads++;
  block.barrier.votes += vote != 0;
  release_block();
  yield();
  return block.last_barrier;
}

// Kernels are compiled with -fsanitize=alignment,bounds, and linked with these two handlers.
typedef struct {
  const char *file;
  unsigned line, column;
} SourceLocation;

void __wrap___ubsan_handle_type_mismatch_v1_abort(const SourceLocation *location) {
  fault(CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access", location->line);
}

void __wrap___ubsan_handle_out_of_bounds_abort(const SourceLocation *location) {
  fault(CUDA_ERROR_ILLEGAL_ADDRESS, "an index beyond an array", location->line);
}

// Never returns to the kernel, so it interrupts nothing that is used again.
static void on_signal(int number) {
  if (number == SIGFPE)
    fault(CUDA_ERROR_LAUNCH_FAILED, "an integer division by zero", 0);
  fault(CUDA_ERROR_ILLEGAL_ADDRESS, "an access outside device memory", 0);
}

static Dim3 coordinates(uint64_t index, Dim3 size) {
  return (Dim3){index % size.x, index / size.x % size.y, index / size.x / size.y};
}

static void run_block(uint64_t index, unsigned thread_count) {
  const Grid *grid = block.grid;
  standin_running.block = coordinates(index, grid->grid);
  standin_running.block_serial++;
  block.warps_descend = (index + grid->serial) & 1;
  block.lanes_descend = (index + grid->serial + 1) & 2;
  block.live = thread_count;
  for (unsigned warp = 0; warp * WARP < thread_count; warp++) {
    unsigned lanes = thread_count - warp * WARP;
    block.warps[warp].live = lanes >= WARP ? ~0U : (1U << lanes) - 1;
    make_ready(warp, block.warps[warp].live);
  }
  memset(standin_shared_memory + DYNAMIC_SHARED_OFFSET, POISON, grid->shared_bytes);
  take_ready_thread();
  start_current_thread();
}

static void run_blocks(const Grid *grid) {
  unsigned thread_count = grid->block.x * grid->block.y * grid->block.z;
  for (unsigned i = 0; i < thread_count; i++)
    block.threads[i].index = coordinates(i, grid->block);
  standin_running.block_size = grid->block;
  standin_running.grid_size = grid->grid;
  uint64_t count = (uint64_t)grid->grid.x * grid->grid.y * grid->grid.z;
  for (uint64_t i = 0; i < count && !block.status; i++) {
    uint64_t rotated = (i + count / 2 + grid->serial / 2) % count;
    run_block(grid->serial & 1 ? rotated : count - 1 - rotated, thread_count);
  }
}

static CUresult report_fault(void) {
  CUresult status =
      standin_reject(block.status, "kernel %s, block %u, thread %u: %s", block.grid->name,
                     standin_running.block.x, block.current, block.fault);
  memset(&block, 0, sizeof block);
  fibers.count = 0;
  fibers.idle = NULL;
  return status;
}

CUresult grid_run(const Grid *grid) {
  if (!fibers.stacks)
    fibers.stacks = mmap(NULL, (size_t)MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (fibers.stacks == MAP_FAILED)
    return CUDA_ERROR_OUT_OF_MEMORY;
  fibers.running = &fibers.host;
  block.grid = grid;
  char *margin = standin_shared_memory + DYNAMIC_SHARED_OFFSET + grid->shared_bytes;
  memset(margin, POISON, SHARED_MARGIN);

  enum { SIGNALS = 3 };
  static const int signals[SIGNALS] = {SIGSEGV, SIGBUS, SIGFPE};
  struct sigaction ours = {.sa_handler = on_signal, .sa_flags = SA_NODEFER}, theirs[SIGNALS];
  for (int i = 0; i < SIGNALS; i++)
    sigaction(signals[i], &ours, &theirs[i]);
  run_blocks(grid);
  for (int i = 0; i < SIGNALS; i++)
    sigaction(signals[i], &theirs[i], NULL);

  if (block.status)
    return report_fault();
  if (!memory_is_poison(margin, SHARED_MARGIN))
    return standin_reject(CUDA_ERROR_ILLEGAL_ADDRESS, "kernel %s wrote beyond its shared memory",
                          grid->name);
  if (!memory_margins_intact())
    return standin_reject(CUDA_ERROR_ILLEGAL_ADDRESS, "kernel %s wrote outside an allocation",
                          grid->name);
  return CUDA_SUCCESS;
}
