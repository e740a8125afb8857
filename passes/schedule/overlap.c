// Overlaps communication with computation, by reordering a phase's tasks. It starts collectives
// early, moves a weight gradient's matmul behind a collective that nothing else hides, puts off
// adding up reduce-scattered gradients, and prefetches ZeRO's all-gathers of weights:
//
//   gather w1, matmul 1, gather w2, matmul 2   becomes   gather w1, gather w2, matmul 1, matmul 2
//
// The rules count bytes and matmuls, and need to know nothing of the hardware.
#include <string.h>

#include "ir/analysis.h"
#include "passes/schedule/schedule.h"
#include "support/numbers.h"

// In tasks: how far one is moved to meet a collective, which bounds the time and the memory taken.
enum { FARTHEST = 16 };

static bool conflict(const AccessList *a, const AccessList *b) {
  for (int i = 0; i < a->count; i++)
    for (int j = 0; j < b->count; j++)
      if (a->items[i].owner == b->items[j].owner && (a->items[i].writes || b->items[j].writes))
        return true;
  return false;
}

static bool is_heavy(const Task *task) {
  return node_is_heavy(task->nodes.items[0]);
}

bool moves_weights(const Module *module, const Task *task, Op op) {
  const Node *node = task->nodes.items[0];
  return node->op == op && node->attr->axes & ZERO_AXES && !node_has(node, module->batch) &&
         !task_uses_workspace(module, task);
}

static bool moves_activations(const Module *module, const Task *task) {
  return task->kind == TASK_COLLECTIVE && node_has(task->nodes.items[0], module->batch);
}

bool may_overlap(const Module *module, const Task *collective) {
  return module->options.overlap >=
         (moves_activations(module, collective) ? OVERLAP_BACKWARD : OVERLAP_WEIGHTS);
}

static void move_task(TaskList *tasks, int from, int to) {
  Task task = tasks->items[from];
  int low = (int)min(from, to);
  memmove(&tasks->items[low + (to < from)], &tasks->items[low + (to > from)],
          sizeof task * (size_t)(from + to - 2 * low));
  tasks->items[to] = task;
}

// A collective's result takes memory from the moment that it starts, so it passes one matmul at
// the most.
static int earliest_place(Scheduler *scheduler, const TaskList *tasks, int index) {
  AccessList accesses = scheduled_accesses(scheduler, &tasks->items[index]);
  int place = index;
  for (int i = index - 1; i >= 0 && i >= index - FARTHEST; i--) {
    const Task *task = &tasks->items[i];
    AccessList others = scheduled_accesses(scheduler, task);
    if (task_is_transfer(task) || conflict(&accesses, &others))
      break;
    if (task->stream == STREAM_COMPUTE)
      place = i;
    if (is_heavy(task))
      break;
  }
  return place;
}

static void start_collectives_early(Scheduler *scheduler, TaskList *tasks) {
  for (int i = 0; i < tasks->count; i++) {
    const Task *task = &tasks->items[i];
    if (task->kind == TASK_COLLECTIVE && !task_uses_workspace(scheduler->module, task) &&
        may_overlap(scheduler->module, task) &&
        !moves_weights(scheduler->module, task, OP_ALL_GATHER))
      move_task(tasks, i, earliest_place(scheduler, tasks, i));
  }
}

// The first task from `from` on, and before `end`, that the task at `index` cannot pass.
static int next_conflict(Scheduler *scheduler, const TaskList *tasks, int index, int from,
                         int end) {
  AccessList accesses = scheduled_accesses(scheduler, &tasks->items[index]);
  for (; from < end; from++) {
    AccessList others = scheduled_accesses(scheduler, &tasks->items[from]);
    if (task_is_transfer(&tasks->items[from]) || conflict(&accesses, &others))
      break;
  }
  return from;
}

