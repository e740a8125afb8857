// The life of a rank: start-up, the steps, the export. After each part the ranks compare results,
// so that one rank's failure ends all of them, with one message.
#include "runtime/rank.h"

#include "runtime/checkpoint/checkpoint.h"
#include "runtime/data/prefetch.h"
#include "runtime/launch/claims.h"
#include "runtime/launch/stop.h"
#include "runtime/metrics/metrics.h"
#include "runtime/metrics/progress.h"
#include "runtime/step/evaluation.h"
#include "runtime/step/timeline.h"
#include "runtime/support/host.h"
#include "runtime/support/numbers.h"
#include "runtime/weights/weights.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>

static void print_first_line(const Rank *rank, const DeviceInfo *info) {
  const Job *job = rank->job;
  int64_t arena_bytes = 0;
  for (int i = 0; i < job->program->stage_count; i++)
    arena_bytes = larger(arena_bytes, job->program->stages[i].arena_bytes);
  bool fell_back = !job->on_gpu && job->options.device == DEVICE_AUTO;
  printf("%s: device %s (%s%s), %d rank%s, arena %" PRId64 " bytes\n", job->program->name,
         job->on_gpu ? "cuda" : "cpu", fell_back ? "no NVIDIA driver found; " : "",
         info->description, rank->team->size, rank->team->size == 1 ? "" : "s", arena_bytes);
  fflush(stdout);
}

// Each function's result is in the failure, which `ranks_agree` reads.
static bool start_device(Rank *rank, const DeviceSetup *setup) {
  const Backend *backend = rank->job->backend;
  DeviceInfo info = {0};
  rank->device = backend->open(setup, &info);
  if (!ranks_agree(rank->team, rank->failure))
    return false;
  claims_check(rank->team, rank->stage, &info, rank->failure);
  if (!ranks_agree(rank->team, rank->failure))
    return false;
  if (rank->team->rank == 0)
    print_first_line(rank, &info);
  if (backend->load(rank->device, &rank->arena) && rank->stage->host_bytes)
    backend->pin(rank->device, rank->stage->host_bytes, &rank->host);
  if (!ranks_agree(rank->team, rank->failure))
    return false;
  rank->is_lost = !backend->connect(rank->device);
  return !rank->is_lost && ranks_agree(rank->team, rank->failure);
}

// Gives every rank the step's reports. One exchange serves for them and for failures: the last
// number says whether any rank has failed.
static bool share_reports(Rank *rank, float *reports) {
  const MlcProgram *program = rank->job->program;
  int count = program->report_count;
  memset(reports, 0, count * sizeof *reports);
  for (int i = 0; i < count; i++) {
    const MlcReport *report = &program->reports[i];
    if (rank->team->rank == grid_rank(program, (Place){.stage = report->stage}))
      rank->is_lost |= !rank->job->backend->download(rank->device, &reports[i],
                                                     rank->arena + report->offset, sizeof(float));
  }
  if (rank->is_lost)
    return false;
  reports[count] = has_failed(rank->failure);
  team_merge(rank->team, reports, (count + 1) * sizeof *reports);
  return reports[count] == 0 || ranks_agree(rank->team, rank->failure);
}

// All ranks have the same reports, so they all stop.
static bool check_finite(const Rank *rank, const StepResult *result, MlcReportKind kind,
                         const char *name) {
  const MlcProgram *program = rank->job->program;
  float value = step_report(program, result, kind);
  bool is_fp16 = step_report(program, result, MLC_REPORT_LOSS_SCALE) > 0;
  return isfinite(value) || step_was_skipped(program, result) ||
         FAIL(rank->failure,
              "the %s is not finite at step %" PRId64 " (%g); try a lower learning rate, and check "
              "the data and the first weights%s",
              name, result->step, isnan(value) ? NAN : value,
              is_fp16 ? "; fp16 ends at 65504, and --precision bf16 reaches much further" : "");
}

// The metrics reach the disk first, so that a resumed run finds every step before its own.
static bool save_if_due(Checkpoints *checkpoints, Metrics *metrics, int64_t step) {
  Rank *rank = checkpoints->rank;
  const TrainerOptions *options = &rank->job->options;
  bool is_due = stop_agree(rank->team) || step == options->steps ||
                (options->save_every && step % options->save_every == 0);
  if (is_due && rank->team->rank == 0)
    metrics_sync(metrics, rank->failure);
  return !is_due || checkpoints_save(checkpoints, step);
}

// A step is saved before it is evaluated, so that a long or failing evaluation cannot lose it. The
// evaluation of a resumed step may therefore be missing.
static bool evaluates_at_start(const TrainerOptions *options, int64_t resumed_step) {
  if (options->steps <= resumed_step)
    return evaluation_is_due(options, options->steps);
  return resumed_step > 0 && evaluation_is_due(options, resumed_step);
}

