// Chooses which values a CPU row kernel caches between its sweeps over a row, and does not
// recompute. In a softmax, exp(x - max) is stored by the sweep that sums it, and read back by the
// one that divides.
#include "codegen/c_rows.h"

#include <stdlib.h>

// The arrays lie on a thread's stack, and should stay in its L2 cache.
enum { MAX_KEPT_ELEMENTS = 32768 };

typedef struct {
  const Nest *nest;
  int lane, sweep;
  int *first_sweep;   // by id: the first whose body has the value, plus one
  bool *is_expensive; // by id
  bool *is_needed;    // by id, in the current sweep
  int64_t room;
  KeptRows rows;
} Keeper;

static bool varies(const Keeper *keeper, const Value *value) {
  return value->loops >> keeper->lane & 1;
}

static bool is_slow(const Keeper *keeper, const Value *value) {
  if (value->kind == VALUE_LOAD) {
    bool gathers = llabs(value->index->strides[keeper->lane]) > 1;
    for (int i = 0; i < value->index->terms.count; i++)
      gathers |= varies(keeper, value->index->terms.items[i].value);
    return gathers;
  }
  return value->kind == VALUE_RANDOM ||
         (value->kind == VALUE_COMPUTE && op_table[value->op].cost >= op_table[OP_EXP].cost);
}

// Operands have lower ids than their users.
static void find_expensive(Keeper *keeper) {
  for (int id = 0; id < keeper->nest->values.count; id++) {
    const Value *value = keeper->nest->values.items[id];
    if (!varies(keeper, value) || value->kind == VALUE_REDUCE)
      continue;
    keeper->is_expensive[id] = is_slow(keeper, value);
    for (int i = 0; i < value->operand_count; i++)
      keeper->is_expensive[id] |= keeper->is_expensive[value->operands[i]->id];
  }
}

static bool is_read_back(Keeper *keeper, const Value *value) {
  int first = keeper->first_sweep[value->id] - 1, *kept_from = &keeper->rows.kept_from[value->id];
  int64_t length = keeper->nest->loops[keeper->lane].extent;
  if (*kept_from < 0 && keeper->is_expensive[value->id] && first >= 0 && keeper->room >= length) {
    *kept_from = first;
    keeper->room -= length;
  }
  return *kept_from >= 0;
}

static void need_sources(Keeper *keeper, const Value *value);

static void need(Keeper *keeper, const Value *value) {
  if (keeper->is_needed[value->id] || value->kind == VALUE_REDUCE)
    return;
  keeper->is_needed[value->id] = true;
  if (!is_read_back(keeper, value))
    need_sources(keeper, value);
}

static void need_sources(Keeper *keeper, const Value *value) {
  for (int i = 0; i < value->operand_count; i++)
    need(keeper, value->operands[i]);
  for (int i = 0; value->index && i < value->index->terms.count; i++)
    need(keeper, value->index->terms.items[i].value);
}

static bool has_effect(const Value *value) {
  return value->kind >= VALUE_REDUCE;
}

static void trim_sweep(Keeper *keeper, Arena *arena) {
  const ValueList *body = &keeper->nest->sweeps.items[keeper->sweep].body;
  keeper->is_needed = ARENA_ARRAY(arena, bool, keeper->nest->values.count);
  for (int i = 0; i < body->count; i++)
    if (has_effect(body->items[i]))
      need_sources(keeper, body->items[i]);
  for (int i = 0; i < body->count; i++) {
    Value *value = body->items[i];
    if (!has_effect(value) && !keeper->is_needed[value->id])
      continue;
    LIST_PUSH(arena, keeper->rows.bodies[keeper->sweep], value);
    if (!keeper->first_sweep[value->id])
      keeper->first_sweep[value->id] = keeper->sweep + 1;
  }
}

KeptRows keep_rows(const Nest *nest, Arena *arena) {
  int count = nest->values.count, lane = nest->loop_count - 1;
  bool is_one_run = lane == nest->outer_count && !nest->loops[lane].run;
  Keeper keeper = {
      nest,
      lane,
      .first_sweep = ARENA_ARRAY(arena, int, count),
      .is_expensive = ARENA_ARRAY(arena, bool, count),
      .room = is_one_run ? MAX_KEPT_ELEMENTS : 0,
      .rows = {ARENA_ARRAY(arena, int, count), ARENA_ARRAY(arena, ValueList, nest->sweeps.count)}};
  for (int id = 0; id < count; id++)
    keeper.rows.kept_from[id] = -1;
  find_expensive(&keeper);
  for (; keeper.sweep < nest->sweeps.count; keeper.sweep++)
    trim_sweep(&keeper, arena);
  return keeper.rows;
}
