// Synchronizes a stage's streams, by adding event records and waits as with cudaEventRecord and
// cudaStreamWaitEvent. For an all-reduce of x:
//
//   compute:        make x, record 0, other kernels, wait 1, use x
//   communication:  wait 0, all-reduce x, record 1
//
// Communication waits for all the computation that is listed before it, so it may reuse any memory
// that is dead by then. Computation waits for a collective or a transfer only when it touches the
// same buffer, or at the end of the phase.
//
// Transfers between forward and backward actions outlast their action. Each such action therefore
// marks the communication stream after its receives, and that mark stands for the earlier actions'
// sends too. It ends by having the communication stream wait, so that the next action's receives
// need no wait of their own, and can join its sends.
//
// Only the epilogue waits for the buckets. A gather that only the first microbatch runs has records
// and waits of its own, on which nothing else relies.
#include "passes/schedule/schedule.h"

// Steps on the communication stream, which are numbered from 1; 0 is none.
typedef struct {
  int always; // one that every microbatch runs
  int first;  // one that only the first does
} Marks;

// A task, with the ordering that it needs.
typedef struct {
  const Task *task; // NULL for the mark after the receives, and for a bare wait
  Marks awaits;
  bool awaits_computation;
  bool recorded, awaited;
  int event;
} Step;

typedef struct {
  Scheduler *scheduler;
  LIST(Step) steps;
  bool computing; // the compute stream has work that the other has not waited for
  Marks last_sent, last_awaited;
  int run_start, workspace_taken; // steps on the communication stream
} Ordering;

static Step *step_at(const Ordering *ordering, int number) {
  return &ordering->steps.items[number - 1];
}

static int add_step(Ordering *ordering, const Task *task) {
  LIST_PUSH(&ordering->scheduler->scratch, ordering->steps, (Step){.task = task});
  return ordering->steps.count;
}

static int later(int a, int b) {
  return a > b ? a : b;
}

static bool is_first_only(const Step *step) {
  return step->task && step->task->first_microbatch_only;
}

static void raise_marks(const Ordering *ordering, Marks *marks, int number) {
  int *mark = number && is_first_only(step_at(ordering, number)) ? &marks->first : &marks->always;
  *mark = later(*mark, number);
}

static int await_step(Ordering *ordering, int needed, int awaited) {
  if (needed <= awaited)
    return 0;
  step_at(ordering, needed)->recorded = step_at(ordering, needed)->awaited = true;
  raise_marks(ordering, &ordering->last_awaited, needed);
  return needed;
}

static void await(Ordering *ordering, int waiter, Marks needed) {
  const Marks *awaited = &ordering->last_awaited;
  Marks *awaits = &step_at(ordering, waiter)->awaits;
  awaits->always = await_step(ordering, needed.always, awaited->always);
  awaits->first = await_step(ordering, needed.first, later(awaited->always, awaited->first));
}

// The latest steps of the communication stream that this task must not overlap.
static Marks latest_conflicts(const Ordering *ordering, const Task *task) {
  Scheduler *scheduler = ordering->scheduler;
  AccessList accesses = scheduled_accesses(scheduler, task);
  Marks latest = {.always =
                      task_uses_workspace(scheduler->module, task) ? ordering->workspace_taken : 0};
  for (int i = 0; i < accesses.count; i++) {
    int id = accesses.items[i].owner->id;
    raise_marks(ordering, &latest, scheduler->last_write[id]);
    if (accesses.items[i].writes)
      raise_marks(ordering, &latest, scheduler->last_read[id]);
  }
  return latest;
}

static void note_accesses(Ordering *ordering, const Task *task, int number) {
  Scheduler *scheduler = ordering->scheduler;
  AccessList accesses = scheduled_accesses(scheduler, task);
  for (int i = 0; i < accesses.count; i++) {
    int *last = accesses.items[i].writes ? scheduler->last_write : scheduler->last_read;
    last[accesses.items[i].owner->id] = number;
  }
  if (task_uses_workspace(scheduler->module, task))
    ordering->workspace_taken = number;
}

static void add_work(Ordering *ordering, const Task *task) {
  int number = add_step(ordering, task);
  Marks conflicts = latest_conflicts(ordering, task);
  if (task->stream == STREAM_COMPUTE) {
    await(ordering, number, conflicts);
    ordering->computing = true;
    return;
  }
  bool is_bucket = task->stream == STREAM_BUCKETS;
  step_at(ordering, number)->awaits_computation = ordering->computing || is_bucket;
  if (is_bucket)
    return;
  const Task *previous = number > 1 ? step_at(ordering, number - 1)->task : NULL;
  bool joins = previous && task_is_transfer(previous) && task_is_transfer(task);
  if (joins && conflicts.always >= ordering->run_start)
    step_at(ordering, number - 1)->recorded = true; // only to end the run
  if (!joins || conflicts.always >= ordering->run_start)
    ordering->run_start = number;
  note_accesses(ordering, task, number);
  raise_marks(ordering, &ordering->last_sent, number);
  ordering->computing &= task->first_microbatch_only;
  if (task->kind == TASK_COLLECTIVE && !may_overlap(ordering->scheduler->module, task))
    await(ordering, add_step(ordering, NULL), ordering->last_sent);
}

static void emit_event(Module *module, Stage *stage, TaskList *tasks, Task task) {
  stage->event_count = later(stage->event_count, task.event + 1);
  LIST_PUSH(&module->arena, *tasks, task);
}

