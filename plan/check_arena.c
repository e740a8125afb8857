// Plays a stage on its arena, with a clock for each stream in place of numbers. Every read must
// find its own value, and two accesses to the same memory, one of them a write, must be in a known
// order.
//
// Microbatches differ only in their slots and in which turns meet theirs. So a few are played,
// which between them show every kind of meeting, and the time does not grow with their number. That
// no two share a slot is checked apart.
#include <stdlib.h>

#include "plan/checks.h"

// For each stream, the latest of its tasks. Tasks are numbered from 1, over all streams.
typedef struct {
  int tick[STREAM_COUNT];
} Clock;

typedef struct {
  int slot;
  const Node *value; // the node that last wrote it; NULL once it is lost
  int microbatch;
  int additions; // since it was zeroed
  Clock read, written;
} Copy;

// A buffer, or the workspace. The ends of all of them cut the arena into segments.
typedef struct Tenant {
  const Node *owner; // NULL for the workspace
  const Buffer *buffer;
  int first_segment, end_segment;
  const struct Tenant *evicted_by;
  bool resident;
  int chain_length; // of the accumulates that add into it
  LIST(Copy) copies;
} Tenant;

// An access with all that playing it needs, since looking into its nodes each time is slow.
typedef struct {
  Access access;
  const Buffer *buffer;
  const Node *writer; // see writer_of
  Op writer_op;
  Region writer_region;
} Touch;

typedef LIST(Touch) TouchList;

typedef struct {
  Checker *checker;
  const Stage *stage;
  Arena arena;
  Tenant *tenants;     // one for each buffer, then for their twins, then the workspace
  Tenant **holders;    // by segment
  TouchList **touches; // by part, then by task
  ActionList run;
  int microbatches;
  bool *played; // by microbatch, in either step
  int played_count;

  Action action;
  Stream stream;
  int tick;
  Clock issued, finished[STREAM_COUNT]; // what each stream knows to have ended
  Clock *events;
  bool in_transfer_run;
} Player;

static Tenant *tenant_in(const Player *player, const Buffer *buffer) {
  bool is_twin = buffer->twinned && player->action.microbatch >= player->microbatches;
  int first = is_twin ? player->stage->buffers.count : 0;
  return &player->tenants[first + (buffer - player->stage->buffers.items)];
}

static Tenant *tenant_of(const Player *player, const Node *owner) {
  return tenant_in(player, player->checker->buffers[owner->id]);
}

static Tenant *tenant_for(const Player *player, const Task *task, const Node *owner) {
  return tenant_in(player, task_buffer(player->stage, task, player->checker->buffers[owner->id]));
}

static const char *tenant_name(const Player *player, const Tenant *tenant) {
  return tenant->owner ? checked_name(player->checker, tenant->owner) : "the workspace";
}

static const char *action_name(Player *player) {
  const char *phase = phase_name(player->action.phase, &player->arena);
  return phase_is_loop(player->action.phase)
             ? arena_printf(&player->arena, "%s %d", phase, player->action.microbatch)
             : phase;
}

static int compare_offsets(const void *a, const void *b) {
  int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
  return (left > right) - (left < right);
}

// Before `memory`, each tenant gets a segment of its own. The host's arena follows the device's.
static void find_ends(const Player *player, int index, int64_t ends[2]) {
  const Stage *stage = player->stage;
  const Module *module = player->checker->module;
  bool is_workspace = index == 2 * stage->buffers.count;
  if (!stage_is_placed(module, stage)) {
    ends[0] = index;
    ends[1] = index + 1;
  } else if (is_workspace) {
    ends[0] = stage->workspace_offset;
    ends[1] = ends[0] + stage->workspace_bytes;
  } else {
    const Buffer *buffer = &stage->buffers.items[index % stage->buffers.count];
    ends[0] = buffer->offset + (index < stage->buffers.count ? 0 : twin_distance(buffer));
    ends[0] += buffer->on_host ? stage->arena_bytes : 0;
    ends[1] = ends[0] + buffer_bytes(module, buffer);
  }
}

