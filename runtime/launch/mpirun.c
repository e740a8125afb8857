// Ranks under mpirun. A private folder holds the ranks' arguments, their failure, and Open MPI's
// own files, and is removed at the end.
#include "runtime/launch/launch.h"

#include "runtime/launch/stop.h"
#include "runtime/launch/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static const char folder_variable[] = "MLC_LAUNCH_FOLDER";

// The terminal's width and then the arguments, each with its NUL.
static bool write_arguments(const char *folder, int columns, int argc, char **argv,
                            Failure *failure) {
  char *text = NULL, *path = allocate_text("%s/arguments", folder);
  size_t size = 0;
  FILE *out = open_memstream(&text, &size);
  fprintf(out, "%d%c", columns, '\0');
  for (int i = 0; i < argc; i++)
    fprintf(out, "%s%c", argv[i], '\0');
  fclose(out);
  bool ok = file_write(path, text, size, failure);
  free(text);
  free(path);
  return ok;
}

bool handover_receive(Handover *handover, Failure *failure) {
  handover->folder = getenv(folder_variable);
  if (!handover->folder)
    return true;
  size_t size = 0;
  char *path = allocate_text("%s/arguments", handover->folder);
  char *text = handover->text = file_read(path, &size, failure);
  free(path);
  if (!text)
    return false;
  handover->terminal_columns = (int)strtol(text, NULL, 10);
  handover->argc = 0;
  handover->argv = allocate_zeroed(size, sizeof *handover->argv);
  for (size_t at = strlen(text) + 1; at < size; at += strlen(text + at) + 1)
    handover->argv[handover->argc++] = text + at;
  return true;
}

bool handover_report(const Handover *handover, const Failure *failure, bool is_death) {
  bool is_heard = false;
  if (handover->folder) {
    char *path = allocate_text("%s/%s", handover->folder, is_death ? "death" : "failure");
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    is_heard = descriptor < 0 ? errno == EEXIST
                              : file_write_at(descriptor, path, 0, failure->message,
                                              strlen(failure->message), &(Failure){0});
    if (descriptor >= 0)
      close(descriptor);
    free(path);
  }
  if (!is_heard && is_death)
    fprintf(stderr, "error: %s, so the others were stopped\n", failure->message);
  else if (!is_heard)
    failure_print(failure);
  return is_heard;
}

static void read_report(const char *folder, const char *name, Failure *failure) {
  size_t size = 0;
  char *path = allocate_text("%s/%s", folder, name);
  char *message = file_read(path, &size, &(Failure){0});
  if (message)
    failure_set(failure, "%s", message);
  free(message);
  free(path);
}

void handover_free(Handover *handover) {
  if (handover->text)
    free(handover->argv);
  free(handover->text);
}

// Some containers forbid this call, and Open MPI then complains at every large message.
static bool can_read_other_processes(void) {
  char from = 0, to = 0;
  struct iovec source = {&from, 1}, destination = {&to, 1};
  return process_vm_readv(getpid(), &destination, 1, &source, 1, 0) == 1;
}

// The user's environment can override all but the folder. Version 4 reads the names with OMPI. In
// version 5 the launcher is a program of its own, which reads those with PRTE.
static void configure_open_mpi(const char *folder) {
  static const char *const defaults[][2] = {
      {"OMPI_MCA_pml", "ob1"},
      {"OMPI_MCA_btl", "self,vader"},
      {"OMPI_MCA_mpi_yield_when_idle", "1"},
      {"OMPI_MCA_orte_execute_quiet", "1"},
      {"OMPI_MCA_oob_tcp_if_include", "lo"},
      {"PRTE_MCA_prte_if_include", "lo"},
      // Inside a Slurm job, mpirun would otherwise spread the ranks over its machines.
      {"OMPI_MCA_ras", "^slurm"},
      {"OMPI_MCA_plm", "^slurm"},
      {"PRTE_MCA_ras", "^slurm"},
      {"PRTE_MCA_plm", "^slurm"},
  };
  for (size_t i = 0; i < sizeof defaults / sizeof *defaults; i++)
    setenv(defaults[i][0], defaults[i][1], 0);
  if (!can_read_other_processes()) {
    setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none", 0);
    setenv("OMPI_MCA_smsc", "^cma", 0); // version 5's name for that
  }
  setenv("OMPI_MCA_orte_tmpdir_base", folder, 1);
  setenv("PRTE_MCA_prte_tmpdir_base", folder, 1);
}

static void extend_variable(const char *name, const char *word) {
  const char *others = getenv(name);
  char *all = allocate_text("%s %s", others ? others : "", word);
  setenv(name, all, 1);
  free(all);
}