// Nothing in the action waits for such a kernel. Tiles exist so that their whole is never held.
static bool can_be_put_off(Scheduler *scheduler, const Task *task) {
  AccessList accesses = scheduled_accesses(scheduler, task);
  for (const Access *access = accesses.items; access < accesses.items + accesses.count; access++)
    if ((access->writes && access->owner->op != OP_ACCUMULATE) || access->owner->type->tile.dim)
      return false;
  return task->kind == TASK_KERNEL;
}

// A collective with no matmul between it and its first user gets a weight gradient from before it,
// if one is there that hides no other collective.
static void cover_with_weight_gradients(Scheduler *scheduler, TaskList *tasks) {
  int spare = -1, covers = -1;
  for (int i = 0; i < tasks->count; i++) {
    const Task *task = &tasks->items[i];
    if (is_heavy(task) && i != covers && can_be_put_off(scheduler, task))
      spare = i;
    if (!moves_activations(scheduler->module, task) ||
        task_uses_workspace(scheduler->module, task) || !may_overlap(scheduler->module, task))
      continue;
    int user = next_conflict(scheduler, tasks, i, i + 1, (int)min(i + FARTHEST, tasks->count));
    covers = i + 1;
    while (covers < user && !is_heavy(&tasks->items[covers]))
      covers++;
    if (covers < user)
      continue;
    covers = -1;
    if (spare >= 0 && i - spare <= FARTHEST &&
        next_conflict(scheduler, tasks, spare, spare + 1, i + 1) > i)
      move_task(tasks, spare, i);
    spare = -1;
  }
}

// Puts each task before the one that is now at its place. Collectives that meet there keep their
// order.
static void move_to_places(Scheduler *scheduler, TaskList *tasks, const int *places) {
  TaskList *arrivals = ARENA_ARRAY(&scheduler->scratch, TaskList, tasks->count + 1), moved = {0};
  for (int i = 0; i < tasks->count; i++)
    if (places[i] != i || tasks->items[i].kind == TASK_COLLECTIVE)
      LIST_PUSH(&scheduler->scratch, arrivals[places[i]], tasks->items[i]);
  for (int i = 0; i < tasks->count; i++)
    if (places[i] == i && tasks->items[i].kind != TASK_COLLECTIVE)
      LIST_PUSH(&scheduler->scratch, arrivals[i], tasks->items[i]);
  for (int place = 0; place <= tasks->count; place++)
    for (int i = 0; i < arrivals[place].count; i++)
      LIST_PUSH(&scheduler->module->arena, moved, arrivals[place].items[i]);
  *tasks = moved;
}

// A gather of weights, or a scatter of their gradient.
typedef struct {
  int index;
  int packer;   // the kernel that makes its operand, if that needs nothing of the action; else -1
  int earliest; // the place where the two can start
  int matmuls;  // before it in the action
  double bytes;
} Shipment;

typedef LIST(Shipment) ShipmentList;

static ShipmentList list_shipments(Scheduler *scheduler, const TaskList *tasks, Op op) {
  ShipmentList shipments = {0};
  int *ready = ARENA_ARRAY(&scheduler->scratch, int, tasks->count); // after its operands are made
  for (int i = 0, opening = 0, matmuls = 0; i < tasks->count; i++) {
    const Task *task = &tasks->items[i];
    matmuls += is_heavy(task);
    // What the first matmul waits for anyway must not queue behind weights that are needed later.
    if (task->kind == TASK_RECEIVE)
      opening++;
    else if (!matmuls && moves_activations(scheduler->module, task))
      opening = i + 1;
    AccessList accesses = scheduled_accesses(scheduler, task);
    for (int j = 0; j < accesses.count; j++) {
      int *made = &scheduler->last_write[accesses.items[j].owner->id];
      ready[i] = (int)max(ready[i], *made);
      *made = accesses.items[j].writes ? i + 1 : *made;
    }
    if (!moves_weights(scheduler->module, task, op))
      continue;
    int maker = ready[i] - 1;
    bool packs = maker >= 0 && tasks->items[maker].kind == TASK_KERNEL && !ready[maker];
    double bytes = (double)type_bytes(&scheduler->module->mesh, task->nodes.items[0]->type);
    LIST_PUSH(
        &scheduler->scratch, shipments,
        (Shipment){i, packs ? maker : -1, (int)max(packs ? 0 : ready[i], opening), matmuls, bytes});
  }
  forget_accesses(scheduler, tasks);
  return shipments;
}