static void conclude_signals(const Checkpoints *checkpoints) {
  const Team *team = checkpoints->rank->team;
  if (!stop_agree(team)) {
    stop_release_signals();
    stop_agree(team); // one may have come just before
  }
  if (!stop_signal() || team->rank != 0)
    return;
  printf("stopped by %s; the same command goes on from step %" PRId64 "\n",
         stop_signal() == SIGINT ? "SIGINT" : "SIGTERM", checkpoints->step);
  fflush(stdout);
}

static bool train(Rank *rank, Timeline *timeline, Checkpoints *checkpoints) {
  const Job *job = rank->job;
  bool is_first = rank->team->rank == 0;
  Metrics metrics = {0};
  if (is_first)
    metrics_open(&metrics, job->options.out, checkpoints->step, job->options.steps > 0,
                 rank->failure);
  Progress progress =
      progress_begin(job->program, job->options.steps, job->terminal_columns, stdout);
  float *reports = allocate_zeroed(job->program->report_count + 1, sizeof *reports);
  Prefetch prefetch = {&job->dataset, rank->stage, .place = rank->place};
  timeline->trace = trace_make(rank, checkpoints->step + 1);
  stop_catch_signals();
  bool ok = ranks_agree(rank->team, rank->failure);
  if (ok && !stop_agree(rank->team) && evaluates_at_start(&job->options, checkpoints->step))
    ok = evaluate(timeline, checkpoints->step, &metrics, &progress);
  for (int64_t step = checkpoints->step + 1; ok && !stop_signal() && step <= job->options.steps;
       step++) {
    ok = trace_begin_step(&timeline->trace, step);
    double start = host_seconds();
    whereabouts_enter(rank->team->whereabouts, PHASE_STEP, step);
    prefetch_begin(&prefetch, step + 1);
    ok = ok && timeline_play_step(timeline, step) && share_reports(rank, reports);
    StepResult result = {.step = step, .reports = reports, .seconds = host_seconds() - start};
    ok = ok && trace_end_step(&timeline->trace, step) &&
         check_finite(rank, &result, MLC_REPORT_TOTAL, "loss") &&
         check_finite(rank, &result, MLC_REPORT_GRAD_NORM, "gradient norm");
    if (ok && is_first) {
      // The others learn of a failure here at the end of the next step.
      metrics_write(&metrics, job->program, &result, rank->failure);
      if (step_was_skipped(job->program, &result))
        progress_note_skip(&progress, step,
                           step_report(job->program, &result, MLC_REPORT_LOSS_SCALE));
      progress_show(&progress, step, step_report(job->program, &result, MLC_REPORT_TOTAL),
                    result.seconds);
    }
    ok = ok && save_if_due(checkpoints, &metrics, step);
    if (ok && !stop_signal() && evaluation_is_due(&job->options, step))
      ok = evaluate(timeline, step, &metrics, &progress);
    if (ok && stop_signal() && checkpoints->step < step)
      ok = save_if_due(checkpoints, &metrics, step); // the signal came during the evaluation
  }
  prefetch_wait(&prefetch);
  progress_end(&progress);
  if (ok)
    conclude_signals(checkpoints);
  metrics_close(&metrics);
  free(reports);
  return ok && ranks_agree(rank->team, rank->failure);
}

RankOutcome rank_run(const Job *job, const Team *team, Failure *failure) {
  Rank rank = {.job = job, .team = team, .failure = failure};
  rank.place = grid_place(job->program, team->rank);
  rank.stage = &job->program->stages[rank.place.stage];
  DeviceSetup setup = {.program = job->program,
                       .stage = rank.stage,
                       .folder = job->folder,
                       .deterministic = job->options.deterministic,
                       .team = team,
                       .failure = failure};
  signal(SIGXFSZ, SIG_IGN); // so that a limit on file sizes is reported like a full disk
  Timeline timeline = timeline_make(&rank);
  Checkpoints checkpoints;
  bool ok = checkpoints_open(&checkpoints, &rank) && start_device(&rank, &setup) &&
            timeline_play_init(&timeline) &&
            (checkpoints.step ? checkpoints_load(&checkpoints) : weights_load(&rank)) &&
            checkpoints_make_way(&checkpoints) && train(&rank, &timeline, &checkpoints) &&
            (stop_signal() || weights_export(&rank, checkpoints.step)) &&
            trace_conclude(&timeline.trace);
  checkpoints_close(&checkpoints);
  timeline_free(&timeline);
  if (rank.is_lost)
    return RANK_FAILED_ALONE;
  if (rank.device)
    job->backend->close(rank.device);
  return ok ? RANK_SUCCEEDED : RANK_FAILED_TOGETHER;
}

int rank_status(RankOutcome outcome) {
  if (outcome != RANK_SUCCEEDED)
    return STATUS_FAILURE;
  return stop_signal() ? STATUS_SIGNAL + stop_signal() : 0;
}
