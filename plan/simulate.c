// Simulates the pipeline's sends and receives, with one rank for each stage, to prove that they
// cannot deadlock. For example, two stages that each send to the other, and only later receive,
// would wait for ever.
//
// A stage works until it comes to a run of sends and receives, and stays there until each of them
// has met its partner. Between two stages, sends meet receives in the order in which they were
// posted.
//
// Collectives need no simulation: the ranks of a stage share one list of tasks. That list is also
// an order in which both streams of communication could run as one, and so it is simulated.
//
// The same simulation finds the send/receive groups, which become NCCL groups. NCCL may reorder a
// group, so none may hold both a send and the answer to it. Think of all stages moving in rounds. A
// stage posts a run in the round after its previous run ends, and a send meets its receive in the
// first round in which both are posted. A run's transfers of one round are one group, at both ends.
#include <assert.h>
#include <limits.h>

#include "plan/plan.h"
#include "support/numbers.h"

// A transfer, and the work between it and the one before.
typedef struct {
  const Task *transfer; // NULL for the work at the end of a phase
  int first, end;       // the tasks of the work; the transfer is at `end`
  bool after_work;      // which ends a run
} Leg;

typedef LIST(Leg) LegList;

typedef struct {
  const Leg *leg;
  Action action;
  int round; // in which it met its partner, from 1; else 0
} Posting;

typedef struct {
  ActionList actions;
  LegList (*legs)[ACTION_POSITIONS]; // by phase
  int action, leg;                   // the next to take
  LIST(Posting) run;                 // what it waits at; empty once it has ended
  int unmet;
  int round; // in which it posted the run
} Rank;

typedef struct {
  const Module *module;
  const Visitor *visitor;
  Rank *ranks;
  GroupList *groups;      // by stage, or NULL
  LIST(int) newly_posted; // stages whose run has yet to look for its partners
  Arena arena, *result_arena;
  FILE *errors;
} Simulator;

static LegList find_legs(const TaskList *tasks, ActionPosition position, Arena *arena) {
  LegList legs = {0};
  Leg leg = {0};
  for (int i = 0; i < tasks->count; i++) {
    const Task *task = &tasks->items[i];
    if (!task_runs_in(task, position))
      continue;
    if (task_is_transfer(task)) {
      LIST_PUSH(arena, legs, (Leg){task, leg.first, i, leg.after_work});
      leg = (Leg){.first = i + 1};
    } else {
      leg.after_work = true;
    }
  }
  if (leg.after_work)
    LIST_PUSH(arena, legs, (Leg){NULL, leg.first, tasks->count, true});
  return legs;
}

static void end_run(Simulator *simulator, int stage) {
  Rank *rank = &simulator->ranks[stage];
  int first = INT_MAX;
  for (int i = 0; i < rank->run.count; i++) {
    first = (int)min(first, rank->run.items[i].round);
    rank->round = (int)max(rank->round, rank->run.items[i].round);
  }
  for (int i = 0; simulator->groups && i < rank->run.count; i++)
    LIST_PUSH(simulator->result_arena, simulator->groups[stage], rank->run.items[i].round - first);
  rank->round++;
  rank->run.count = 0;
}

// Works up to the next run, and posts all of it.
static void advance(Simulator *simulator, int stage) {
  const Visitor *visitor = simulator->visitor;
  Rank *rank = &simulator->ranks[stage];
  end_run(simulator, stage);
  while (rank->action < rank->actions.count) {
    Action action = rank->actions.items[rank->action];
    const LegList *legs = &rank->legs[action.phase][action_position(simulator->module, action)];
    if (rank->leg == legs->count) {
      rank->action++;
      rank->leg = 0;
      continue;
    }
    const Leg *leg = &legs->items[rank->leg];
    if (leg->after_work && rank->run.count)
      break;
    if (visitor && leg->after_work)
      visitor->work(visitor->context, stage, action, leg->first, leg->end);
    if (leg->transfer)
      LIST_PUSH(&simulator->arena, rank->run, (Posting){leg, action, 0});
    rank->leg++;
  }
  rank->unmet = rank->run.count;
  if (visitor && rank->unmet)
    visitor->post(visitor->context, stage);
  if (rank->unmet)
    LIST_PUSH(&simulator->arena, simulator->newly_posted, stage);
}

static Posting *first_unmet(const Rank *rank, TaskKind kind, int peer) {
  for (int i = 0; i < rank->run.count; i++) {
    Posting *posting = &rank->run.items[i];
    const Task *task = posting->leg->transfer;
    if (!posting->round && task->kind == kind && task->peer == peer)
      return posting;
  }
  return NULL;
}

