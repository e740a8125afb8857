#include "search/threads.h"

#include <pthread.h>
#include <stdbool.h>

void run_together(void *(*work)(void *), void *jobs, size_t job_bytes, int count) {
  if (!count)
    return;
  pthread_t thread;
  bool started = count > 1 && pthread_create(&thread, NULL, work, jobs) == 0;
  if (!started)
    work(jobs);
  run_together(work, (char *)jobs + job_bytes, job_bytes, count - 1);
  if (started)
    pthread_join(thread, NULL);
}
