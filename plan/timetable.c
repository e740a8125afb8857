// Builds the pipeline schedules: GPipe, 1F1B, interleaved 1F1B, zero-bubble and 2BW. Each stage
// gets an order of actions: some forward ones to warm up, and then forward and backward in
// alternation. Each action then gets the earliest tick that its dependences allow. 1F1B on two
// stages gives:
//
//   stage 0   F0 F1 .  B0 F2 B1 .  B2
//   stage 1   .  F0 B0 F1 B1 F2 B2 .
#include "plan/timetable.h"

#include <assert.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "plan/plan.h"
#include "support/numbers.h"

// The model chunks of all stages, in the order in which a microbatch visits them, are its virtual
// stages.
typedef struct {
  Schedule schedule;
  int stages, chunks, microbatches;
  bool runs_ahead;
  Arena *arena;
  int *
      starts[2]; // of the backward and the forward actions, by virtual stage and microbatch, from 1
} Timetable;

bool schedule_may_run_ahead(const Module *module) {
  const Options *options = &module->options;
  return options->schedule == SCHEDULE_2BW && options->pp > 1 && options->chunks == 1 &&
         module->mesh.size[AXIS_MICRO] >= options->pp;
}

int max_microbatches(const Options *options) {
  enum { ACTIONS_IN_CHUNK = PHASE_EPILOGUE - PHASE_FORWARD };
  int actions =
      (1 + ACTIONS_IN_CHUNK * options->chunks) * (options->schedule == SCHEDULE_2BW ? 2 : 1);
  return MAX_ACTIONS / actions / options->pp - 1;
}

double idle_microbatches(const Options *options) {
  double later_stages = options->pp - 1;
  if (options->schedule == SCHEDULE_ZERO_BUBBLE)
    return later_stages * (options->chunks > 1 ? 2 : 1) / 3 / options->chunks;
  if (options->schedule == SCHEDULE_2BW && options->chunks == 1)
    return later_stages ? 1.0 / 3 : 0;
  return later_stages / options->chunks;
}

// With few microbatches the pipeline never fills: the first goes all the way through, and the
// others follow it. Zero-bubble takes the weight gradients, a third of the work, off that critical
// path.
double pipeline_seconds(const Options *options, int microbatches, double period, double latency) {
  double full = microbatches * period + idle_microbatches(options) * latency / options->pp;
  if (options->schedule == SCHEDULE_2BW && options->chunks == 1 && microbatches >= options->pp)
    return full;
  double delayed = options->schedule == SCHEDULE_ZERO_BUBBLE && options->chunks == 1 ? 1.0 / 3 : 0;
  double first = latency * (1 - delayed + delayed / options->pp);
  return fmax(full, first + (microbatches - 1) * period * (1 - delayed) / options->chunks);
}

static Timetable new_table(const Module *module, bool runs_ahead, Arena *arena) {
  return (Timetable){.schedule = module->options.schedule,
                     .stages = module->options.pp,
                     .chunks = module->options.chunks,
                     .microbatches = module->mesh.size[AXIS_MICRO] * (runs_ahead ? 2 : 1),
                     .runs_ahead = runs_ahead,
                     .arena = arena};
}

// Microbatches go through the chunks in groups. A group has one for each stage at the least, so
// that its first is back at stage 0 by the time that its last has left.
static int group_count(const Timetable *table) {
  return table->schedule == SCHEDULE_GPIPE ? 1 : (int)max(table->microbatches / table->stages, 1);
}

// The action of that kind that a stage takes after `taken` others.
static TimetableSlot nth_action(const Timetable *table, PhaseKind kind, int taken) {
  int groups = group_count(table), size = table->microbatches / groups;
  int in_larger_groups = table->microbatches % groups * (size + 1), first = 0;
  if (taken < in_larger_groups * table->chunks)
    size++;
  else
    first = in_larger_groups;
  taken -= first * table->chunks;
  int visit = taken / size % table->chunks;
  return (TimetableSlot){.kind = kind,
                         .chunk = kind == PHASE_FORWARD ? visit : table->chunks - 1 - visit,
                         .microbatch =
                             first + taken / (size * table->chunks) * size + taken % size};
}

// With chunks the stages form a ring, and one that waits holds up all. So all take their forward
// actions at the same ticks, and their backward actions too, which needs twice the lead on each
// other.
static bool in_lockstep(const Timetable *table) {
  return table->chunks > 1 && table->schedule != SCHEDULE_GPIPE;
}

// In lockstep, a round has a tick for each kind of action.
static int ticks_in_round(const Timetable *table) {
  return table->schedule == SCHEDULE_ZERO_BUBBLE ? 3 : 2;
}

