// Finds the checkpoint to load, verifies it, and falls back to the one before if it is damaged.
//
// A live trainer may remove a checkpoint between its being found and locked here. Then a newer one
// has taken its place, and the search is made again.
#include "runtime/checkpoint/pick.h"

#include "runtime/checkpoint/manifest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

void pick_release(Checkpoints *checkpoints) {
  if (checkpoints->hold >= 0)
    close(checkpoints->hold);
  checkpoints->hold = -1;
}

// `wanted` is as --checkpoint gives it, and the latest must be before `limit`.
static int64_t find_step(const Rank *rank, int64_t wanted, int64_t limit) {
  const char *run = rank->job->options.out;
  Best best = {0};
  if (wanted == CHECKPOINT_BEST && best_read(run, &best, rank->failure) && !best.step)
    failure_set(rank->failure, "%s has no best checkpoint; a run names one under --keep-best", run);
  return wanted == CHECKPOINT_BEST     ? best.step
         : wanted == CHECKPOINT_LATEST ? run_latest_step(run, limit, rank->failure)
                                       : wanted;
}

static int64_t hold_step(Checkpoints *checkpoints, int64_t wanted, int64_t limit) {
  const Rank *rank = checkpoints->rank;
  const char *run = rank->job->options.out;
  for (int64_t gone = 0, step; (step = find_step(rank, wanted, limit)); gone = step) {
    pick_release(checkpoints);
    if (run_hold_checkpoint(run, step, &checkpoints->hold))
      return step;
    if (step == gone) {
      char *steps = run_describe_steps(run);
      failure_set(rank->failure,
                  "%s has no checkpoint of step %" PRId64
                  "; to evaluate or export another, name it with --checkpoint: it has %s",
                  run, step, steps);
      free(steps);
      break;
    }
  }
  return 0;
}

// Starting again from nothing is never done unasked.
static bool pick(Checkpoints *checkpoints, int64_t wanted) {
  const Rank *rank = checkpoints->rank;
  const char *run = rank->job->options.out;
  for (int64_t limit = INT64_MAX;;) {
    int64_t step = rank->world->rank == 0 ? hold_step(checkpoints, wanted, limit) : 0;
    process_group_broadcast(rank->world, &step, sizeof step);
    if (!step && rank->world->rank == 0 && (limit < INT64_MAX || rank->job->resumes))
      failure_set(rank->failure,
                  "%s has no sound checkpoint; restore one, or add --fresh to start again", run);
    if (!step)
      return ranks_agree(rank->world, rank->failure);
    Failure why = {0};
    Path folder = checkpoint_path(run, step);
    json_decref(checkpoints->manifest);
    Verdict verdict =
        checkpoint_verify(rank->world, folder.text, step, &checkpoints->manifest, &why);
    if (verdict == VERDICT_SOUND) {
      checkpoints->step = step;
      return true;
    }
    if (verdict == VERDICT_UNREADABLE || wanted != CHECKPOINT_LATEST)
      return FAIL(rank->failure, "%s", why.message);
    if (rank->world->rank == 0)
      fprintf(stderr, "warning: the checkpoint of step %" PRId64 " is damaged: %s\n", step,
              why.message);
    limit = step;
  }
}

bool pick_wanted(Checkpoints *checkpoints) {
  const Job *job = checkpoints->rank->job;
  const TrainerOptions *options = &job->options;
  if (options->checkpoint != NOT_GIVEN)
    return pick(checkpoints, options->checkpoint);
  bool wants_best = options->steps == 0 && options->keep_best && job->resumes;
  return pick(checkpoints, wants_best ? CHECKPOINT_BEST : CHECKPOINT_LATEST);
}

bool pick_step(Checkpoints *checkpoints, int64_t step) {
  return pick(checkpoints, step);
}
