// List scheduling for --overlap pairs: interleaves the tasks of an action's two microbatches (its
// halves, see passes/pair.c), so that each computes while the other communicates.
//
// Each half keeps its own order. The merge simulates the action with the cost model's times: a
// collective starts as soon as its half reaches it, and the device goes to a half that need not
// wait. If both can go on, it goes to the one that is nearer to its next collective, which keeps
// the links busy.
#include <math.h>

#include "cost/time/time.h"
#include "passes/schedule/schedule.h"

// In matmuls: how far one half may run ahead. What the halves share is held for that long.
enum { LONGEST_LEAD = 6 };

typedef struct Job {
  const Task *task;
  double seconds;
  double until_collective; // the computation of its half from here to the next
  LIST(const struct Job *) makers;
  bool is_listed;
  double end;
} Job;

typedef struct {
  LIST(Job *) jobs;
  int next, matmuls;
} Queue;

typedef struct {
  Queue halves[2]; // the first has what they share too
  double computing_until, communicating_until;
} Merge;

static bool communicates(const Job *job) {
  return job->task->kind == TASK_COLLECTIVE;
}

// A sum may get its terms in any order, and nothing else in an action is written by two halves.
static void find_makers(Scheduler *scheduler, Job *jobs, int index) {
  AccessList accesses = scheduled_accesses(scheduler, jobs[index].task);
  for (const Access *access = accesses.items; access < accesses.items + accesses.count; access++) {
    int *made = &scheduler->last_write[access->owner->id];
    if (!access->writes && *made)
      LIST_PUSH(&scheduler->scratch, jobs[index].makers, &jobs[*made - 1]);
    *made = access->writes ? index + 1 : *made;
  }
}

static void measure_distances(const Queue *queue) {
  double distance = INFINITY;
  for (int i = queue->jobs.count - 1; i >= 0; i--) {
    Job *job = queue->jobs.items[i];
    bool is_own = job->task->nodes.items[0]->type->half;
    distance = !communicates(job) ? distance + job->seconds : is_own ? 0 : distance;
    job->until_collective = distance;
  }
}

// NULL if the half has ended, or needs what the other has yet to list.
static Job *next_job(const Queue *queue) {
  Job *job = queue->next < queue->jobs.count ? queue->jobs.items[queue->next] : NULL;
  for (int i = 0; job && i < job->makers.count; i++)
    if (!job->makers.items[i]->is_listed)
      return NULL;
  return job;
}

static double start_of(const Merge *merge, const Job *job) {
  double start = merge->computing_until;
  for (int i = 0; i < job->makers.count; i++)
    start = fmax(start, job->makers.items[i]->end);
  return communicates(job) ? fmax(start, merge->communicating_until) : start;
}

// Which half goes next, as an index.
static int choose_half(const Merge *merge) {
  const Job *first = next_job(&merge->halves[0]), *second = next_job(&merge->halves[1]);
  if (!first || !second)
    return !first;
  if (communicates(first) || communicates(second))
    return !communicates(first);
  int lead = merge->halves[0].matmuls - merge->halves[1].matmuls;
  if (lead >= LONGEST_LEAD || lead <= -LONGEST_LEAD)
    return lead > 0;
  double sooner = start_of(merge, first) - start_of(merge, second);
  if (sooner != 0)
    return sooner > 0;
  return second->until_collective < first->until_collective;
}

static const Task *simulate_next(Merge *merge, double overlap_cost) {
  Queue *queue = &merge->halves[choose_half(merge)];
  Job *job = queue->jobs.items[queue->next++];
  job->is_listed = true;
  job->end = start_of(merge, job) + job->seconds;
  if (communicates(job)) {
    merge->communicating_until = job->end;
    merge->computing_until += overlap_cost * job->seconds;
  } else {
    merge->computing_until = job->end;
  }
  queue->matmuls += node_is_heavy(job->task->nodes.items[0]);
  return job->task;
}

void interleave_halves(Scheduler *scheduler, TaskList *tasks) {
  Module *module = scheduler->module;
  const TaskList all = *tasks;
  Job *jobs = ARENA_ARRAY(&scheduler->scratch, Job, all.count);
  Merge merge = {0};
  *tasks = (TaskList){0};
  for (int i = 0; i < all.count; i++) {
    const Task *task = &all.items[i];
    if (task->kind == TASK_RECEIVE)
      LIST_PUSH(&module->arena, *tasks, *task);
    if (task_is_transfer(task))
      continue;
    jobs[i].task = task;
    if (!task->first_microbatch_only || module->mesh.size[AXIS_MICRO] == 1)
      jobs[i].seconds = time_task(&scheduler->meter, task).seconds;
    find_makers(scheduler, jobs, i);
    Queue *queue = &merge.halves[task->nodes.items[0]->type->half == HALF_SECOND];
    LIST_PUSH(&scheduler->scratch, queue->jobs, &jobs[i]);
  }
  forget_accesses(scheduler, &all);
  measure_distances(&merge.halves[0]);
  measure_distances(&merge.halves[1]);
  for (int left = merge.halves[0].jobs.count + merge.halves[1].jobs.count; left; left--)
    LIST_PUSH(&module->arena, *tasks, *simulate_next(&merge, module->options.cluster.overlap_cost));
  for (int i = 0; i < all.count; i++)
    if (all.items[i].kind == TASK_SEND)
      LIST_PUSH(&module->arena, *tasks, all.items[i]);
}
