// Fork and join.
#ifndef MLC_SEARCH_THREADS_H
#define MLC_SEARCH_THREADS_H

#include <stddef.h>

// Calls `work` on each of the jobs, which are `job_bytes` apart, all at once as far as the system
// gives threads. Returns when all are done.
void run_together(void *(*work)(void *), void *jobs, size_t job_bytes, int count);

#endif
