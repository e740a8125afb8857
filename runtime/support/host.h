// What this machine gives this process, within the limits of its container or job.
#ifndef MLC_RUNTIME_HOST_H
#define MLC_RUNTIME_HOST_H

#include <limits.h>
#include <pthread.h>
#include <stdint.h>

typedef struct {
  char text[HOST_NAME_MAX + 1];
} HostName;

HostName host_name(void);
int host_cores(void);
// For how many cores its control group has time; INT64_MAX without a limit.
int64_t host_core_quota(void);
int64_t host_free_bytes(void);
// On a clock that never goes back.
double host_seconds(void);
// A signal does not cut it short.
void host_sleep(double seconds);
// As pthread_create, for a thread that has a small stack and leaves signals to the others.
int host_start_thread(pthread_t *thread, void *(*run)(void *), void *context);

#endif
