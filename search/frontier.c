// Best-first branch and bound. A heap holds the unexplored branches of the search space, by a lower
// bound on their cost: the step's time, or under GOAL_MEMORY the share of the budget that they
// need. The tree has three levels:
//
//   a mesh       --dp 8 --tp 2 --pp 4                   bound: its best setting's
//   a setting      --microbatch 2 --zero 1              bound: see bound.c
//   a candidate      --schedule interleaved --chunks 2  estimated: see estimator.c
//
// Opening a branch takes samples, which is what costs time. So the branch at the top of the heap is
// first bounded again, with all that has been sampled since, and goes back if its bound has risen.
#include "search/frontier.h"

#include <math.h>

#include "plan/timetable.h"
#include "search/bound.h"
#include "search/candidate.h"
#include "support/numbers.h"

// The nodes that samples may compile: for speed, times search_effort, and for memory.
enum { SPEED_WORK = 200000, MEMORY_WORK = 100000 };
// A search for memory makes this many even if no bound fits, to report how near it came.
enum { MIN_MEMORY_ESTIMATES = 4 };

// A search for speed estimates whatever has a bound within this factor of the fastest estimate.
static const double bound_margin = 1.12;
// A search for memory looks no further once an estimate needs less than this share of the budget.
static const double comfortable_share = 0.85;
// A bound's bytes may be this much too high.
static const double bytes_doubt = 1.1;
// Shares of the budget: below the first a plan has room to spare, and a smaller saving than the
// second is worth no time.
static const double spare_share = 0.8, worthwhile_saving = 0.05;
// A branch goes back on the heap if its bound has risen by more than this.
static const double noticeable_rise = 1.002;

struct Branch {
  Options options;
  bool is_mesh; // or else a setting
  double cost;
  int64_t serial; // of equal costs the earlier goes first, which is the simpler
};

static bool precedes(const Branch *a, const Branch *b) {
  return a->cost != b->cost ? a->cost < b->cost : a->serial < b->serial;
}

static void push_branch(Frontier *frontier, const Options *options, bool is_mesh, double cost) {
  if (isinf(cost)) {
    frontier->ruled_out++;
    return;
  }
  Branch *branch = ARENA_NEW(&frontier->arena, Branch);
  *branch = (Branch){*options, is_mesh, cost, frontier->pushed++};
  LIST_PUSH(&frontier->arena, frontier->heap, branch);
  Branch **heap = frontier->heap.items;
  int place = frontier->heap.count - 1;
  for (; place && precedes(branch, heap[(place - 1) / 2]); place = (place - 1) / 2)
    heap[place] = heap[(place - 1) / 2];
  heap[place] = branch;
}

static const Branch *pop_branch(Frontier *frontier) {
  Branch **heap = frontier->heap.items, *first = heap[0], *last = heap[--frontier->heap.count];
  int place = 0, count = frontier->heap.count;
  for (int child; (child = 2 * place + 1) < count; place = child) {
    child += child + 1 < count && precedes(heap[child + 1], heap[child]);
    if (!precedes(heap[child], last))
      break;
    heap[place] = heap[child];
  }
  heap[place] = last;
  return first;
}

// A bound leaves out the device's transient buffers, so room to spare there counts, and room on the
// host does not.
static double bound_cost(const Frontier *frontier, Bound bound) {
  double share = fmax(bound.device, bound.host > 1 ? bound.host : 0);
  if (frontier->space.goal == GOAL_MEMORY)
    return share;
  return share > bytes_doubt ? INFINITY : bound.seconds;
}

typedef struct {
  const Options *options;
  Bound bound;
} Setting;

typedef LIST(Setting) SettingList;

// Whether the first has no more ZeRO and no more offload, and so is no slower. That does not hold
// with few microbatches, where ZeRO's later stages cost no more transfers, nor of ZeRO 0, whose
// ranks each update all the weights.
static bool is_simpler(const Options *simple, const Options *options, int microbatches) {
  bool less_zero = simple->zero == options->zero ||
                   (simple->zero && simple->zero < options->zero && microbatches > 2);
  return less_zero && !(simple->offload & ~options->offload);
}

