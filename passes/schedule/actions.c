// Builds a stage's timeline, its actions for one step in order, from its row of the pipeline
// schedule's timetable. Under 1F1B the first of two stages gets: zero the sums, prologue, F0, F1,
// B0, F2, B1, ..., epilogue. Sends and receives that the timetable puts apart from their action
// become phases of their own.
#include "passes/schedule/schedule.h"

// A prologue that runs a step early finds the weights one update older, which is just what the
// delay asks for. But the actions outlast that update, and must not read what it changes.
bool can_run_ahead(Scheduler *scheduler) {
  const Module *module = scheduler->module;
  if (!schedule_may_run_ahead(module))
    return false;
  bool *updated = ARENA_ARRAY(&scheduler->scratch, bool, module->id_limit);
  bool is_delayed = false;
  for (int id = 0; id < module->nodes.count; id++) {
    const Node *node = module->nodes.items[id];
    if (node->op == OP_REPORT && node->region != REGION_EPILOGUE)
      return false;
    if (node->op == OP_UPDATE) {
      updated[node->operands[0]->id] = true;
      is_delayed |= node->operands[0]->attr->stored.delayed;
    }
  }
  for (int s = 0; s < module->plan->stage_count; s++) {
    for (Phase phase = PHASE_COUNT; phase < PHASE_EPILOGUE; phase++) {
      const TaskList *tasks = &module->plan->stages[s].phases[phase];
      for (int i = 0; i < tasks->count; i++) {
        AccessList accesses = scheduled_accesses(scheduler, &tasks->items[i]);
        for (int j = 0; j < accesses.count; j++)
          if (phase != PHASE_PROLOGUE && updated[accesses.items[j].owner->id])
            return false;
      }
    }
  }
  return is_delayed;
}

// Whether the sends that each action of a phase ends with are due before the stage's next action.
static bool sends_at_once(const EntryList *entries, PhaseKind kind, int chunk) {
  for (int i = 1; i < entries->count; i++) {
    const TimetableSlot *entry = &entries->items[i], *before = entry - 1;
    if (entry->kind == sends_of(kind) && entry->chunk == chunk &&
        (before->kind != kind || before->chunk != chunk || before->microbatch != entry->microbatch))
      return false;
  }
  return true;
}

static void detach_sends(Module *module, Stage *stage, PhaseKind kind, int chunk) {
  TaskList *work = &stage->phases[phase_of(kind, chunk)];
  int end = work->count;
  while (work->count && work->items[work->count - 1].kind == TASK_SEND)
    work->count--;
  for (int i = work->count; i < end; i++)
    LIST_PUSH(&module->arena, stage->phases[phase_of(sends_of(kind), chunk)], work->items[i]);
}

static void detach_receives(Module *module, Stage *stage, int chunk) {
  TaskList *work = &stage->phases[phase_of(PHASE_BACKWARD, chunk)], all = *work;
  TaskList *receives = &stage->phases[phase_of(PHASE_BACKWARD_RECEIVES, chunk)];
  if (!all.count || all.items[0].kind != TASK_RECEIVE)
    return;
  *work = (TaskList){0};
  for (int i = 0; i < all.count; i++) {
    TaskList *list = all.items[i].kind == TASK_RECEIVE ? receives : work;
    LIST_PUSH(&module->arena, *list, all.items[i]);
  }
}

static void add_action(Module *module, Stage *stage, Action action) {
  if (stage->phases[action.phase].count)
    LIST_PUSH(&module->arena, stage->timeline, action);
}

static void open_step(Module *module, Stage *stage, Timing timing) {
  add_action(module, stage, (Action){PHASE_ZERO, 0, timing});
  add_action(module, stage, (Action){PHASE_WEIGHT_CACHE, 0, TIMING_FILL});
  for (int m = 0; m < module->mesh.size[AXIS_MICRO]; m++)
    add_action(module, stage, (Action){PHASE_COUNT, m, timing});
  add_action(module, stage, (Action){PHASE_PROLOGUE, 0, timing});
}

// The actions that end the list for the next step are those that fill the pipeline at its start.
void make_timeline(Module *module, Stage *stage, const EntryList *entries) {
  bool runs_ahead = module->plan->runs_ahead;
  for (int chunk = 0; chunk < module->options.chunks; chunk++) {
    if (runs_ahead || !sends_at_once(entries, PHASE_FORWARD, chunk))
      detach_sends(module, stage, PHASE_FORWARD, chunk);
    if (runs_ahead || !sends_at_once(entries, PHASE_BACKWARD, chunk))
      detach_sends(module, stage, PHASE_BACKWARD, chunk);
  }
  for (int i = 0; i < entries->count; i++)
    if (entries->items[i].kind == PHASE_BACKWARD_RECEIVES)
      detach_receives(module, stage, entries->items[i].chunk);
  int microbatches = module->mesh.size[AXIS_MICRO];
  int ahead[PHASE_KINDS] = {0}; // actions of each kind
  for (int i = 0; i < entries->count; i++)
    ahead[entries->items[i].kind] += entries->items[i].microbatch >= microbatches;

  if (runs_ahead)
    open_step(module, stage, TIMING_FILL);
  for (const TimetableSlot *entry = entries->items; entry < entries->items + entries->count;
       entry++)
    if (entry->microbatch < ahead[entry->kind])
      add_action(module, stage, (Action){entry->kind, entry->microbatch, TIMING_FILL});
  open_step(module, stage, runs_ahead ? TIMING_AHEAD : TIMING_OWN);
  for (const TimetableSlot *entry = entries->items; entry < entries->items + entries->count;
       entry++)
    if (entry->microbatch >= ahead[entry->kind])
      add_action(module, stage,
                 (Action){phase_of(entry->kind, entry->chunk), entry->microbatch % microbatches,
                          entry->microbatch < microbatches ? TIMING_OWN : TIMING_AHEAD});
  add_action(module, stage, (Action){.phase = PHASE_EPILOGUE});
}
