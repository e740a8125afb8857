// Plays the held-out examples in file order, a batch at a time. Each term of a loss or metric is
// the sum of its sums over the sum of its counts, so it does not matter where the batches end.
#include "runtime/step/evaluation.h"

#include "runtime/launch/stop.h"
#include "runtime/support/numbers.h"

#include <stdlib.h>

typedef struct {
  double sum, count;
} Total;

bool evaluation_is_due(const Rank *rank, int64_t step) {
  const TrainerOptions *options = &rank->job->options;
  return options->eval_data_count &&
         (step >= rank->course.last_step || (step == 0 && options->eval_at_start) ||
          (step > 0 && course_ends_interval(&rank->course, options->eval_every, step)));
}

// Every rank of the scalar's stage has it, and the first of them speaks for all.
static void add_scalar(Rank *rank, const MlcScalar *scalar, double *total) {
  if (rank->team->rank != grid_rank(rank->job->program, (Place){.stage = scalar->stage}))
    return;
  float value = 0;
  rank->is_lost |= !rank->job->backend->download(rank->device, &value, rank->arena + scalar->offset,
                                                 sizeof value);
  *total += value;
}

// A model with no inputs has no examples, and still takes one batch.
static bool add_up_batches(Timeline *timeline, Total *totals) {
  Rank *rank = timeline->rank;
  const MlcProgram *program = rank->job->program;
  int64_t left = greatest(rank->job->held_out.examples, 1);
  for (int64_t batch = 1; left > 0 && !stop_agree(rank->team); batch++, left -= program->batch) {
    if (!timeline_play_evaluation(timeline, batch, least(left, program->batch)))
      return false;
    for (int i = 0; i < program->term_count; i++) {
      add_scalar(rank, &program->terms[i].sum, &totals[i].sum);
      add_scalar(rank, &program->terms[i].count, &totals[i].count);
    }
    if (rank->is_lost || !ranks_agree(rank->team, rank->failure))
      return false;
  }
  return true;
}

// Fills in the losses, the metrics and the total among the program's reports.
static void gather_reports(const Rank *rank, Total *totals, float *reports) {
  const MlcProgram *program = rank->job->program;
  team_merge(rank->team, totals, program->term_count * sizeof *totals);
  double *means = allocate_zeroed(program->report_count, sizeof *means), loss = 0;
  for (int i = 0; i < program->term_count; i++) {
    int report = program->terms[i].report;
    double mean = totals[i].count > 0 ? totals[i].sum / totals[i].count : 0;
    means[report] += mean;
    loss += program->reports[report].kind == MLC_REPORT_LOSS ? mean : 0;
  }
  for (int i = 0; i < program->report_count; i++)
    reports[i] = (float)(program->reports[i].kind == MLC_REPORT_TOTAL ? loss : means[i]);
  free(means);
}

bool evaluate(Timeline *timeline, int64_t step, float *reports) {
  Rank *rank = timeline->rank;
  Total *totals = allocate_zeroed(rank->job->program->term_count, sizeof *totals);
  whereabouts_enter(rank->team->whereabouts, PHASE_EVALUATION, step);
  bool ok = add_up_batches(timeline, totals);
  if (ok && !stop_signal())
    gather_reports(rank, totals, reports);
  free(totals);
  return ok;
}
