// Gives the ranks of a machine equal shares of its cores.
#ifndef MLC_RUNTIME_CPU_CORES_H
#define MLC_RUNTIME_CPU_CORES_H

#include "runtime/support/process_group.h"

#include <sched.h>

typedef struct {
  int threads;
  cpu_set_t allowed;
  // This rank's cores are those of `allowed` from this place on. -1 unless the ranks' threads take
  // exactly all of them: other work may have the rest, and the kernel knows best where it is.
  int first;
} Cores;

// All ranks call it.
Cores cores_share(const ProcessGroup *world);
// Keeps each OpenMP thread on a core of its own. Left alone on a busy machine, a thread that is
// woken often lands on the core of the one that woke it. From then on, a parallel region must take
// all the threads or one: libgomp ends those that a smaller OpenMP team leaves out, and their
// successors inherit the first thread's core.
void cores_pin_threads(const Cores *cores);

#endif
