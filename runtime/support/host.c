// Cores and memory, from /proc and from both versions of control groups.
#include "runtime/support/host.h"

#include "runtime/support/failure.h"
#include "runtime/support/numbers.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { THREAD_STACK_BYTES = 512 << 10 };

// The number after `label` at the start of a line. -1 where there is none, as for a limit of "max".
static int64_t read_number(const char *folder, const char *name, const char *label, int skipped) {
  char *path = allocate_text("%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  free(path);
  if (!file)
    return -1;
  int64_t number = -1;
  char line[256];
  while (number < 0 && fgets(line, sizeof line, file)) {
    if (strncmp(line, label, strlen(label)) != 0)
      continue;
    char *start = line + strlen(label), *end = start;
    for (int i = 0; i <= skipped; i++) {
      start = end;
      number = strtoll(start, &end, 10);
    }
    if (end == start)
      number = -1;
  }
  fclose(file);
  return number;
}

// Files in the page cache give way when memory is needed, so only the rest counts as taken.
static int64_t memory_left(const char *folder) {
  int64_t limit = max(read_number(folder, "memory.max", "", 0),
                      read_number(folder, "memory.limit_in_bytes", "", 0));
  int64_t taken = max(read_number(folder, "memory.stat", "anon ", 0),
                      read_number(folder, "memory.stat", "total_rss ", 0));
  return limit < 0 ? INT64_MAX : max(limit - max(taken, 0), 0);
}

static int64_t cores_allowed(const char *folder) {
  int64_t quota =
      max(read_number(folder, "cpu.max", "", 0), read_number(folder, "cpu.cfs_quota_us", "", 0));
  int64_t period =
      max(read_number(folder, "cpu.max", "", 1), read_number(folder, "cpu.cfs_period_us", "", 0));
  return quota > 0 && period > 0 ? divide_up(quota, period) : INT64_MAX;
}

// The least `limit` over this process's control groups and those above them.
static int64_t tightest(int64_t (*limit)(const char *folder)) {
  static const char root[] = "/sys/fs/cgroup";
  int64_t lowest = INT64_MAX;
  FILE *groups = fopen("/proc/self/cgroup", "re");
  if (!groups)
    return lowest;
  char line[4096];
  while (fgets(line, sizeof line, groups)) { // as in "4:memory:/job" or "0::/job"
    char *rest = line;
    strsep(&rest, ":");
    const char *controllers = strsep(&rest, ":");
    if (!rest)
      continue;
    char *folder = allocate_text("%s/%s%s", root, controllers, strsep(&rest, "\n"));
    for (; strlen(folder) >= strlen(root); *strrchr(folder, '/') = '\0')
      lowest = min(lowest, limit(folder));
    free(folder);
  }
  fclose(groups);
  return lowest;
}

HostName host_name(void) {
  HostName name = {0};
  gethostname(name.text, sizeof name.text);
  return name;
}

int64_t host_core_quota(void) {
  return tightest(cores_allowed);
}

int host_cores(void) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
  return (int)min(cores, host_core_quota());
}

int64_t host_free_bytes(void) {
  int64_t kibibytes = read_number("/proc", "meminfo", "MemAvailable:", 0);
  return min(kibibytes < 0 ? INT64_MAX : kibibytes * 1024, tightest(memory_left));
}

double host_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void host_sleep(double seconds) {
  struct timespec left = {.tv_sec = (time_t)seconds};
  left.tv_nsec = (long)(1e9 * (seconds - (double)left.tv_sec));
  while (nanosleep(&left, &left) != 0 && errno == EINTR)
    ;
}

int host_start_thread(pthread_t *thread, void *(*run)(void *), void *context) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGBUS); // a file that was cut short; blocked, it would kill without a word
  pthread_sigmask(SIG_BLOCK, &all, &before);
  int error = pthread_create(thread, &attributes, run, context);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return error;
}