// LD_PRELOAD cannot hold a path with a space or a colon, so the library is named by a descriptor
// of this process, which outlives mpirun and the ranks. Loading it here proves that mpirun can.
static bool keep_to_loopback(const Job *job, Failure *failure) {
  if (!job_load_library(job, "loopback", "bind", "Open MPI", failure))
    return false;
  char *path = allocate_text("%s/lib/libmlc_loopback.so", job->folder), process[32] = "";
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  // In a PID namespace, /proc may know this process by another number than getpid's.
  bool ok = (descriptor >= 0 && readlink("/proc/self", process, sizeof process - 1) > 0) ||
            FAIL(failure, "cannot open %s for mpirun: %s", path, strerror(errno));
  char *library = allocate_text("/proc/%s/fd/%d", process, descriptor);
  extend_variable("LD_PRELOAD", library);
  // Or ranks that are built with ASan would not start behind a preloaded library.
  extend_variable("ASAN_OPTIONS", "verify_asan_link_order=0");
  free(library);
  free(path);
  return ok;
}

static _Noreturn void become_mpirun(const Job *job, const char *folder) {
  char ranks[16], slots[32];
  snprintf(ranks, sizeof ranks, "%d", grid_ranks(job->program));
  snprintf(slots, sizeof slots, "localhost:%s", ranks);
  configure_open_mpi(folder);
  setenv(folder_variable, folder, 1);
  const char *command[12] = {"mpirun",          "-n",        ranks, "--host", slots,
                             "--oversubscribe", "--bind-to", "none"};
  int count = 8;
  if (geteuid() == 0)
    command[count++] = "--allow-run-as-root";
  command[count] = job->executable;
  // mpirun would kill the ranks in the middle of their save, so it hears neither of Ctrl-C nor of a
  // SIGTERM that a scheduler sends to every process. It unblocks the signals for its ranks.
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGTERM);
  sigaddset(&stops, SIGINT);
  sigaddset(&stops, SIGPIPE); // or it would give up when nobody reads its output any more
  sigprocmask(SIG_BLOCK, &stops, NULL);
  setpgid(0, 0);
  signal(SIGTTOU, SIG_IGN);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  execvp(command[0], (char *const *)command);
  Failure failure = {0};
  failure_set(&failure,
              "%s ranks on the CPU need Open MPI, and mpirun cannot be run: %s; install it (on "
              "Debian, openmpi-bin), or compile for one rank",
              ranks, strerror(errno));
  handover_report(&(Handover){.folder = folder}, &failure, false);
  _exit(STATUS_FAILURE);
}

// The other ranks know which one died, and mpirun's status has the signal.
static void explain_death(const char *folder, int status, Failure *failure) {
  Failure death = {0};
  read_report(folder, "death", &death);
  const bool is_signal = status > STATUS_SIGNAL && status < STATUS_SIGNAL + NSIG;
  if (!has_failed(&death) && !is_signal)
    failure_set(failure,
                "mpirun ended with status %d, and no rank said why; the mpirun on the PATH must be "
                "Open MPI's, of the major version that the trainer loads",
                status);
  failure_set(&death, "a rank died");
  if (is_signal)
    failure_set(failure, "%s of signal %d (%s), so the others were stopped", death.message,
                status - STATUS_SIGNAL, strsignal(status - STATUS_SIGNAL));
  failure_set(failure, "%s, so the others were stopped", death.message);
}

static int run_mpirun(const Job *job, const char *folder, Supervisor *supervisor,
                      Failure *failure) {
  pid_t child = has_failed(failure) ? -1 : supervisor_fork(supervisor);
  if (child == 0)
    become_mpirun(job, folder);
  if (child < 0)
    failure_set(failure, "cannot start mpirun: %s", strerror(errno));
  Ending ending = supervisor_wait(supervisor);
  read_report(folder, "failure", failure);
  int signal_number = ending.interruption ? ending.interruption : stop_read_note(folder);
  if (!has_failed(failure) && (ending.interruption || (signal_number && ending.child < 0)))
    return STATUS_SIGNAL + signal_number;
  if (ending.child >= 0 && WIFSIGNALED(ending.wait_status))
    failure_set(failure, "mpirun died of signal %d, and the ranks with it",
                WTERMSIG(ending.wait_status));
  else if (ending.child >= 0)
    explain_death(folder, WEXITSTATUS(ending.wait_status), failure);
  return has_failed(failure) ? STATUS_FAILURE : 0;
}

int launch_mpirun(const Job *job, int argc, char **argv, Failure *failure) {
  if (!keep_to_loopback(job, failure))
    return STATUS_FAILURE;
  // Signals wait from before the folder exists, so that none can leave it behind.
  Supervisor supervisor = supervisor_begin(1, SIGHUP);
  const char *base = getenv("TMPDIR");
  char *folder = allocate_text("%s/mlc-XXXXXX", base && *base == '/' ? base : "/tmp");
  bool has_folder =
      mkdtemp(folder) ||
      FAIL(failure, "cannot make %s: %s; set TMPDIR to a writable folder", folder, strerror(errno));
  if (has_folder)
    write_arguments(folder, job->terminal_columns, argc, argv, failure);
  supervisor.note_folder = folder;
  int status = run_mpirun(job, folder, &supervisor, failure);
  if (has_folder)
    folder_remove(folder);
  free(folder);
  return status;
}
