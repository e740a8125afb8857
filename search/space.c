#include "search/space.h"

#include "cost/reserve.h"
#include "passes/passes.h"
#include "plan/timetable.h"
#include "support/numbers.h"

int *axis_ways(Options *options, Choice axis) {
  int *ways[MESH_CHOICES] = {&options->dp, &options->tp, &options->pp, &options->cp, &options->ep};
  return ways[axis];
}

ShardList axis_list(Choice axis) {
  static const ShardList lists[MESH_CHOICES] = {SHARD_COUNT, SHARD_TP, SHARD_COUNT, SHARD_CP,
                                                SHARD_EP};
  return lists[axis];
}

bool axis_is_needed(const Options *options, Pins pins, Choice axis) {
  if (axis == CHOICE_PP)
    return is_pinned(pins, CHOICE_CHUNKS) && options->chunks > 1;
  return axis != CHOICE_DP && options->shard[axis_list(axis)];
}

static bool may_have(const Space *space, Choice axis, int ways) {
  Options asked = space->asked;
  if (is_pinned(space->pins, axis))
    return ways == *axis_ways(&asked, axis);
  return ways > 1 || !axis_is_needed(&asked, space->pins, axis);
}

// Deals the GPUs that are left to this axis and those before it.
static void add_meshes(const Space *space, Options *options, Choice axis, int left, bool any_ways,
                       OptionsList *meshes, Arena *arena) {
  for (int ways = axis == CHOICE_DP ? left : 1; ways <= left; ways++) {
    bool is_useful = any_ways || is_pinned(space->pins, axis) || ways <= space->max_ways[axis];
    if (left % ways || !may_have(space, axis, ways) || !is_useful)
      continue;
    *axis_ways(options, axis) = ways;
    if (axis != CHOICE_DP)
      add_meshes(space, options, axis - 1, left / ways, any_ways, meshes, arena);
    else if (options->microbatch <= divide_up(space->batch, data_ranks(options)))
      LIST_PUSH(arena, *meshes, *options);
  }
}

OptionsList list_meshes(const Space *space, int gpus, Arena *arena) {
  OptionsList meshes = {0};
  Options options = space->asked;
  // The pins may leave no way to use every GPU but one that wastes some.
  for (int any_ways = 0; any_ways < 2 && !meshes.count; any_ways++)
    add_meshes(space, &options, MESH_CHOICES - 1, gpus, any_ways, &meshes, arena);
  for (int i = 0; i < meshes.count; i++)
    estimate_budget(&meshes.items[i]);
  return meshes;
}

OptionsList list_zero_and_offload(const Space *space, const Options *base, Arena *arena) {
  OptionsList list = {0};
  Options options = *base;
  bool chooses_zero = !is_pinned(space->pins, CHOICE_ZERO) && data_ranks(base) * base->cp > 1;
  for (options.offload = 0; options.offload < 1U << OFFLOAD_COUNT; options.offload++)
    for (options.zero = ZERO_NONE; options.zero <= ZERO_PARAMETERS; options.zero++)
      if ((chooses_zero || options.zero == base->zero) &&
          (!is_pinned(space->pins, CHOICE_OFFLOAD) || options.offload == base->offload))
        LIST_PUSH(arena, list, options);
  return list;
}

// gpipe is never faster than 1f1b, and 1f1b with chunks is interleaved. 2bw changes the numbers.
static bool may_schedule(const Space *space, Schedule schedule, int chunks) {
  if (!is_pinned(space->pins, CHOICE_SCHEDULE))
    return schedule == SCHEDULE_ZERO_BUBBLE ||
           schedule == (chunks > 1 ? SCHEDULE_INTERLEAVED : SCHEDULE_1F1B);
  bool suits =
      schedule == SCHEDULE_INTERLEAVED ? chunks > 1 : schedule != SCHEDULE_1F1B || chunks == 1;
  return schedule == space->asked.schedule && (suits || is_pinned(space->pins, CHOICE_CHUNKS));
}

OptionsList list_schedules(const Space *space, const Options *base, Arena *arena) {
  static const int chunk_counts[] = {1, 2, 3, 4, 5, 6, MAX_CHUNKS_TRIED};
  OptionsList list = {0};
  Options options = *base;
  if (base->pp == 1) {
    options.chunks = 1;
    LIST_PUSH(arena, list, options);
    return list;
  }
  bool chunks_pinned = is_pinned(space->pins, CHOICE_CHUNKS);
  for (int i = 0; i < (chunks_pinned ? 1 : COUNT_OF(chunk_counts)); i++) {
    options.chunks = chunks_pinned ? space->asked.chunks : chunk_counts[i];
    // A chunk should have two products at the least.
    if (list.count && 2 * (int64_t)options.chunks * options.pp > space->max_ways[CHOICE_PP])
      break;
    for (options.schedule = 0; options.schedule < SCHEDULE_COUNT; options.schedule++)
      if (may_schedule(space, options.schedule, options.chunks))
        LIST_PUSH(arena, list, options);
  }
  return list;
}

// Every size up to 8, and four to each doubling after it, as the smallest that takes that many
// turns; and every size that divides the examples.
SizeList list_microbatches(const Space *space, const Options *base, Arena *arena) {
  SizeList sizes = {0};
  if (is_pinned(space->pins, CHOICE_MICROBATCH)) {
    LIST_PUSH(arena, sizes, base->microbatch);
    return sizes;
  }
  int64_t examples = divide_up(space->batch, data_ranks(base));
  for (int64_t size = divide_up(examples, MAX_MICROBATCHES), last = 0;;) {
    int64_t turns = divide_up(examples, size);
    if (examples % size == 0 || size >= last + last / 4) {
      LIST_PUSH(arena, sizes, size);
      last = size;
    }
    if (turns == 1)
      return sizes;
    size = divide_up(examples, turns - 1);
  }
}

OptionsList list_overlaps(const Space *space, const Options *base, Arena *arena) {
  OptionsList list = {0};
  Options options = *base;
  options.overlap = base->overlap == OVERLAP_AUTO ? OVERLAP_BACKWARD : base->overlap;
  LIST_PUSH(arena, list, options);
  if (base->overlap != OVERLAP_AUTO || !pairs_may_pay(base) ||
      count_iterations(space, &options) % 2)
    return list;
  options.overlap = OVERLAP_PAIRS;
  LIST_PUSH(arena, list, options);
  return list;
}

int count_iterations(const Space *space, const Options *options) {
  return (int)divide_up(divide_up(space->batch, data_ranks(options)), turn_examples(options));
}

bool has_few_enough_microbatches(const Space *space, const Options *options) {
  return count_iterations(space, options) <=
         least(most_microbatches(options), MAX_MICROBATCHES / microbatches_in_turn(options));
}
