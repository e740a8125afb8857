// The `memory` pass: static memory planning. Every buffer gets an offset in its stage's arena, and
// buffers whose live ranges do not overlap may share memory.
//
// Parameters and state come first, then the workspace, then what lasts for a step. The rest is
// packed by live range, on a line of time that holds each phase once, in order. A value that must
// outlast other microbatches' actions lives for the whole of the body, or of the step if the
// pipeline stays full between steps. The host's arena is laid out in the same way, and has no
// workspace.
#include "passes/memory/memory.h"

#include "passes/passes.h"
#include "plan/plan.h"

typedef struct {
  const Module *module;
  const Storage *storage;
  const bool *persistent;
  const LiveRange *live_ranges;
  const Buffer **buffers; // by the owner's id
  Lifetime *lifetimes;    // for the stage's buffers; `last` is 0 until the first access
  Arena arena;
} Planner;

static void keep(Planner *planner, ptrdiff_t buffer, int first, int last) {
  Lifetime *lifetime = &planner->lifetimes[buffer];
  if (!lifetime->last || first < lifetime->first)
    lifetime->first = first;
  if (last > lifetime->last)
    lifetime->last = last;
}

// For one microbatch. Fills in the moment at which each phase starts, and returns that after the
// last.
static int find_uses(Planner *planner, const Stage *stage, int *starts) {
  int now = 1;
  for (int place = 0; place < stage_places(stage); place++) {
    Phase phase = phase_at(stage, place);
    const TaskList *tasks = &stage->phases[phase];
    starts[phase] = now;
    const int *endings = find_endings(stage, tasks, &planner->arena);
    for (int i = 0; i < tasks->count; i++) {
      const Task *task = &tasks->items[i];
      AccessList accesses = task_accesses(planner->module, planner->storage, task, &planner->arena);
      for (int j = 0; j < accesses.count; j++) {
        const Buffer *home = planner->buffers[accesses.items[j].owner->id];
        keep(planner, task_buffer(stage, task, home) - stage->buffers.items, now + i,
             now + endings[i]);
        // What passes from one chunk's first action to another's outlasts other microbatches'
        // actions.
        if (task->first_microbatch_only &&
            planner->lifetimes[home - stage->buffers.items].first < now)
          keep(planner, home - stage->buffers.items, starts[PHASE_FORWARD], now);
        if (task_is_copy(task))
          keep(planner, home - stage->buffers.items, now + i, now + endings[i]);
      }
    }
    now += tasks->count;
  }
  return now;
}

// Returns the moment after the last.
static int find_lifetimes(Planner *planner, const Stage *stage) {
  int *starts = ARENA_ARRAY(&planner->arena, int, stage->phase_count);
  int now = find_uses(planner, stage, starts);
  bool runs_ahead = planner->module->plan->runs_ahead;
  for (int i = 0; i < stage->buffers.count; i++) {
    const Buffer *buffer = &stage->buffers.items[i];
    if (!buffer->is_staging && planner->live_ranges[buffer->owner->id].interrupted)
      keep(planner, i, starts[runs_ahead ? PHASE_ZERO : PHASE_FORWARD],
           runs_ahead ? now : starts[PHASE_EPILOGUE] - 1);
  }
  return now;
}

static bool is_packed(const Planner *planner, const Buffer *buffer) {
  return buffer->is_staging || !planner->persistent[buffer->owner->id];
}

// Returns the offset.
static int64_t place_next(const Module *module, Stage *stage, const Buffer *buffer, int64_t *used) {
  int64_t *end = buffer->on_host ? &stage->host_bytes : used, offset = *end;
  *end = add_bytes(offset, buffer_bytes(module, buffer));
  return offset;
}

// Places what all entry points share, and returns where that ends.
static int64_t place_front(const Module *module, Stage *stage, int number) {
  int64_t used = 0;
  for (int i = 0; i < stage->buffers.count; i++) {
    Buffer *buffer = &stage->buffers.items[i];
    if (buffer_lasts(buffer))
      buffer->offset = place_next(module, stage, buffer, &used);
  }
  stage->workspace_offset = used;
  stage->workspace_bytes = align_bytes(stage_workspace_bytes(module, number));
  return add_bytes(used, stage->workspace_bytes);
}