// How many forward actions a stage takes before forward and backward actions alternate.
static int warm_up_actions(const Timetable *table, int stage) {
  int actions = table->microbatches * table->chunks, later_stages = table->stages - 1 - stage;
  if (table->schedule == SCHEDULE_GPIPE)
    return actions;
  int64_t group = divide_up(table->microbatches, group_count(table));
  return (int)min(actions, (table->chunks - 1) * group + later_stages * (1 + in_lockstep(table)));
}

// Under zero-bubble, stage s would idle for s actions at the end, so its weight gradients lag by s.
static EntryList order_actions(const Timetable *table, int stage) {
  int actions = table->microbatches * table->chunks, warm_up = warm_up_actions(table, stage);
  const struct {
    PhaseKind kind;
    int lag;
  } round[] = {{PHASE_FORWARD, 0}, {PHASE_BACKWARD, warm_up}, {PHASE_WEIGHTS, warm_up + stage}};
  int kinds = ticks_in_round(table);
  EntryList order = {0};
  for (int i = 0; i < actions + round[kinds - 1].lag; i++)
    for (int k = 0; k < kinds; k++)
      if (i >= round[k].lag && i - round[k].lag < actions)
        LIST_PUSH(table->arena, order, nth_action(table, round[k].kind, i - round[k].lag));
  return order;
}

// Lengths matter only to where a step that runs ahead is cut off.
static int ticks_taken(const Timetable *table, PhaseKind kind) {
  return table->runs_ahead && kind == PHASE_BACKWARD ? 2 : 1;
}

// Of the same action `distance` virtual stages further along its way. NULL beyond either end.
static int *start_along(const Timetable *table, const TimetableSlot *action, int stage,
                        int distance) {
  bool forward = action->kind == PHASE_FORWARD;
  int virtual_stage = action->chunk * table->stages + stage + (forward ? distance : -distance);
  if (action->kind == PHASE_WEIGHTS || virtual_stage < 0 ||
      virtual_stage >= table->stages * table->chunks)
    return NULL;
  return &table->starts[forward]
                       [(size_t)virtual_stage * (size_t)table->microbatches + action->microbatch];
}

// False if the action needs one that has no tick yet.
static bool set_tick(const Timetable *table, TimetableSlot *action, int stage, int free_from) {
  const int *source = start_along(table, action, stage, -1);
  if (source && !*source)
    return false;
  action->tick = (int)max(free_from, source ? *source + ticks_taken(table, action->kind) : 0);
  int phase = action->kind == PHASE_FORWARD ? 0 : action->kind == PHASE_BACKWARD ? 1 : 2;
  while (in_lockstep(table) && (action->tick - 1) % ticks_in_round(table) != phase)
    action->tick++;
  if (action->kind != PHASE_WEIGHTS)
    *start_along(table, action, stage, 0) = action->tick;
  return true;
}

// Each action starts as soon as its stage is free and the action that feeds it has ended.
static void set_ticks(const Timetable *table, EntryList *lists) {
  int *next = ARENA_ARRAY(table->arena, int, table->stages);
  int *last_end = ARENA_ARRAY(table->arena, int, table->stages);
  for (bool moved = true; moved;) {
    moved = false;
    for (int stage = 0; stage < table->stages; stage++) {
      for (; next[stage] < lists[stage].count; next[stage]++, moved = true) {
        TimetableSlot *action = &lists[stage].items[next[stage]];
        assert(action);
        if (!set_tick(table, action, stage, (int)max(last_end[stage], 1)))
          break;
        last_end[stage] = action->tick + ticks_taken(table, action->kind);
      }
    }
  }
  for (int stage = 0; stage < table->stages; stage++)
    assert(next[stage] == lists[stage].count);
}

// The transfers of a tick join the receives of its action, and those between two stages match in
// order.
static int by_tick(const void *left, const void *right) {
  static const int earliness[PHASE_KINDS] = {
      [PHASE_BACKWARD_SENDS] = 3, [PHASE_FORWARD_SENDS] = 2, [PHASE_BACKWARD_RECEIVES] = 1};
  const TimetableSlot *a = left, *b = right;
  return a->tick != b->tick ? a->tick - b->tick : earliness[b->kind] - earliness[a->kind];
}

// Stages in lockstep have one send/receive group a round, so that a long action and a short one can
// even out.
static int transfer_group_before(const Timetable *table, int tick) {
  return in_lockstep(table) ? tick - (tick - 1) % ticks_in_round(table) : tick;
}