// A record or a wait that runs whenever the step's task does.
static Task event_task(const Step *step, TaskKind kind, Stream stream, int event) {
  return (Task){.kind = kind,
                .stream = stream,
                .event = event,
                .first_microbatch_only = is_first_only(step),
                .last_microbatch_only = step->task && step->task->last_microbatch_only};
}

static void emit_steps(Ordering *ordering, Stage *stage, TaskList *tasks) {
  Module *module = ordering->scheduler->module;
  LIST(int) free_events = {0};
  int unused_event = FIRST_FREE_EVENT;
  for (int number = 1; number <= ordering->steps.count; number++) {
    Step *step = step_at(ordering, number);
    const int awaited[] = {step->awaits.always, step->awaits.first};
    for (int i = 0; i < COUNT_OF(awaited); i++) {
      if (!awaited[i])
        continue;
      const Step *other = step_at(ordering, awaited[i]);
      emit_event(module, stage, tasks, event_task(other, TASK_WAIT, STREAM_COMPUTE, other->event));
      LIST_PUSH(&ordering->scheduler->scratch, free_events, other->event);
    }
    if (step->awaits_computation) {
      Stream stream = step->task ? step->task->stream : STREAM_COMMUNICATION;
      emit_event(module, stage, tasks,
                 event_task(step, TASK_RECORD, STREAM_COMPUTE, COMPUTE_EVENT));
      emit_event(module, stage, tasks, event_task(step, TASK_WAIT, stream, COMPUTE_EVENT));
    }
    if (step->task)
      LIST_PUSH(&module->arena, *tasks, *step->task);
    if (step->recorded) {
      step->event = free_events.count ? free_events.items[--free_events.count] : unused_event++;
      emit_event(module, stage, tasks,
                 event_task(step, TASK_RECORD, STREAM_COMMUNICATION, step->event));
      if (!step->awaited)
        LIST_PUSH(&ordering->scheduler->scratch, free_events, step->event);
    }
  }
}

static void await_buckets(Module *module, Stage *stage, TaskList *tasks) {
  emit_event(module, stage, tasks,
             (Task){.kind = TASK_RECORD, .stream = STREAM_BUCKETS, .event = FIRST_FREE_EVENT});
  emit_event(module, stage, tasks, (Task){.kind = TASK_WAIT, .event = FIRST_FREE_EVENT});
}

// What the forward and backward actions leave running.
typedef struct {
  TaskList transfers;
  bool has_buckets;
} Traffic;

static void order_phase(Scheduler *scheduler, Stage *stage, Phase phase, const Traffic *traffic) {
  TaskList work = stage->phases[phase], *tasks = &stage->phases[phase];
  bool is_body = phase_in_body(phase);
  bool exchanges = is_body && traffic->transfers.count;
  bool precedes_receives = exchanges || (phase == PHASE_PROLOGUE && traffic->transfers.count);
  if (!work.count && (is_body || !precedes_receives))
    return;

  Ordering ordering = {.scheduler = scheduler, .computing = !exchanges};
  int first = 0, end = work.count;
  *tasks = (TaskList){0};
  for (; is_body && first < end && work.items[first].kind == TASK_RECEIVE; first++)
    LIST_PUSH(&scheduler->module->arena, *tasks, work.items[first]);
  while (is_body && end > first && work.items[end - 1].kind == TASK_SEND)
    end--;
  if (exchanges) {
    int mark = add_step(&ordering, NULL);
    step_at(&ordering, mark)->recorded = true;
    for (int i = 0; i < traffic->transfers.count; i++)
      note_accesses(&ordering, &traffic->transfers.items[i], mark);
  }
  // The epilogue reads the buckets, and reuses the memory that the last sends come from.
  if (phase == PHASE_EPILOGUE && traffic->has_buckets)
    await_buckets(scheduler->module, stage, tasks);
  if (phase == PHASE_EPILOGUE && traffic->transfers.count) {
    int mark = add_step(&ordering, NULL);
    await(&ordering, add_step(&ordering, NULL), (Marks){.always = mark});
  }

  for (int i = first; i < end; i++)
    add_work(&ordering, &work.items[i]);
  int closing = add_step(&ordering, NULL);
  if (phase != PHASE_EPILOGUE)
    await(&ordering, closing, ordering.last_sent);
  step_at(&ordering, closing)->awaits_computation = precedes_receives && ordering.computing;
  emit_steps(&ordering, stage, tasks);
  for (int i = end; i < work.count; i++)
    LIST_PUSH(&scheduler->module->arena, *tasks, work.items[i]);
  forget_accesses(scheduler, &work);
  forget_accesses(scheduler, &traffic->transfers);
}

void order_streams(Scheduler *scheduler, Stage *stage) {
  Traffic traffic = {0};
  for (Phase phase = 0; phase < stage->phase_count; phase++) {
    for (int i = 0; phase_in_body(phase) && i < stage->phases[phase].count; i++) {
      const Task *task = &stage->phases[phase].items[i];
      traffic.has_buckets |= task->last_microbatch_only;
      if (task_is_transfer(task))
        LIST_PUSH(&scheduler->scratch, traffic.transfers, *task);
    }
  }
  for (Phase phase = 0; phase < stage->phase_count; phase++)
    order_phase(scheduler, stage, phase, &traffic);
}