// Spending time to save memory is pointless where a simpler setting has memory to spare, or fits
// in hardly more than the `share` of the budget that these options need.
static bool is_dominated(const Frontier *frontier, const Options *options, double share,
                         const SettingList *settings, int first_rival) {
  int microbatches = count_iterations(&frontier->space, options);
  for (int i = first_rival; i < settings->count && frontier->space.goal == GOAL_SPEED; i++) {
    const Bound *rival = &settings->items[i].bound;
    bool suffices = rival->device_unrecomputed < spare_share ||
                    (fmax(rival->device, rival->host) < spare_share &&
                     rival->device_unrecomputed - share < worthwhile_saving);
    if (suffices && is_simpler(settings->items[i].options, options, microbatches))
      return true;
  }
  return false;
}

// The options with the schedule that would be fastest on balanced stages.
static Options with_best_schedule(const Space *space, const Options *base, Arena *scratch) {
  OptionsList schedules = list_schedules(space, base, scratch);
  const Options *best = schedules.items;
  int microbatches = count_iterations(space, base);
  for (const Options *each = best + 1; each < schedules.items + schedules.count; each++)
    if (pipeline_seconds(each, microbatches, 1, base->pp) <
        pipeline_seconds(best, microbatches, 1, base->pp))
      best = each;
  return *best;
}

// Adds a setting for each way to save memory that is not dominated. Returns the least cost.
static double add_settings(Frontier *frontier, const Options *base, SettingList *settings,
                           Arena *scratch) {
  Options scheduled = with_best_schedule(&frontier->space, base, scratch);
  OptionsList savers = list_memory_savers(&frontier->space, &scheduled, scratch);
  Sample scaled = scale_reference(frontier->estimator, base);
  double cost = INFINITY;
  for (int i = 0, first = settings->count; i < savers.count; i++) {
    const Options *options = &savers.items[i];
    if (is_dominated(frontier, options, 0, settings, first)) // whatever it saves
      continue;
    Sample sample = add_memory_savers(frontier->estimator, options, scaled);
    Bound bound = bound_candidate(frontier->estimator, options, &sample);
    if (is_dominated(frontier, options, bound.device_unrecomputed, settings, first))
      continue;
    LIST_PUSH(scratch, *settings, (Setting){options, bound});
    cost = fmin(cost, bound_cost(frontier, bound));
  }
  return cost;
}

// Pushes the mesh's settings if it is final and their best bound is within `limit`. Otherwise it
// pushes the mesh, with that bound. Sampling the mesh's own reference makes it final, and is worth
// the time only in a search for speed.
static void open_mesh(Frontier *frontier, const Options *mesh, double limit) {
  Arena scratch = {0};
  OptionsList sized = list_microbatches(&frontier->space, mesh, &scratch);
  SettingList settings = {0};
  double cost = INFINITY;
  for (int i = 0; i < sized.count; i++) {
    double own = add_settings(frontier, &sized.items[i], &settings, &scratch);
    cost = fmin(cost, own);
    if (isinf(own) && sized.items[i].overlap != OVERLAP_PAIRS)
      break; // no larger microbatch fits either
  }
  if (cost > limit) {
    push_branch(frontier, mesh, true, cost);
  } else if (frontier->space.goal == GOAL_SPEED && !has_reference(frontier->estimator, mesh)) {
    refine_references(frontier->estimator, mesh);
    push_branch(frontier, mesh, true, cost);
  } else {
    for (const Setting *each = settings.items; each < settings.items + settings.count; each++)
      push_branch(frontier, each->options, false, bound_cost(frontier, each->bound));
  }
  arena_free(&scratch);
}

