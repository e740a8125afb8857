// Checks that the members of a multi-tensor kernel are independent, since they run in any order, or
// all at once.
#include "plan/checks.h"

typedef struct {
  const Node *user; // the first kernel to use the buffer
  bool is_shared, is_read, is_written, is_written_whole;
} Use;

static bool check_member(Checker *checker, Table *uses, Node *first) {
  if (node_is_heavy(first))
    return plan_fault(checker, "%s cannot share its task", checked_name(checker, first));
  const Task alone = {.kind = TASK_KERNEL, .nodes = {.items = &first, .count = 1}};
  AccessList accesses = task_accesses(checker->module, checker->storage, &alone, uses->arena);
  for (const Access *access = accesses.items; access < accesses.items + accesses.count; access++) {
    void **slot = table_slot(uses, &access->owner->id, sizeof access->owner->id);
    Use *use = *slot = *slot ? *slot : ARENA_NEW(uses->arena, Use);
    use->user = use->user ? use->user : first;
    use->is_shared |= use->user != first;
    use->is_read |= !access->writes;
    use->is_written |= access->writes;
    use->is_written_whole |= access->writes && access->value->op != OP_UPDATE;
    if (use->is_shared && (use->is_written_whole || (use->is_written && use->is_read)))
      return plan_fault(checker, "the kernels of one task depend on each other through %s",
                        checked_name(checker, access->owner));
  }
  return true;
}

bool check_multi_tensor(Checker *checker, const Stage *stage, const Task *task) {
  Table uses = {.arena = &checker->arena};
  int64_t workspace = 0;
  for (int i = 0; i < task->nodes.count; i++) {
    if (!check_member(checker, &uses, task->nodes.items[i]))
      return false;
    workspace += kernel_workspace_bytes(checker->module, task->nodes.items[i]->id);
  }
  return !stage_is_placed(checker->module, stage) || workspace <= stage->workspace_bytes ||
         plan_fault(checker, "the workspace is too small for the kernels of one task");
}
