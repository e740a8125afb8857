// --export: rank 0 makes a temporary file and writes the header. One holder of each part of each
// parameter writes it in place. Then rank 0 renames the file, or makes a folder around it.
#include "runtime/weights/weights.h"

#include "runtime/tensors/tensor_part.h"
#include "runtime/weights/model_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

static void write_parts(const Rank *rank, const ExportPlan *plan, const char *path) {
  int descriptor = open(path, O_WRONLY | O_CLOEXEC);
  if (descriptor < 0) {
    failure_set(rank->failure, "rank %d cannot open %s: %s; export to a folder that all ranks see",
                rank->team->rank, path, strerror(errno));
    return;
  }
  bool ok = true;
  for (int i = 0; ok && i < plan->count; i++) {
    const ExportEntry *entry = &plan->entries[i];
    if (entry->stage == rank->place.stage && part_is_first_copy(entry->tensor, &rank->place))
      ok = part_write(rank, entry->tensor, plan->element, descriptor, plan->destination,
                      plan->header.size + entry->offset);
  }
  file_sync(descriptor, plan->destination, rank->failure);
  if (close(descriptor) != 0)
    failure_set(rank->failure, "cannot write %s: %s", plan->destination, strerror(errno));
}

// A signal handler has no other way to know the file.
static char temporary[PATH_MAX];

static void remove_temporary_and_end(int signal_number) {
  unlink(temporary);
  raise(signal_number);
}

// The handlers can stay, since the export is the last thing that a trainer does.
static void remove_temporary_on_signals(void) {
  static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
  struct sigaction action = {.sa_handler = remove_temporary_and_end, .sa_flags = SA_RESETHAND}, old;
  for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
    if (sigaction(signals[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
      sigaction(signals[i], &action, NULL);
}

static bool publish(const ExportPlan *plan, Failure *failure) {
  if (plan->origin)
    return model_folder_publish(plan, temporary, failure);
  return rename(temporary, plan->destination) == 0 ||
         FAIL(failure, "cannot export to %s: %s", plan->destination, strerror(errno));
}

bool weights_export(Rank *rank) {
  whereabouts_enter(rank->team->whereabouts, PHASE_EXPORT, 0);
  const Team *team = rank->team;
  ExportPlan plan;
  bool ok = export_plan_make(&plan, rank->job->program, &rank->job->options, rank->failure);
  export_name_temporary(&plan, temporary);
  team_broadcast(team, temporary, sizeof temporary);
  remove_temporary_on_signals();
  if (ok && team->rank == 0)
    file_write(temporary, plan.header.bytes, plan.header.size, rank->failure);
  ok = ranks_agree(team, rank->failure);
  if (ok)
    write_parts(rank, &plan, temporary);
  ok = ok && ranks_agree(team, rank->failure);
  if (team->rank == 0) {
    if (ok && publish(&plan, rank->failure))
      printf("wrote %s\n", plan.destination);
    unlink(temporary);
    fflush(stdout);
  }
  export_plan_free(&plan);
  return ranks_agree(team, rank->failure);
}
