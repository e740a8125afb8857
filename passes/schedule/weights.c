// Splits the backward pass for zero-bubble schedules. The inputs' gradients (B) stay in the
// backward phase, and the weights' gradients (W) move to a phase that can run later and fill a
// bubble. For y = dot(x, w), dx = dot(dy, w) stays and dw = dot(x, dy) is late. The stage before is
// then kept waiting only for what it needs.
#include "ir/analysis.h"
#include "passes/schedule/schedule.h"

// What is known of a buffer.
enum {
  URGENT = 1 << 0,      // a task that must stay touches it later
  FEEDS_HEAVY = 1 << 1, // a matmul or an attention depends on it
  MADE_LATE = 1 << 2,
  READ_LATE = 1 << 3,
  READ_NOW = 1 << 4,
  OVERWRITTEN = 1 << 5, // by a task that must stay
};

typedef struct {
  const Task *task;
  AccessList accesses;
  bool stays, is_late;
} Candidate;

typedef struct {
  const Mesh *mesh;
  int *facts; // by the owner's id
} Knowledge;

// The order in which a sum gets its terms is free.
static bool counts(const Access *access, bool writes) {
  return access->writes == writes && access->owner->op != OP_ACCUMULATE;
}

static bool any_has(const Knowledge *known, const Candidate *candidate, bool writes, int facts) {
  for (int i = 0; i < candidate->accesses.count; i++) {
    const Access *access = &candidate->accesses.items[i];
    if (counts(access, writes) && known->facts[access->owner->id] & facts)
      return true;
  }
  return false;
}

static void learn(Knowledge *known, const Candidate *candidate, bool writes, int facts) {
  for (int i = 0; i < candidate->accesses.count; i++)
    if (counts(&candidate->accesses.items[i], writes))
      known->facts[candidate->accesses.items[i].owner->id] |= facts;
}

static bool is_heavy(const Candidate *candidate) {
  return node_is_heavy(candidate->task->nodes.items[0]);
}

// Tiles exist so that their whole is never held.
static bool reads_a_tile(const Candidate *candidate) {
  for (int i = 0; i < candidate->accesses.count; i++)
    if (candidate->accesses.items[i].owner->type->tile.dim)
      return true;
  return false;
}

// Transfers stay, and matmuls that lead to further matmuls, and all that those need.
static void find_what_stays(Knowledge *known, Candidate *candidates, int count) {
  for (int i = count - 1; i >= 0; i--) {
    Candidate *candidate = &candidates[i];
    bool feeds_heavy = any_has(known, candidate, true, FEEDS_HEAVY);
    candidate->stays = task_is_transfer(candidate->task) || reads_a_tile(candidate) ||
                       any_has(known, candidate, true, URGENT) ||
                       any_has(known, candidate, false, OVERWRITTEN) ||
                       (feeds_heavy && is_heavy(candidate));
    if (candidate->stays) {
      learn(known, candidate, false, URGENT);
      learn(known, candidate, true, OVERWRITTEN);
    }
    if (feeds_heavy || is_heavy(candidate))
      learn(known, candidate, false, FEEDS_HEAVY);
  }
}

// The other matmuls are late, and all that follows from them.
static void find_late_matmuls(Knowledge *known, Candidate *candidates, int count) {
  for (Candidate *candidate = candidates; candidate < candidates + count; candidate++) {
    candidate->is_late =
        !candidate->stays && (is_heavy(candidate) || any_has(known, candidate, false, MADE_LATE) ||
                              any_has(known, candidate, true, READ_LATE));
    if (candidate->is_late) {
      learn(known, candidate, true, MADE_LATE);
      learn(known, candidate, false, READ_LATE);
    }
  }
}

// How many more bytes would wait for the late action if the task moved there.
static double growth_if_late(const Knowledge *known, const Candidate *candidate) {
  double bytes = 0;
  for (int i = 0; i < candidate->accesses.count; i++) {
    const Access *access = &candidate->accesses.items[i];
    bool waits = known->facts[access->owner->id] & READ_LATE;
    if (is_microbatch_value(access->owner) && waits == access->writes)
      bytes += (waits ? -1 : 1) * (double)type_bytes(known->mesh, access->owner->type);
  }
  return bytes;
}

// What only late tasks read, such as a gathered activation, is made late too if that holds no more.
static void find_late_operands(Knowledge *known, Candidate *candidates, int count) {
  for (int i = count - 1; i >= 0; i--) {
    Candidate *candidate = &candidates[i];
    if (!candidate->stays && any_has(known, candidate, true, READ_LATE) &&
        !any_has(known, candidate, true, READ_NOW) && growth_if_late(known, candidate) <= 0)
      candidate->is_late = true;
    learn(known, candidate, false, candidate->is_late ? READ_LATE : READ_NOW);
  }
}

void delay_weight_gradients(Scheduler *scheduler, TaskList *backward, TaskList *weights) {
  TaskList all = *backward;
  Knowledge known = {&scheduler->module->mesh, scheduler->last_read};
  Candidate *candidates = ARENA_ARRAY(&scheduler->scratch, Candidate, all.count);
  for (int i = 0; i < all.count; i++)
    candidates[i] =
        (Candidate){&all.items[i], .accesses = scheduled_accesses(scheduler, &all.items[i])};
  find_what_stays(&known, candidates, all.count);
  find_late_matmuls(&known, candidates, all.count);
  find_late_operands(&known, candidates, all.count);
  *backward = (TaskList){0};
  for (int i = 0; i < all.count; i++) {
    TaskList *phase = candidates[i].is_late ? weights : backward;
    LIST_PUSH(&scheduler->module->arena, *phase, all.items[i]);
  }
  forget_accesses(scheduler, &all);
}
