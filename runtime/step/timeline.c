// Turns tasks into calls on the back end: finds their addresses, reads their inputs, and joins
// sends and receives into runs.
#include "runtime/step/timeline.h"

#include "runtime/support/numbers.h"

#include <stdlib.h>

enum { FIXED_ARGUMENTS = 4 }; // of any task but a kernel, at most

static bool is_transfer(const MlcTask *task) {
  return task->kind == MLC_TASK_SEND || task->kind == MLC_TASK_RECEIVE;
}

static int64_t transfers_in(const MlcStage *stage, const MlcTurn *turn) {
  int64_t count = 0;
  for (int i = 0; i < turn->task_count; i++)
    count += is_transfer(&stage->tasks[turn->first_task + i]);
  return count;
}

Timeline timeline_make(Rank *rank) {
  const MlcStage *stage = rank->stage;
  int64_t arguments = FIXED_ARGUMENTS, bytes = 0, transfers = transfers_in(stage, &stage->init);
  for (int i = 0; i < stage->task_count; i++) {
    const MlcTask *task = &stage->tasks[i];
    arguments = larger(arguments, task->argument_count);
    bytes = larger(bytes, load_bytes(rank->job->program, task));
  }
  bool runs_ahead = false;
  for (int i = 0; i < stage->turn_count; i++) {
    transfers += transfers_in(stage, &stage->turns[i]);
    runs_ahead |= stage->turns[i].timing == MLC_TURN_AHEAD;
  }
  for (int i = 0; i < stage->evaluation_turn_count; i++)
    transfers += transfers_in(stage, &stage->evaluation_turns[i]);
  return (Timeline){.rank = rank,
                    .place = rank->place,
                    .runs_ahead = runs_ahead,
                    .arguments = allocate_zeroed(arguments, sizeof(MlcValue)),
                    .microbatch = allocate_zeroed(bytes, 1),
                    .transfers = allocate_zeroed(transfers, sizeof(Transfer))};
}

void timeline_free(Timeline *timeline) {
  free(timeline->arguments);
  free(timeline->microbatch);
  free(timeline->transfers);
  trace_free(&timeline->trace);
}

static int64_t slot_offset(const Timeline *timeline, const MlcBuffer *buffer) {
  if (!buffer->slot_bytes)
    return 0;
  int64_t user = timeline->runs_ahead ? timeline->step : 0;
  if (!buffer->by_step)
    user = user * timeline->rank->job->program->axis_size[MLC_AXIS_MICRO] +
           timeline->place.coordinate[MLC_AXIS_MICRO];
  return user % buffer->slots * buffer->slot_bytes;
}

static void resolve_arguments(Timeline *timeline, const MlcTask *task) {
  const Rank *rank = timeline->rank;
  memset(timeline->arguments, 0, FIXED_ARGUMENTS * sizeof *timeline->arguments);
  for (int i = 0; i < task->argument_count; i++) {
    const MlcArgument *argument = &rank->stage->arguments[task->first_argument + i];
    int64_t offset = position_at(&argument->buffer.offset, &timeline->place);
    char *arena = argument->on_host ? rank->host : rank->arena;
    if (argument->is_number)
      timeline->arguments[i].number = offset;
    else
      timeline->arguments[i].pointer = arena + offset + slot_offset(timeline, &argument->buffer);
  }
}

static Span span_of(const Timeline *timeline, const MlcTask *task) {
  return (Span){.task = (int)(task - timeline->rank->stage->tasks),
                .step = timeline->step,
                .microbatch = timeline->place.coordinate[MLC_AXIS_MICRO],
                .bytes = task->bytes};
}

static void add_transfer(Timeline *timeline, const MlcTask *task) {
  if (timeline->transfer_count)
    timeline->run.bytes += task->bytes;
  else
    timeline->run = span_of(timeline, task);
  *(task->kind == MLC_TASK_SEND ? &timeline->run.sends : &timeline->run.receives) = true;
  Place peer = timeline->place;
  peer.stage = task->index;
  timeline->transfers[timeline->transfer_count++] =
      (Transfer){.is_send = task->kind == MLC_TASK_SEND,
                 .peer = grid_rank(timeline->rank->job->program, peer),
                 .data = timeline->arguments[0].pointer,
                 .format = task->format,
                 .count = task->count,
                 .task = task};
}

