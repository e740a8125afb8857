// Signals are blocked and taken one at a time in a loop, so there are no handlers and no races.
#include "runtime/launch/supervisor.h"

#include "runtime/launch/stop.h"
#include "runtime/support/failure.h"
#include "runtime/support/host.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

// How long the children get to end by themselves, and their orphans after that.
static const double grace_seconds = 10;

Supervisor supervisor_begin(int max_children, int end_signal) {
  static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP};
  Supervisor supervisor = {.children = allocate_zeroed(max_children, sizeof(pid_t)),
                           .end_signal = end_signal};
  signal(SIGCHLD, SIG_DFL);
  sigemptyset(&supervisor.watched);
  sigaddset(&supervisor.watched, SIGCHLD);
  for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
    struct sigaction action; // what is ignored, as under nohup, stays so
    if (sigaction(signals[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
      sigaddset(&supervisor.watched, signals[i]);
  }
  sigprocmask(SIG_BLOCK, &supervisor.watched, &supervisor.unblocked);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  return supervisor;
}

pid_t supervisor_fork(Supervisor *supervisor) {
  fflush(NULL);
  pid_t parent = getpid(), child = fork();
  if (child > 0)
    supervisor->children[supervisor->count++] = child;
  if (child != 0)
    return child;
  signal(supervisor->end_signal, SIG_DFL);
  prctl(PR_SET_PDEATHSIG, supervisor->end_signal);
  if (getppid() != parent)
    _exit(1);
  sigprocmask(SIG_SETMASK, &supervisor->unblocked, NULL);
  free(supervisor->children);
  return 0;
}

static void signal_children(const Supervisor *supervisor, int signal_number) {
  for (int i = 0; i < supervisor->count; i++)
    if (supervisor->children[i])
      kill(supervisor->children[i], signal_number);
}

void supervisor_stop(const Supervisor *supervisor) {
  signal_children(supervisor, supervisor->end_signal);
}

// Returns whether any process is still running.
static bool collect_ended(Supervisor *supervisor, Ending *ending) {
  int status = 0;
  pid_t ended = 0;
  while ((ended = waitpid(-1, &status, WNOHANG)) > 0)
    for (int i = 0; i < supervisor->count; i++) {
      if (supervisor->children[i] != ended)
        continue;
      supervisor->children[i] = 0;
      if (status != 0 && ending->child < 0) {
        ending->child = i;
        ending->wait_status = status;
      }
    }
  return ended == 0;
}

static bool has_children(const Supervisor *supervisor) {
  for (int i = 0; i < supervisor->count; i++)
    if (supervisor->children[i])
      return true;
  return false;
}

// Returns the signal that came to stop this process, or 0.
static int take_signal(const Supervisor *supervisor, Ending *ending, double seconds) {
  struct timespec timeout = {.tv_sec = (time_t)seconds};
  int received = sigtimedwait(&supervisor->watched, NULL, &timeout);
  if (received == SIGTSTP) { // Ctrl-Z does not reach a child in a process group of its own
    signal_children(supervisor, SIGTSTP);
    raise(SIGSTOP);
    signal_children(supervisor, SIGCONT);
  }
  if (received <= 0 || received == SIGTSTP || received == SIGCHLD)
    return 0;
  if (!ending->interruption)
    ending->interruption = received;
  return received;
}

// Returns whether the children may go on, to save. `asked_at` is 0 until they have been told.
static bool pass_on(const Supervisor *supervisor, int received, double *asked_at) {
  if (!stop_signal_name(received))
    return !received;
  if (*asked_at > 0)
    return !stop_is_urgent(received, host_seconds() - *asked_at);
  *asked_at = host_seconds();
  if (supervisor->note_folder)
    return stop_write_note(supervisor->note_folder, received);
  signal_children(supervisor, received);
  return true;
}

Ending supervisor_wait(Supervisor *supervisor) {
  Ending ending = {.child = -1};
  bool is_running = true, may_go_on = true;
  double asked_at = 0;
  while ((is_running = collect_ended(supervisor, &ending)) && has_children(supervisor) &&
         ending.child < 0 && may_go_on)
    may_go_on = pass_on(supervisor, take_signal(supervisor, &ending, 3600), &asked_at);
  supervisor_stop(supervisor);
  for (double start = host_seconds(); is_running && host_seconds() - start < 2 * grace_seconds;
       is_running = collect_ended(supervisor, &ending)) {
    if (host_seconds() - start > grace_seconds)
      signal_children(supervisor, SIGKILL);
    take_signal(supervisor, &ending, 1);
  }
  // A child may have died of the same Ctrl-C before this process looked at its own.
  take_signal(supervisor, &ending, 0);
  free(supervisor->children);
  return ending;
}