// Packs one arena's remaining buffers from `start` on, and returns where they end.
static int64_t pack_rest(Planner *planner, Stage *stage, bool on_host, int64_t start,
                         int step_end) {
  LIST(Buffer *) buffers = {0};
  LIST(Lifetime) lifetimes = {0};
  for (int i = 0; i < stage->buffers.count; i++) {
    Buffer *buffer = &stage->buffers.items[i];
    if (!is_packed(planner, buffer) || buffer->on_host != on_host)
      continue;
    Lifetime lifetime = planner->lifetimes[i];
    lifetime.bytes = buffer_bytes(planner->module, buffer);
    lifetime.last = buffer->owner->op == OP_REPORT ? step_end : lifetime.last;
    LIST_PUSH(&planner->arena, buffers, buffer);
    LIST_PUSH(&planner->arena, lifetimes, lifetime);
  }
  int64_t packed = pack_lifetimes(lifetimes.items, lifetimes.count, step_end + 1);
  for (int i = 0; i < buffers.count; i++)
    buffers.items[i]->offset = add_bytes(start, lifetimes.items[i].offset);
  return add_bytes(start, packed);
}

static void place_stage(Planner *planner, Stage *stage, int number) {
  const Module *module = planner->module;
  planner->lifetimes = ARENA_ARRAY(&planner->arena, Lifetime, stage->buffers.count);
  int step_end = find_lifetimes(planner, stage);

  int64_t used = place_front(module, stage, number);
  for (int i = 0; i < stage->buffers.count; i++) {
    Buffer *buffer = &stage->buffers.items[i];
    if (!buffer_lasts(buffer) && !is_packed(planner, buffer))
      buffer->offset = place_next(module, stage, buffer, &used);
  }
  for (int i = 0; i < stage->buffers.count; i++)
    if (stage->buffers.items[i].double_buffered)
      stage->buffers.items[i].second_offset =
          place_next(module, stage, &stage->buffers.items[i], &used);
  stage->arena_bytes = pack_rest(planner, stage, false, used, step_end);
  stage->host_bytes = pack_rest(planner, stage, true, stage->host_bytes, step_end);
}

static Planner start_planner(const Module *module) {
  Planner planner = {.module = module};
  planner.storage = module_storage(module, &planner.arena);
  planner.persistent = find_persistent(module, planner.storage, &planner.arena);
  planner.live_ranges = plan_live_ranges(module, planner.storage, &planner.arena);
  planner.buffers = plan_buffers(module, &planner.arena);
  return planner;
}

const StageUses *plan_uses(const Module *module, Arena *arena) {
  Planner planner = start_planner(module);
  StageUses *all = ARENA_ARRAY(arena, StageUses, module->plan->stage_count);
  for (int s = 0; s < module->plan->stage_count; s++) {
    const Stage *stage = &module->plan->stages[s];
    int *starts = ARENA_ARRAY(arena, int, stage->phase_count);
    planner.lifetimes = ARENA_ARRAY(arena, Lifetime, stage->buffers.count);
    all[s] = (StageUses){planner.lifetimes, starts, find_uses(&planner, stage, starts)};
    for (int i = 0; i < stage->buffers.count; i++)
      if (is_packed(&planner, &stage->buffers.items[i]))
        planner.lifetimes[i].bytes = slot_bytes(module, stage->buffers.items[i].owner);
  }
  arena_free(&planner.arena);
  return all;
}

bool pass_memory(Module *module, FILE *errors) {
  (void)errors; // whether the plan fits is for the driver to say
  Planner planner = start_planner(module);
  for (int s = 0; s < module->plan->stage_count; s++)
    place_stage(&planner, &module->plan->stages[s], s);
  module->form = FORM_PLACED;
  arena_free(&planner.arena);
  return true;
}