static void describe(Simulator *simulator, int stage, const Posting *posting,
                     const char *const *names) {
  const Task *task = posting->leg->transfer;
  bool sends = task->kind == TASK_SEND;
  fprintf(simulator->errors, "  stage %d, in %s", stage,
          phase_name(posting->action.phase, &simulator->arena));
  if (phase_is_loop(posting->action.phase))
    fprintf(simulator->errors, " %d", posting->action.microbatch);
  fprintf(simulator->errors, ", %s %s %s stage %d\n", sends ? "sends" : "receives",
          names[task->nodes.items[0]->id], sends ? "to" : "from", task->peer);
}

static bool meet_sends(Simulator *simulator, int from, int to) {
  Rank *sender = &simulator->ranks[from], *receiver = &simulator->ranks[to];
  bool follows = false;
  Posting *send, *receive;
  while ((send = first_unmet(sender, TASK_SEND, to)) &&
         (receive = first_unmet(receiver, TASK_RECEIVE, from))) {
    const Node *expected = receive->leg->transfer->nodes.items[0]->operands[0];
    if (send->leg->transfer->nodes.items[0] != expected ||
        send->action.microbatch != receive->action.microbatch) {
      const char *const *names = module_value_names(simulator->module, &simulator->arena);
      fputs("error: in the plan, a send meets the wrong receive\n", simulator->errors);
      describe(simulator, from, send, names);
      describe(simulator, to, receive, names);
      return false;
    }
    if (simulator->visitor)
      simulator->visitor->meet(simulator->visitor->context, from, to, send->action.phase,
                               send->leg->end, follows);
    follows = true;
    send->round = receive->round = (int)max(sender->round, receiver->round);
    sender->unmet--;
    receiver->unmet--;
  }
  return true;
}

static bool find_partners(Simulator *simulator, int stage) {
  Rank *rank = &simulator->ranks[stage];
  for (int i = 0; i < rank->run.count; i++) {
    const Task *task = rank->run.items[i].leg->transfer;
    int peer = task->peer;
    if (rank->run.items[i].round)
      continue;
    if (!(task->kind == TASK_SEND ? meet_sends(simulator, stage, peer)
                                  : meet_sends(simulator, peer, stage)))
      return false;
    if (peer != stage && !simulator->ranks[peer].unmet)
      advance(simulator, peer);
  }
  if (!rank->unmet)
    advance(simulator, stage);
  return true;
}

static bool all_have_ended(Simulator *simulator) {
  const char *const *names = NULL;
  for (int stage = 0; stage < simulator->module->plan->stage_count; stage++) {
    const Rank *rank = &simulator->ranks[stage];
    if (rank->unmet && !names) {
      names = module_value_names(simulator->module, &simulator->arena);
      fputs("error: the plan deadlocks, where\n", simulator->errors);
    }
    for (int i = 0; rank->unmet && i < rank->run.count; i++)
      if (!rank->run.items[i].round)
        describe(simulator, stage, &rank->run.items[i], names);
  }
  return !names;
}

static ActionList due_actions(const Stage *stage, unsigned due, Arena *arena) {
  ActionList actions = {0};
  for (int i = 0; i < stage->timeline.count; i++)
    if (!(stage->timeline.items[i].timing & ~due))
      LIST_PUSH(arena, actions, stage->timeline.items[i]);
  return actions;
}

// With a visitor or for groups, it simulates one step, with the actions that are `due`.
static bool simulate(Simulator simulator, unsigned due) {
  const Module *module = simulator.module;
  simulator.ranks = ARENA_ARRAY(&simulator.arena, Rank, module->plan->stage_count);
  for (int stage = 0; stage < module->plan->stage_count; stage++) {
    Rank *rank = &simulator.ranks[stage];
    const Stage *plan = &module->plan->stages[stage];
    rank->actions = simulator.visitor || simulator.groups
                        ? due_actions(plan, due, &simulator.arena)
                        : stage_run(module, plan, &simulator.arena);
    rank->legs = arena_alloc(&simulator.arena, sizeof *rank->legs * (size_t)plan->phase_count);
    for (Phase phase = 0; phase < plan->phase_count; phase++)
      for (ActionPosition position = 0; position < ACTION_POSITIONS; position++)
        rank->legs[phase][position] = find_legs(&plan->phases[phase], position, &simulator.arena);
    advance(&simulator, stage);
  }
  bool sound = true;
  while (sound && simulator.newly_posted.count)
    sound = find_partners(&simulator, simulator.newly_posted.items[--simulator.newly_posted.count]);
  sound = sound && all_have_ended(&simulator);
  arena_free(&simulator.arena);
  return sound;
}

bool plan_simulate(const Module *module, const Visitor *visitor, FILE *errors) {
  return simulate((Simulator){.module = module, .visitor = visitor, .errors = errors},
                  TIMING_AHEAD);
}

const GroupList *plan_groups(const Module *module, unsigned due, Arena *arena) {
  GroupList *groups = ARENA_ARRAY(arena, GroupList, module->plan->stage_count);
  bool sound =
      simulate((Simulator){module, .groups = groups, .result_arena = arena, .errors = stderr}, due);
  assert(sound);
  return groups;
}