static void make_tenants(Player *player) {
  int buffers = player->stage->buffers.count, count = 2 * buffers + 1, cut_count = 0;
  int64_t *cuts = ARENA_ARRAY(&player->arena, int64_t, 2 * count);
  for (int i = 0; i < count; i++)
    find_ends(player, i, &cuts[2 * i]);
  qsort(cuts, 2 * (size_t)count, sizeof *cuts, compare_offsets);
  for (int i = 0; i < 2 * count; i++)
    if (i == 0 || cuts[i] != cuts[cut_count - 1])
      cuts[cut_count++] = cuts[i];

  player->holders = ARENA_ARRAY(&player->arena, Tenant *, cut_count);
  player->tenants = ARENA_ARRAY(&player->arena, Tenant, count);
  for (int i = 0; i < count; i++) {
    int64_t ends[2];
    find_ends(player, i, ends);
    const int64_t *first = bsearch(&ends[0], cuts, cut_count, sizeof *cuts, compare_offsets);
    const int64_t *end = bsearch(&ends[1], cuts, cut_count, sizeof *cuts, compare_offsets);
    player->tenants[i] =
        (Tenant){.owner = i < count - 1 ? player->stage->buffers.items[i % buffers].owner : NULL,
                 .buffer = i < count - 1 ? &player->stage->buffers.items[i % buffers] : NULL,
                 .first_segment = (int)(first - cuts),
                 .end_segment = (int)(end - cuts)};
  }
}

// The node whose task put a value into its buffer, behind any views.
static const Node *writer_of(const Player *player, const Node *value) {
  while (!value->kernel && node_class(value) != CLASS_COLLECTIVE &&
         player->checker->storage[value->id].owner != value)
    value = value->operands[0];
  return value;
}

static TouchList touches_of(Player *player, const Task *task) {
  const Checker *checker = player->checker;
  AccessList accesses = task_accesses(checker->module, checker->storage, task, &player->arena);
  TouchList touches = {ARENA_ARRAY(&player->arena, Touch, accesses.count), accesses.count,
                       accesses.count};
  for (int i = 0; i < accesses.count; i++) {
    Access access = accesses.items[i];
    const Node *writer = access.writes ? access.value : writer_of(player, access.value);
    if (is_stacked_in_place(access.owner))
      writer = access.owner;
    const Buffer *buffer = task_buffer(player->stage, task, checker->buffers[access.owner->id]);
    touches.items[i] = (Touch){access, buffer, writer, writer->op, writer->region};
    if (task->kind == TASK_KERNEL && access.writes && writer->op == OP_ACCUMULATE)
      tenant_of(player, access.owner)->chain_length++;
  }
  return touches;
}

static void find_touches(Player *player) {
  player->touches = ARENA_ARRAY(&player->arena, TouchList *, player->stage->phase_count);
  for (Phase phase = 0; phase < player->stage->phase_count; phase++) {
    const TaskList *tasks = &player->stage->phases[phase];
    player->touches[phase] = ARENA_ARRAY(&player->arena, TouchList, tasks->count);
    for (int i = 0; i < tasks->count; i++)
      player->touches[phase][i] = touches_of(player, &tasks->items[i]);
  }
  int buffers = player->stage->buffers.count;
  for (int i = 0; i < buffers; i++)
    player->tenants[buffers + i].chain_length = player->tenants[i].chain_length;
}

static void choose(Player *player, int microbatch) {
  microbatch %= player->microbatches;
  player->played_count += !player->played[microbatch];
  player->played[microbatch] = true;
}

// A meeting is two turns of the loops in a row, for one microbatch or for two.
static void choose_microbatches(Player *player) {
  enum { ALWAYS_PLAYED = 8 };
  int phases = player->stage->phase_count;
  player->played = ARENA_ARRAY(&player->arena, bool, player->microbatches);
  for (int m = 0; m < ALWAYS_PLAYED; m++)
    choose(player, m);
  choose(player, player->microbatches - 1);
  bool *seen = ARENA_ARRAY(&player->arena, bool, 2 * phases * phases);
  for (int i = 1; i < player->run.count; i++) {
    const Action *action = &player->run.items[i], *previous = action - 1;
    bool *meeting = &seen[2 * (previous->phase * phases + action->phase) +
                          (previous->microbatch == action->microbatch)];
    if (!*meeting) {
      choose(player, previous->microbatch);
      choose(player, action->microbatch);
    }
    *meeting = true;
  }
}

static Copy *copy_in_hand(Player *player, Tenant *tenant) {
  int slots = tenant->owner ? tenant->buffer->slots : 1;
  int slot = player->action.microbatch % slots;
  for (int i = 0; i < tenant->copies.count; i++)
    if (tenant->copies.items[i].slot == slot)
      return &tenant->copies.items[i];
  LIST_PUSH(&player->arena, tenant->copies, (Copy){.slot = slot});
  return &tenant->copies.items[tenant->copies.count - 1];
}

// A task may read a buffer and write it too, but not through another that overlaps it.
static bool has_ended(const Player *player, Clock accesses, bool same_buffer) {
  for (Stream stream = 0; stream < STREAM_COUNT; stream++) {
    int tick = accesses.tick[stream];
    if (tick > player->finished[player->stream].tick[stream] &&
        !(same_buffer && tick == player->tick))
      return false;
  }
  return true;
}