static int *present_places(Scheduler *scheduler, const TaskList *tasks) {
  int *places = ARENA_ARRAY(&scheduler->scratch, int, tasks->count);
  for (int i = 0; i < tasks->count; i++)
    places[i] = i;
  return places;
}

// Collectives of activations queue behind a gather of weights, and computation waits for them at
// once. So on its way up to the place `wanted`, a gather passes at most MAX_PASSED.
static int place_among_activations(const Module *module, const TaskList *tasks, int from,
                                   int wanted) {
  enum { MAX_PASSED = 2 };
  for (int passed = 0; from > wanted; from--) {
    passed += moves_activations(module, &tasks->items[from - 1]);
    if (passed > MAX_PASSED)
      break;
  }
  return from;
}

// A matmul takes time in proportion to its weights, as their gather does. So a gather starts where
// the weights of earlier matmuls add up to twice those of its own. That is why a ZeRO 3 rank holds
// about three times its largest weight.
static int lead_place(const ShipmentList *gathers, int index) {
  enum { LEAD = 2 };
  double owed = 0;
  for (int i = index; i >= 0; i--) {
    const Shipment *other = &gathers->items[i];
    owed += other->matmuls == gathers->items[index].matmuls ? LEAD * other->bytes : -other->bytes;
    if (owed <= 0 || index - i == FARTHEST)
      return other->index;
  }
  return 0;
}

// Gathers keep their order.
static void prefetch_weights(Scheduler *scheduler, TaskList *tasks) {
  ShipmentList gathers = list_shipments(scheduler, tasks, OP_ALL_GATHER);
  int *places = present_places(scheduler, tasks), limit = tasks->count;
  for (int i = gathers.count - 1; i >= 0; i--) {
    const Shipment *gather = &gathers.items[i];
    limit = (int)min(limit, place_among_activations(scheduler->module, tasks, gather->index,
                                                    lead_place(&gathers, i)));
    int place = (int)max(limit, gather->earliest);
    places[gather->index] = place + (place == gather->packer);
    if (gather->packer >= 0)
      places[gather->packer] = (int)min(place, places[gather->packer]);
  }
  move_to_places(scheduler, tasks, places);
}

// The sum of a scattered gradient waits until as many bytes of later ones have been computed.
static void put_off_sums(Scheduler *scheduler, TaskList *tasks) {
  ShipmentList scatters = list_shipments(scheduler, tasks, OP_REDUCE_SCATTER);
  int *places = present_places(scheduler, tasks);
  for (int i = 0; i < scatters.count; i++) {
    int index = scatters.items[i].index, j = i;
    double passed = 0;
    while (passed < scatters.items[i].bytes && j + 1 < scatters.count && j - i < FARTHEST)
      passed += scatters.items[++j].bytes;
    bool ends_action = j + 1 == scatters.count && passed < scatters.items[i].bytes;
    int end = ends_action ? tasks->count : scatters.items[j].index + 1;
    int sum = next_conflict(scheduler, tasks, index, index + 1, end);
    if (sum < end && can_be_put_off(scheduler, &tasks->items[sum]))
      places[sum] = next_conflict(scheduler, tasks, sum, sum + 1, end);
  }
  move_to_places(scheduler, tasks, places);
}

void overlap_collectives(Scheduler *scheduler, TaskList *tasks) {
  start_collectives_early(scheduler, tasks);
  cover_with_weight_gradients(scheduler, tasks);
  put_off_sums(scheduler, tasks);
  prefetch_weights(scheduler, tasks);
}