static bool begin_transfers(Timeline *timeline) {
  const Rank *rank = timeline->rank;
  int count = timeline->transfer_count;
  timeline->transfer_count = 0;
  const MlcStream stream = MLC_STREAM_COMMUNICATION;
  return count == 0 ||
         ((!timeline->is_traced || trace_open_span(&timeline->trace, stream, timeline->run)) &&
          rank->job->backend->exchange(rank->device, timeline->transfers, count) &&
          (!timeline->is_traced || trace_close_span(&timeline->trace, stream)));
}

static bool play_load(Timeline *timeline, const MlcTask *task, void *destination) {
  const Rank *rank = timeline->rank;
  int64_t bytes = load_bytes(rank->job->program, task);
  void *source = timeline->inbox_next ? timeline->inbox_next : timeline->microbatch;
  if (timeline->inbox_next)
    timeline->inbox_next += inbox_room(bytes);
  if (task->kind == MLC_TASK_STEP)
    memcpy(source, &timeline->step, sizeof timeline->step);
  else
    dataset_read(timeline->dataset, task->index, timeline->batch, &timeline->place, source,
                 rank->failure);
  return timeline->only_loads ||
         rank->job->backend->upload(rank->device, destination, source, bytes);
}

static bool start_task(Timeline *timeline, const MlcTask *task) {
  const Rank *rank = timeline->rank;
  const Backend *backend = rank->job->backend;
  Device *device = rank->device;
  resolve_arguments(timeline, task);
  void *first = timeline->arguments[0].pointer, *second = timeline->arguments[1].pointer;
  void *third = timeline->arguments[2].pointer;
  switch (task->kind) {
  case MLC_TASK_KERNEL:
    return backend->kernel(device, task->index, timeline->arguments, task->argument_count);
  case MLC_TASK_PRODUCT:
    return backend->product(device, task->index, first, second, third,
                            timeline->arguments[3].pointer);
  case MLC_TASK_ZERO: return backend->zero(device, first, task->count);
  case MLC_TASK_INPUT:
  case MLC_TASK_STEP: return play_load(timeline, task, first);
  case MLC_TASK_ALL_GATHER:
  case MLC_TASK_REDUCE_SCATTER:
  case MLC_TASK_ALL_TO_ALL: return backend->collective(device, task, first, second, third);
  case MLC_TASK_ALL_REDUCE: return backend->collective(device, task, first, first, NULL);
  case MLC_TASK_SEND:
  case MLC_TASK_RECEIVE: add_transfer(timeline, task); return true;
  case MLC_TASK_COPY: return backend->copy(device, task->stream, second, first, task->count);
  case MLC_TASK_COPY_SUM:
    return backend->copy(device, task->stream, second,
                         timeline->place.coordinate[MLC_AXIS_MICRO] ? first : NULL, task->count);
  case MLC_TASK_RECORD: return backend->record(device, task->stream, task->index);
  case MLC_TASK_WAIT: return backend->wait(device, task->stream, task->index);
  }
  abort();
}

static bool play_task(Timeline *timeline, const MlcTask *task) {
  if (is_transfer(task))
    return start_task(timeline, task);
  bool is_timed =
      timeline->is_traced && task->kind != MLC_TASK_RECORD && task->kind != MLC_TASK_WAIT;
  return begin_transfers(timeline) &&
         (!is_timed || task->continues ||
          trace_open_span(&timeline->trace, task->stream, span_of(timeline, task))) &&
         start_task(timeline, task) &&
         (!is_timed || trace_close_span(&timeline->trace, task->stream));
}

static bool play_turn(Timeline *timeline, const MlcTurn *turn) {
  const Rank *rank = timeline->rank;
  bool is_last = turn->microbatch == rank->job->program->axis_size[MLC_AXIS_MICRO] - 1;
  timeline->place.coordinate[MLC_AXIS_MICRO] = turn->microbatch;
  for (int i = 0; i < turn->task_count; i++) {
    const MlcTask *task = &rank->stage->tasks[turn->first_task + i];
    bool is_due = (turn->microbatch == 0 || !task->first_microbatch_only) &&
                  (is_last || !task->last_microbatch_only);
    bool loads = task->kind == MLC_TASK_INPUT || task->kind == MLC_TASK_STEP;
    if (is_due && (loads || !timeline->only_loads) && !play_task(timeline, task))
      return false;
  }
  return true;
}

