// A SIGBUS handler that finds the file in /proc/self/maps, so no mapping need be registered. The
// signal comes from a read of the file's bytes and not from inside an allocator, so the handler may
// use stdio.
#include "runtime/data/bus_error.h"

#include "runtime/launch/watch.h"

#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A line is as "7f00-7f80 r--s 00000000 fe:00 1234   /data/tokens.bin".
static void blame_file(uintptr_t address, Failure *failure) {
  FILE *mappings = fopen("/proc/self/maps", "re");
  char line[PATH_MAX + 128];
  while (mappings && fgets(line, sizeof line, mappings)) {
    char *rest = NULL, *path = strchr(line, '/');
    uintptr_t start = strtoumax(line, &rest, 16), end = strtoumax(rest + 1, &rest, 16);
    if (path && address >= start && address < end && strncmp(rest, " r--s", 5) == 0)
      failure_set(failure,
                  "%.*s was cut short during the run, or its disk failed; restore it, and the "
                  "same command goes on from the last checkpoint",
                  (int)strcspn(path, "\n"), path);
  }
  if (mappings)
    fclose(mappings);
}

static void handle(int signal_number, siginfo_t *info, void *context) {
  (void)context;
  Failure failure = {0};
  if (info->si_code == BUS_ADRERR)
    blame_file((uintptr_t)info->si_addr, &failure);
  if (has_failed(&failure))
    watch_abandon(&failure);
  signal(signal_number, SIG_DFL);
  raise(signal_number);
}

void bus_errors_catch(void) {
  sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, NULL);
}