static void add_transfers(const Timetable *table, EntryList *list, int stage) {
  for (int i = 0, count = list->count; i < count; i++) {
    TimetableSlot action = list->items[i];
    const int *needed = start_along(table, &action, stage, 1);
    if (needed)
      LIST_PUSH(table->arena, *list,
                (TimetableSlot){sends_of(action.kind), action.chunk, action.microbatch,
                                transfer_group_before(table, *needed)});
    if (transfer_group_before(table, action.tick) < action.tick &&
        start_along(table, &action, stage, -1))
      LIST_PUSH(table->arena, *list,
                (TimetableSlot){PHASE_BACKWARD_RECEIVES, action.chunk, action.microbatch,
                                transfer_group_before(table, action.tick)});
  }
  assert(list->items);
  qsort(list->items, (size_t)list->count, sizeof *list->items, by_tick);
}

EntryList *timetable_make(const Module *module, bool runs_ahead, Arena *arena) {
  Timetable table = new_table(module, runs_ahead, arena);
  size_t actions = (size_t)table.stages * (size_t)table.chunks * (size_t)table.microbatches;
  for (int i = 0; i < COUNT_OF(table.starts); i++)
    table.starts[i] = ARENA_ARRAY(arena, int, actions);
  EntryList *lists = ARENA_ARRAY(arena, EntryList, table.stages);
  for (int stage = 0; stage < table.stages; stage++)
    lists[stage] = order_actions(&table, stage);
  set_ticks(&table, lists);
  TimetableSlot last = {.kind = PHASE_BACKWARD, .microbatch = module->mesh.size[AXIS_MICRO] - 1};
  int end =
      runs_ahead ? *start_along(&table, &last, 0, 0) + ticks_taken(&table, last.kind) : INT_MAX;
  for (int stage = 0; stage < table.stages; stage++) {
    EntryList *list = &lists[stage];
    add_transfers(&table, list, stage);
    while (list->items[list->count - 1].tick >= end)
      list->count--;
  }
  return lists;
}

int microbatches_between(const Module *module, int stage, int chunk, PhaseKind from, PhaseKind to) {
  Arena arena = {0};
  Timetable table = new_table(module, false, &arena);
  EntryList order = order_actions(&table, stage);
  int now = 0, maximum = 0;
  for (const TimetableSlot *action = order.items; action < order.items + order.count; action++) {
    if (action->chunk == chunk)
      now += (action->kind == from) - (action->kind == to);
    maximum = (int)max(maximum, now);
  }
  arena_free(&arena);
  return now ? 0 : maximum;
}

enum { MAX_TICKS_SHOWN = 96 };

typedef const char *Row[MAX_TICKS_SHOWN];

// Returns whether the row was cut short.
static bool fill_row(const Module *module, const Timetable *table, const EntryList *list, Row row) {
  int microbatches = module->mesh.size[AXIS_MICRO];
  for (const TimetableSlot *action = list->items; action < list->items + list->count; action++) {
    if (phase_is_transfers(action->kind))
      continue;
    if (action->tick + 1 >= MAX_TICKS_SHOWN)
      return true;
    const char *letter = action->kind == PHASE_FORWARD    ? "F"
                         : action->kind == PHASE_BACKWARD ? "B"
                                                          : "W";
    const char *suffix = action->microbatch >= microbatches ? "'" : "";
    if (table->chunks > 1)
      suffix = arena_printf(table->arena, ".%d", action->chunk);
    row[action->tick] =
        arena_printf(table->arena, "%s%d%s", letter, action->microbatch % microbatches, suffix);
    if (ticks_taken(table, action->kind) > 1)
      row[action->tick + 1] = "-";
  }
  return false;
}

void timetable_print(const Module *module, bool runs_ahead, FILE *out) {
  Arena arena = {0};
  Timetable table = new_table(module, runs_ahead, &arena);
  const EntryList *lists = timetable_make(module, runs_ahead, &arena);
  Row *rows = ARENA_ARRAY(&arena, Row, table.stages);
  int widths[MAX_TICKS_SHOWN] = {0}; // 0 where every stage is idle
  bool goes_on = false;
  for (int stage = 0; stage < table.stages; stage++) {
    goes_on |= fill_row(module, &table, &lists[stage], rows[stage]);
    for (int tick = 0; tick < MAX_TICKS_SHOWN; tick++)
      if (rows[stage][tick])
        widths[tick] = (int)max(widths[tick], (int64_t)strlen(rows[stage][tick]));
  }
  for (int stage = 0; stage < table.stages; stage++) {
    fprintf(out, "# stage %-2d", stage);
    for (int tick = 0, owed = 0; tick < MAX_TICKS_SHOWN; tick++)
      if (widths[tick])
        owed += widths[tick] + 1 -
                fprintf(out, " %*s%s", owed, "", rows[stage][tick] ? rows[stage][tick] : ".");
    fputs(goes_on ? " ...\n" : "\n", out);
  }
  arena_free(&arena);
}