// The estimator's figures for an optimistic sample: a bound that knows the pipeline's real cuts.
static double tight_bound(Frontier *frontier, const OptionsList *schedules) {
  Estimator *estimator = frontier->estimator;
  const Options *setting = schedules->items;
  Sample sample = add_memory_savers(estimator, setting, scale_reference(estimator, setting));
  double cost = INFINITY, budget = (double)setting->memory;
  for (int i = 0; i < schedules->count; i++) {
    Candidate best = estimate_candidate(estimator, &schedules->items[i], &sample, budget);
    Bound bound = {best.time.step_seconds, (double)best.memory.peak / budget,
                   .host = (double)best.memory.host / setting->cluster.host_memory};
    cost = fmin(cost, bound_cost(frontier, bound));
  }
  return cost;
}

static void estimate_schedules(Frontier *frontier, const OptionsList *schedules) {
  Estimator *estimator = frontier->estimator;
  // However much the references have taken, most of the work is left for settings.
  if (!frontier->estimates.count && frontier->space.goal == GOAL_SPEED)
    frontier->work_limit = max(frontier->work_limit, estimator->sampler.work + SPEED_WORK * 2 / 3);
  const Sample *sample = sample_setting(estimator, schedules->items);
  for (int i = 0; i < schedules->count; i++) {
    const Options *options = &schedules->items[i];
    if (has_few_enough_microbatches(&frontier->space, options))
      LIST_PUSH(&frontier->arena, frontier->estimates,
                (Estimate){estimate_candidate(estimator, options, sample, (double)options->memory),
                           sample, false});
  }
}

// Estimates the setting under each schedule, or pushes it back if its bound is beyond `limit`.
static void open_setting(Frontier *frontier, const Options *setting, double limit) {
  Arena scratch = {0};
  OptionsList schedules = list_schedules(&frontier->space, setting, &scratch);
  double cost = tight_bound(frontier, &schedules);
  if (cost > limit)
    push_branch(frontier, setting, false, cost);
  else
    estimate_schedules(frontier, &schedules);
  arena_free(&scratch);
}

int64_t search_effort(int gpus) {
  enum { GPUS_IN_STEP = 1024, MAX_EFFORT = 3 };
  return min(divide_up(gpus, GPUS_IN_STEP), MAX_EFFORT);
}

void frontier_start(Frontier *frontier, Estimator *estimator, Goal goal, int gpus) {
  int64_t work = goal == GOAL_SPEED ? SPEED_WORK * search_effort(gpus) : MEMORY_WORK;
  *frontier = (Frontier){.estimator = estimator,
                         .space = estimator->space,
                         .work_limit = estimator->sampler.work + work};
  frontier->space.goal = goal;
  OptionsList meshes = list_meshes(&frontier->space, gpus, &frontier->arena);
  for (int i = 0; i < meshes.count; i++)
    open_mesh(frontier, &meshes.items[i], -INFINITY);
}

// Whether to open a branch with this bound, given the cost of the best estimate.
static bool is_worth_opening(const Frontier *frontier, double bound, double best) {
  bool has_work = frontier->estimator->sampler.work < frontier->work_limit;
  if (frontier->space.goal == GOAL_MEMORY)
    return best > comfortable_share &&
           (frontier->estimates.count < MIN_MEMORY_ESTIMATES || (bound <= 1 && has_work));
  return bound <= bound_margin * best &&
         (has_work || !frontier->estimates.count || (frontier->persists && isinf(best)));
}

void frontier_advance(Frontier *frontier) {
  double best = INFINITY;
  for (int seen = 0; frontier->heap.count && !frontier->estimator->sampler.failed;) {
    for (; seen < frontier->estimates.count; seen++)
      best = fmin(best,
                  candidate_cost(&frontier->estimates.items[seen].candidate, frontier->space.goal));
    if (!is_worth_opening(frontier, frontier->heap.items[0]->cost, best))
      return;
    const Branch *branch = pop_branch(frontier);
    (branch->is_mesh ? open_mesh : open_setting)(frontier, &branch->options,
                                                 branch->cost * noticeable_rise);
  }
}
