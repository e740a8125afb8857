// Gradient bucketing, as in PyTorch's DDP: merges the gradients' all-reduces into buckets, and
// overlaps those with the last microbatch's backward pass.
//
// Gradients with the same axes and dtype merge. A bucket closes on reaching bucket_bytes, and
// starts when its last gradient is complete. A reduce-scatter's result is the rank's own block of
// the sum and takes no memory; one that takes only a part of a sum gets a buffer.
#include "passes/schedule/schedule.h"

// Large enough that a link's latency does not count, and small enough to start early.
static const int64_t bucket_bytes = 25000000;

// A place is a number of the backward action's tasks: those that come before it.
typedef struct {
  Task task;
  int64_t bytes;
  int place;
} Bucket;

typedef LIST(Bucket) BucketList;

// Whether the task reduces a sum over the body, before anything else reads it. An all-reduce must
// take the whole of it, to join its neighbours.
static bool can_move(const Scheduler *scheduler, const Task *task) {
  const Node *node = task->nodes.items[0];
  if ((node->op != OP_ALL_REDUCE && node->op != OP_REDUCE_SCATTER) ||
      task_uses_workspace(scheduler->module, task))
    return false;
  const Node *owner = scheduler->storage[node->operands[0]->id].owner;
  const Mesh *mesh = &scheduler->module->mesh;
  return owner->op == OP_ACCUMULATE && owner->region != REGION_COUNT &&
         (node->op == OP_REDUCE_SCATTER ||
          type_elements(mesh, owner->type) == type_elements(mesh, node->type)) &&
         !scheduler->last_read[owner->id];
}

// Returns the reductions that left, by the place at which their sums are complete.
static NodeList *take_reductions(Scheduler *scheduler, Stage *stage, Phase host) {
  TaskList *backward = &stage->phases[host], *epilogue = &stage->phases[PHASE_EPILOGUE];
  int receives = 0;
  for (int i = 0; i < backward->count; i++) {
    receives += backward->items[i].kind == TASK_RECEIVE;
    AccessList accesses = scheduled_accesses(scheduler, &backward->items[i]);
    for (int j = 0; j < accesses.count; j++)
      scheduler->last_write[accesses.items[j].owner->id] = i + 1;
  }
  NodeList *ready = ARENA_ARRAY(&scheduler->scratch, NodeList, backward->count + 1);
  TaskList all = *epilogue;
  *epilogue = (TaskList){0};
  for (int i = 0; i < all.count; i++) {
    const Task *task = &all.items[i];
    AccessList accesses = scheduled_accesses(scheduler, task);
    bool moves = can_move(scheduler, task);
    if (moves) {
      int place = scheduler->last_write[accesses.items[0].owner->id];
      LIST_PUSH(&scheduler->scratch, ready[place ? place : receives], task->nodes.items[0]);
    } else {
      LIST_PUSH(&scheduler->module->arena, *epilogue, *task);
    }
    for (int j = 0; j < accesses.count; j++)
      scheduler->last_read[accesses.items[j].owner->id] |= !moves || accesses.items[j].writes;
  }
  forget_accesses(scheduler, backward);
  forget_accesses(scheduler, &all);
  return ready;
}

// The blocks of several reduce-scatters are not one range, so each is a bucket of its own.
static Bucket *bucket_for(Scheduler *scheduler, BucketList *buckets, const Node *node) {
  for (int i = buckets->count - 1; i >= 0 && node->op == OP_ALL_REDUCE; i--) {
    const Node *member = buckets->items[i].task.nodes.items[0];
    if (member->op != node->op || member->attr->axes != node->attr->axes ||
        member->type->dtype != node->type->dtype)
      continue;
    if (buckets->items[i].bytes < bucket_bytes)
      return &buckets->items[i];
    break;
  }
  Task task = {.kind = TASK_COLLECTIVE, .stream = STREAM_COMMUNICATION};
  LIST_PUSH(&scheduler->scratch, *buckets, (Bucket){.task = task});
  return &buckets->items[buckets->count - 1];
}

static BucketList fill_buckets(Scheduler *scheduler, Stage *stage, Phase host) {
  Module *module = scheduler->module;
  const NodeList *ready = take_reductions(scheduler, stage, host);
  BucketList buckets = {0};
  for (int place = 0; place <= stage->phases[host].count; place++) {
    for (int i = 0; i < ready[place].count; i++) {
      Node *node = ready[place].items[i];
      Bucket *bucket = bucket_for(scheduler, &buckets, node);
      LIST_PUSH(&module->arena, bucket->task.nodes, node);
      bucket->bytes = add_bytes(bucket->bytes, slot_bytes(module, node));
      bucket->place = place;
    }
  }
  return buckets;
}

static void insert_buckets(Scheduler *scheduler, TaskList *tasks, BucketList buckets) {
  Module *module = scheduler->module;
  TaskList work = *tasks;
  TaskList *starting = ARENA_ARRAY(&scheduler->scratch, TaskList, work.count + 1);
  for (int i = 0; i < buckets.count; i++)
    LIST_PUSH(&scheduler->scratch, starting[buckets.items[i].place], buckets.items[i].task);
  TaskList merged = {0};
  for (int place = 0; place <= work.count; place++) {
    for (int i = 0; i < starting[place].count; i++)
      LIST_PUSH(&module->arena, merged, starting[place].items[i]);
    if (place < work.count)
      LIST_PUSH(&module->arena, merged, work.items[place]);
  }
  *tasks = merged;
}

// Communication starts in order, so a send would wait for the buckets before it, and all earlier
// stages for that send. They wait until the epilogue instead, and run while the pipeline drains.
static void add_buckets(Scheduler *scheduler, Stage *stage, Phase host) {
  TaskList *tasks = &stage->phases[host];
  BucketList buckets = fill_buckets(scheduler, stage, host);
  bool follow_send = !scheduler->module->plan->runs_ahead && tasks->count &&
                     tasks->items[tasks->count - 1].kind == TASK_SEND;
  bool are_late = follow_send || scheduler->module->options.overlap == OVERLAP_NONE;
  for (Bucket *bucket = buckets.items; bucket < buckets.items + buckets.count; bucket++) {
    bucket->place = are_late ? 0 : bucket->place;
    bucket->task.last_microbatch_only = !are_late;
    bucket->task.stream = task_stream(&bucket->task);
  }
  insert_buckets(scheduler, are_late ? &stage->phases[PHASE_EPILOGUE] : tasks, buckets);
}

void make_buckets(Scheduler *scheduler, Stage *stage, PhaseKind host) {
  if (scheduler->module->options.offload & 1U << OFFLOAD_PARAMS)
    return; // sums that leave for the host are reduced one by one, as the epilogue fetches them
  for (int chunk = 0; chunk < scheduler->module->options.chunks; chunk++) {
    if (stage->phases[phase_of(PHASE_BACKWARD, chunk)].count ||
        stage->phases[phase_of(host, chunk)].count) {
      add_buckets(scheduler, stage, phase_of(host, chunk)); // the last to run its backward pass
      return;
    }
  }
}
