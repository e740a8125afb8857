// Watches the processes that a trainer started, and makes sure that they end together.
#ifndef MLC_RUNTIME_SUPERVISOR_H
#define MLC_RUNTIME_SUPERVISOR_H

#include <signal.h>
#include <sys/types.h>

typedef struct {
  pid_t *children; // 0 once one has ended
  int count;
  sigset_t watched, unblocked;
  int end_signal;          // ends a child at once
  const char *note_folder; // where the children hear of a stop, if not by the signal itself
} Supervisor;

typedef struct {
  int interruption; // the signal that told this process to stop, or 0
  int child;        // the first that ended badly, or -1
  int wait_status;  // that child's
} Ending;

// From here on, signals wait for supervisor_wait.
Supervisor supervisor_begin(int max_children, int end_signal);
// As fork. The child gets the end signal if this process dies.
pid_t supervisor_fork(Supervisor *supervisor);
// Ends the children, without a save.
void supervisor_stop(const Supervisor *supervisor);
// Waits for the children, and for any orphans of theirs, and frees the supervisor. After SIGTERM or
// SIGINT they take as long as they need to save. When one fails or another signal comes, it ends
// them.
Ending supervisor_wait(Supervisor *supervisor);

#endif