static bool finish(Timeline *timeline, bool ok) {
  Rank *rank = timeline->rank;
  ok = ok && begin_transfers(timeline) && rank->job->backend->finish(rank->device);
  rank->is_lost = !ok;
  return ok;
}

// What is not a step overwrites whatever has run ahead.
static bool play(Timeline *timeline, int64_t step, const MlcTurn *turns, int count) {
  timeline->step = (int32_t)step;
  timeline->begun_step = 0;
  bool ok = true;
  for (int i = 0; ok && i < count; i++)
    ok = play_turn(timeline, &turns[i]);
  return finish(timeline, ok);
}

bool timeline_play_init(Timeline *timeline) {
  timeline->replay = replay_plan(timeline->rank);
  return play(timeline, 0, &timeline->rank->stage->init, 1);
}

static bool play_turns(Timeline *timeline, int64_t step, const bool *is_due) {
  const MlcStage *stage = timeline->rank->stage;
  bool ok = true;
  for (int i = 0; ok && i < stage->turn_count; i++) {
    const MlcTurn *turn = &stage->turns[i];
    timeline->batch = step + (turn->timing == MLC_TURN_AHEAD);
    timeline->step = (int32_t)timeline->batch;
    ok = !is_due[turn->timing] || play_turn(timeline, turn);
  }
  return ok && begin_transfers(timeline);
}

// Fills the inbox, and records the step as well if it is the first of its kind.
static bool prepare_replay(Timeline *timeline, int64_t step, const bool *is_due, int number) {
  const Rank *rank = timeline->rank;
  Replay *replay = &timeline->replay;
  bool records = !replay->is_recorded[number];
  if (records &&
      !rank->job->backend->begin_recording(rank->device, replay->inbox_bytes, &replay->inbox))
    return false;
  timeline->only_loads = !records;
  timeline->inbox_next = replay->inbox;
  bool ok = play_turns(timeline, step, is_due);
  timeline->only_loads = false;
  timeline->inbox_next = NULL;
  return ok && (!records || replay_keep(replay, rank, number));
}

static bool issue_step(Timeline *timeline, int64_t step, const bool *is_due) {
  const Rank *rank = timeline->rank;
  const Replay *replay = &timeline->replay;
  if (!replay->period || timeline->is_traced || is_due[MLC_TURN_FILL] ||
      (replay->runs_ahead && !is_due[MLC_TURN_AHEAD]))
    return play_turns(timeline, step, is_due);
  int number = (int)(step % replay->period);
  if (!prepare_replay(timeline, step, is_due, number))
    return false;
  return replay->is_recorded[number] ? rank->job->backend->replay(rank->device, number)
                                     : play_turns(timeline, step, is_due);
}

// A run's first step has its fill turns due, and so is never recorded: libraries connect, load and
// allocate on first use.
bool timeline_play_step(Timeline *timeline, int64_t step) {
  const Job *job = timeline->rank->job;
  const bool is_due[] = {[MLC_TURN_OWN] = true,
                         [MLC_TURN_FILL] = step != timeline->begun_step,
                         [MLC_TURN_AHEAD] = step < job->options.steps};
  timeline->begun_step = is_due[MLC_TURN_AHEAD] ? step + 1 : 0;
  timeline->dataset = &job->dataset;
  timeline->is_traced = trace_covers(&timeline->trace, step);
  bool ok = issue_step(timeline, step, is_due);
  timeline->is_traced = false;
  return finish(timeline, ok);
}

bool timeline_play_evaluation(Timeline *timeline, int64_t batch, int64_t examples) {
  const MlcStage *stage = timeline->rank->stage;
  timeline->dataset = &timeline->rank->job->held_out;
  timeline->batch = batch;
  return play(timeline, examples, stage->evaluation_turns, stage->evaluation_turn_count);
}
