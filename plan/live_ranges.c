// Liveness across microbatches: how many copies (slots) of each activation a stage's timeline needs
// at once. For the timeline F0 F1 B0 F2 B1 B2, a value that the forward phase makes and the
// backward phase reads needs two.
#include "plan/plan.h"
#include "support/numbers.h"

// The live range from each microbatch's action of phase `first` to its action of `last`.
static LiveRange measure(const Stage *stage, const ActionList *run, Phase first, Phase last) {
  LiveRange range = {.slots = 1};
  int from = phase_place(stage, first), to = phase_place(stage, last), waiting = 0;
  for (const Action *action = run->items; action < run->items + run->count; action++) {
    waiting += (action->phase == first) - (action->phase == last);
    int place = phase_place(stage, action->phase);
    range.slots = (int)max(range.slots, waiting);
    range.interrupted |= waiting > 1 || (waiting && (place < from || place > to));
  }
  return range;
}

typedef struct {
  const Module *module;
  const Storage *storage;
  Arena scratch;
  LiveRange *live_ranges; // by the owner's id
  Phase *made_in;         // likewise; PHASE_INIT until it is made
  bool *passed_on;        // likewise: sent from the buffer that it was received into
} Survey;

static void survey_stage(Survey *survey, const Stage *stage) {
  ActionList run = stage_run(survey->module, stage, &survey->scratch);
  for (int place = 0; place < stage_places(stage); place++) {
    Phase phase = phase_at(stage, place);
    const TaskList *tasks = &stage->phases[phase];
    LiveRange *since = ARENA_ARRAY(&survey->scratch, LiveRange, stage->phase_count);
    for (int i = 0; phase_in_body(phase) && i < tasks->count; i++) {
      const Task *task = &tasks->items[i];
      AccessList accesses = task_accesses(survey->module, survey->storage, task, &survey->scratch);
      for (int j = 0; j < accesses.count; j++) {
        const Node *owner = accesses.items[j].owner;
        if (!is_microbatch_value(owner))
          continue;
        Phase *first = &survey->made_in[owner->id];
        *first = *first ? *first : phase;
        if (!since[*first].slots)
          since[*first] = measure(stage, &run, *first, phase);
        LiveRange *range = &survey->live_ranges[owner->id];
        range->slots = (int)max(range->slots, since[*first].slots);
        range->interrupted |= since[*first].interrupted || task_is_transfer(task);
        survey->passed_on[owner->id] |= task->kind == TASK_SEND && owner->op == OP_RECEIVE;
      }
    }
  }
}

const LiveRange *plan_live_ranges(const Module *module, const Storage *storage, Arena *arena) {
  Survey survey = {module, storage, .live_ranges = ARENA_ARRAY(arena, LiveRange, module->id_limit)};
  survey.made_in = ARENA_ARRAY(&survey.scratch, Phase, module->id_limit);
  survey.passed_on = ARENA_ARRAY(&survey.scratch, bool, module->id_limit);
  for (int s = 0; s < module->plan->stage_count; s++)
    survey_stage(&survey, &module->plan->stages[s]);
  // Such a value is still on its way out while the next one comes in.
  for (int id = 0; id < module->id_limit; id++)
    if (module->plan->runs_ahead || survey.live_ranges[id].slots < module->mesh.size[AXIS_MICRO])
      survey.live_ranges[id].slots += survey.passed_on[id];
  arena_free(&survey.scratch);
  return survey.live_ranges;
}