static bool race(Player *player, const char *verb, const Tenant *tenant, const Tenant *other) {
  return plan_fault(player->checker, "%s %s %s, and nothing orders that after the last use of %s",
                    action_name(player), verb, tenant_name(player, tenant),
                    other == tenant ? "it" : tenant_name(player, other));
}

static bool move_in(Player *player, Tenant *tenant) {
  const Tenant *previous = tenant;
  for (int i = tenant->first_segment; !tenant->resident && i < tenant->end_segment; i++) {
    Tenant *holder = player->holders[i];
    player->holders[i] = tenant;
    if (!holder || holder == previous || holder == tenant)
      continue;
    previous = holder;
    holder->resident = false;
    holder->evicted_by = tenant;
    for (int j = 0; j < holder->copies.count; j++) {
      Copy *copy = &holder->copies.items[j];
      copy->value = NULL;
      if (!has_ended(player, copy->read, false) || !has_ended(player, copy->written, false))
        return race(player, "writes", tenant, holder);
    }
  }
  tenant->resident = true;
  tenant->evicted_by = NULL;
  return true;
}

static bool write_value(Player *player, Tenant *tenant, const Node *value) {
  if (!move_in(player, tenant))
    return false;
  Copy *copy = copy_in_hand(player, tenant);
  if (!has_ended(player, copy->read, true) || !has_ended(player, copy->written, true))
    return race(player, "writes", tenant, tenant);
  copy->written.tick[player->stream] = player->tick;
  copy->value = value;
  copy->microbatch = player->action.microbatch;
  return true;
}

static bool lost(Player *player, const Node *value, const Tenant *tenant, const char *why) {
  if (tenant->evicted_by)
    why = arena_printf(&player->arena, "%s has overwritten it",
                       tenant_name(player, tenant->evicted_by));
  return plan_fault(player->checker, "%s needs %s, but %s", action_name(player),
                    checked_name(player->checker, value), why);
}

static bool play_read(Player *player, Tenant *tenant, const Touch *touch) {
  const Node *value = touch->access.value;
  Copy *copy = copy_in_hand(player, tenant);
  bool is_sum = touch->writer_op == OP_ACCUMULATE;
  if (copy->value != (is_sum ? tenant->owner : touch->writer))
    return lost(player, value, tenant, "its buffer does not hold it then");
  if (is_sum &&
      copy->additions != tenant_of(player, tenant->owner)->chain_length * player->played_count)
    return lost(player, value, tenant, "its sum is not complete");
  if (!is_sum && region_is_loop(touch->writer_region) &&
      copy->microbatch != player->action.microbatch)
    return lost(player, value, tenant, "its buffer holds another microbatch's");
  if ((is_sum || touch->writer_region == REGION_PROLOGUE) &&
      copy->microbatch / player->microbatches != player->action.microbatch / player->microbatches)
    return lost(player, value, tenant, "its buffer holds another step's");
  if (!has_ended(player, copy->written, true))
    return race(player, "reads", tenant, tenant);
  copy->read.tick[player->stream] = player->tick;
  return true;
}

// A copy carries along all that is known of its buffer's contents.
static bool play_copy(Player *player, const Task *task) {
  const Node *owner = task->nodes.items[0];
  Tenant *home = tenant_of(player, owner), *staging = tenant_for(player, task, owner);
  Tenant *from = task->kind == TASK_FETCH ? home : staging, *to = from == home ? staging : home;
  Copy contents = {.value = owner, .microbatch = player->action.microbatch};
  if (!task->starts_sum || player->action.microbatch % player->microbatches) {
    Copy *source = copy_in_hand(player, from);
    if (!source->value)
      return lost(player, owner, from, "the buffer that it is copied from does not hold it then");
    if (!has_ended(player, source->written, true))
      return race(player, "reads", from, from);
    source->read.tick[player->stream] = player->tick;
    contents = *source;
  }
  if (!write_value(player, to, contents.value))
    return false;
  copy_in_hand(player, to)->microbatch = contents.microbatch;
  copy_in_hand(player, to)->additions = contents.additions;
  return true;
}

