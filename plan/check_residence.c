// Checks offloading: the rules for buffers in host memory. Only copies and generated kernels can
// reach one. Libraries, and kernels that scatter or scan, need a staging buffer.
#include "plan/checks.h"

static bool check_staged(Checker *checker, const Stage *stage, const Task *task) {
  for (int i = 0; i < task->staged.count; i++) {
    int number = task->staged.items[i];
    const Buffer *buffer = number < stage->buffers.count ? &stage->buffers.items[number] : NULL;
    if (!buffer || !buffer->is_staging)
      return plan_fault(checker, "there is no staging buffer %d", number);
    const Buffer *home = checker->buffers[buffer->owner->id];
    if (!home || !home->on_host || task->nodes.count > 1 ||
        (task_is_copy(task) && task->nodes.items[0] != buffer->owner))
      return plan_fault(checker, "%s cannot use the staging buffer %d",
                        checked_name(checker, task->nodes.items[0]), number);
  }
  return !task->starts_sum ||
         (task->kind == TASK_FETCH && task->nodes.items[0]->op == OP_ACCUMULATE) ||
         plan_fault(checker, "only the fetch of a sum can give zeros");
}

static bool check_reach(Checker *checker, const Stage *stage, const Task *task) {
  if (task_reaches_host(checker->module, task))
    return true;
  AccessList accesses = task_accesses(checker->module, checker->storage, task, &checker->arena);
  for (int i = 0; i < accesses.count; i++)
    if (task_buffer(stage, task, checker->buffers[accesses.items[i].owner->id])->on_host)
      return plan_fault(checker, "%s is on the host, where the task of %s cannot reach it",
                        checked_name(checker, accesses.items[i].owner),
                        checked_name(checker, task->nodes.items[0]));
  return true;
}

bool check_residence(Checker *checker) {
  const Stage *stage = &checker->module->plan->stages[checker->stage];
  bool uses_host = false;
  for (int i = 0; i < stage->buffers.count; i++) {
    const Buffer *buffer = &stage->buffers.items[i];
    uses_host |= buffer->on_host;
    if (buffer->on_host && buffer->owner->op == OP_REPORT)
      return plan_fault(checker, "the report %s is on the host",
                        checked_name(checker, buffer->owner));
  }
  for (Phase phase = 0; phase < stage->phase_count; phase++) {
    for (int i = 0; i < stage->phases[phase].count; i++) {
      const Task *task = &stage->phases[phase].items[i];
      if (!check_staged(checker, stage, task) || (uses_host && !check_reach(checker, stage, task)))
        return false;
    }
  }
  return true;
}