static bool play_touch(Player *player, const Task *task, const Touch *touch) {
  if (task_is_copy(task))
    return play_copy(player, task);
  const Access *access = &touch->access;
  Tenant *tenant = tenant_in(player, touch->buffer);
  if (access->writes && tenant->buffer->is_staging)
    copy_in_hand(player, tenant_of(player, access->owner))->value = NULL; // until it is stored
  if (!access->writes)
    return play_read(player, tenant, touch);
  if (touch->writer_op == OP_INITIALIZE)
    return write_value(player, tenant, access->owner);
  if (touch->writer_op != OP_ACCUMULATE)
    return write_value(player, tenant, touch->writer);
  Copy *copy = copy_in_hand(player, tenant);
  if (task->kind == TASK_KERNEL && player->checker->storage[access->value->id].is_only_term)
    copy->additions = 0;
  else if (task->kind != TASK_ZERO && copy->value != access->owner)
    return lost(player, access->value, tenant, "its buffer holds no sum to add to");
  copy->additions = task->kind == TASK_ZERO ? 0 : copy->additions + 1;
  return write_value(player, tenant, access->owner);
}

static void catch_up(Clock *clock, Clock other) {
  for (Stream stream = 0; stream < STREAM_COUNT; stream++)
    if (other.tick[stream] > clock->tick[stream])
      clock->tick[stream] = other.tick[stream];
}

static bool play_task(Player *player, const Task *task, const TouchList *touches) {
  Stream stream = player->stream = task->stream;
  Clock *finished = &player->finished[stream];
  if (!player->in_transfer_run || !task_is_transfer(task))
    finished->tick[stream] = player->issued.tick[stream];
  player->in_transfer_run = task_is_transfer(task);
  player->issued.tick[stream] = ++player->tick;

  if (task->kind == TASK_RECORD)
    player->events[task->event] = *finished;
  if (task->kind == TASK_WAIT)
    catch_up(finished, player->events[task->event]);
  for (int i = 0; i < touches->count; i++)
    if (!play_touch(player, task, &touches->items[i]))
      return false;
  Tenant *workspace = &player->tenants[2 * player->stage->buffers.count];
  return !task_uses_workspace(player->checker->module, task) ||
         write_value(player, workspace, NULL);
}

static bool play_action(Player *player, Action action) {
  if (phase_is_loop(action.phase) && !player->played[action.microbatch % player->microbatches]) {
    player->in_transfer_run = false;
    return true;
  }
  player->action = action;
  ActionPosition position = action_position(player->checker->module, action);
  const TaskList *tasks = &player->stage->phases[action.phase];
  for (int i = 0; i < tasks->count; i++)
    if (task_runs_in(&tasks->items[i], position) &&
        !play_task(player, &tasks->items[i], &player->touches[action.phase][i]))
      return false;
  return true;
}

static void wait_for_all_streams(Player *player) {
  for (Stream stream = 0; stream < STREAM_COUNT; stream++)
    player->finished[stream] = player->issued;
}

static bool lasts(const Tenant *tenant) {
  return node_lasts(tenant->owner) && !tenant->buffer->is_staging;
}

// The arena starts as zeros, which is all the initialization that state has.
static bool play_init(Player *player) {
  for (int i = 0; i < player->stage->buffers.count; i++) {
    Tenant *tenant = &player->tenants[i];
    if (lasts(tenant) && !write_value(player, tenant, tenant->owner))
      return false;
  }
  bool sound = play_action(player, (Action){.phase = PHASE_INIT});
  wait_for_all_streams(player);
  return sound;
}

// What has been updated is the next step's old value.
static bool end_step(Player *player) {
  wait_for_all_streams(player);
  for (int i = 0; i < player->stage->buffers.count; i++) {
    Tenant *tenant = &player->tenants[i];
    if ((lasts(tenant) || tenant->owner->op == OP_REPORT) && !copy_in_hand(player, tenant)->value)
      return plan_fault(player->checker, "%s must last to the end of the step, and does not",
                        tenant_name(player, tenant));
    if (lasts(tenant))
      copy_in_hand(player, tenant)->value = tenant->owner;
  }
  return true;
}

bool check_arena(Checker *checker) {
  const Stage *stage = &checker->module->plan->stages[checker->stage];
  Player player = {.checker = checker, .stage = stage};
  player.run = stage_run(checker->module, stage, &player.arena);
  player.microbatches = checker->module->mesh.size[AXIS_MICRO];
  player.events = ARENA_ARRAY(&player.arena, Clock, stage->event_count);
  make_tenants(&player);
  find_touches(&player);
  choose_microbatches(&player);
  bool sound = play_init(&player);
  for (int i = 0; sound && i < player.run.count; i++) {
    Action action = player.run.items[i];
    bool ends_step = action.phase == PHASE_EPILOGUE || i + 1 == player.run.count;
    sound = play_action(&player, action) && (!ends_step || end_step(&player));
  }
  arena_free(&player.arena);
  return sound;
}
