// Turns a lowering's values into a finished nest. It removes dead values, coalesces loops that walk
// memory as one ([8][128] becomes [1024]), hoists what is invariant in a row, and lists the
// statements of each sweep.
#include <inttypes.h>
#include <string.h>

#include "codegen/lower/lowering.h"
#include "support/numbers.h"

enum { MAX_INLINED = 4, ROW_RUN_MULTIPLE = 64 };

static int input_count(const Value *value) {
  return value->operand_count + (value->index ? value->index->terms.count : 0);
}

// The operands, then the terms of the index.
static Value *input_of(const Value *value, int i) {
  return i < value->operand_count ? value->operands[i]
                                  : value->index->terms.items[i - value->operand_count].value;
}

static void keep_live_values(Lowering *lowering) {
  const ValueList *values = &lowering->values;
  bool *live = ARENA_ARRAY(lowering->arena, bool, values->count);
  for (int id = values->count - 1; id >= 0; id--) {
    const Value *value = values->items[id];
    live[id] |= value->kind >= VALUE_STORE;
    for (int i = 0; live[id] && i < input_count(value); i++)
      live[input_of(value, i)->id] = true;
  }
  Nest *nest = lowering->nest;
  for (int id = 0; id < values->count; id++) {
    if (live[id]) {
      values->items[id]->id = nest->values.count;
      LIST_PUSH(lowering->arena, nest->values, values->items[id]);
    }
  }
}

static bool any_access_runs_along(const Nest *nest, int loop) {
  for (int id = 0; id < nest->values.count; id++) {
    const Value *value = nest->values.items[id];
    if (value->parameter && value->kind != VALUE_RANDOM && value->index &&
        value->index->strides[loop] == 1)
      return true;
  }
  return false;
}

// A row's loops follow its operand's type, while what it loads may all lie in another order.
static void orient_row_along_memory(Nest *nest) {
  const int last = nest->loop_count - 1;
  int along = last;
  while (along >= nest->outer_count && !any_access_runs_along(nest, along))
    along--;
  if (along == last || along < nest->outer_count)
    return;
  const Loop loop = nest->loops[along];
  nest->loops[along] = nest->loops[last];
  nest->loops[last] = loop;
  for (int id = 0; id < nest->values.count; id++) {
    Index *index = nest->values.items[id]->index;
    if (index) {
      const int64_t stride = index->strides[along];
      index->strides[along] = index->strides[last];
      index->strides[last] = stride;
    }
  }
}

static bool can_merge(const Nest *nest, int loop) {
  for (int id = 0; id < nest->values.count; id++) {
    const Index *index = nest->values.items[id]->index;
    if (index && index->strides[loop] != index->strides[loop + 1] * nest->loops[loop + 1].extent)
      return false;
  }
  return true;
}

static void merge_loops(Nest *nest, int first) {
  for (int loop = nest->loop_count - 2; loop >= first; loop--) {
    if (loop == nest->outer_count - 1 || !can_merge(nest, loop))
      continue;
    size_t later = (size_t)(MAX_LOOPS - loop - 1);
    nest->loops[loop + 1].extent *= nest->loops[loop].extent;
    memmove(&nest->loops[loop], &nest->loops[loop + 1], later * sizeof(Loop));
    for (int id = 0; id < nest->values.count; id++) {
      Index *index = nest->values.items[id]->index;
      if (index)
        memmove(&index->strides[loop], &index->strides[loop + 1], later * sizeof(int64_t));
    }
    nest->loop_count--;
    nest->outer_count -= loop < nest->outer_count;
  }
}

// Cuts the outermost inner loop that is long enough, or else the longest.
static void cut_into_parts(Nest *nest) {
  int64_t parts = nest->loops[0].extent;
  int cut = nest->outer_count;
  for (int i = cut + 1; i < nest->loop_count && nest->loops[cut].extent < parts; i++)
    if (nest->loops[i].extent > nest->loops[cut].extent)
      cut = i;
  Loop *loop = &nest->loops[cut];
  loop->run = divide_up(loop->extent, parts);
  if (nest->kind == NEST_ROW && cut == nest->loop_count - 1)
    loop->run = divide_up(loop->run, ROW_RUN_MULTIPLE) * ROW_RUN_MULTIPLE;
  nest->loops[0].extent = divide_up(loop->extent, loop->run);
  if (nest->loops[0].extent == 1)
    loop->run = 0;
}

int64_t nest_points(const Nest *nest, int first, int end) {
  int64_t points = 1;
  for (int i = first; i < end; i++)
    points *= nest->loops[i].run ? nest->loops[i].run : nest->loops[i].extent;
  return points;
}

static unsigned first_loops(int count) {
  return (1U << count) - 1;
}

static void find_dependences(Lowering *lowering) {
  Nest *nest = lowering->nest;
  unsigned outer = first_loops(nest->outer_count), all = first_loops(nest->loop_count);
  for (int id = 0; id < nest->values.count; id++) {
    Value *value = nest->values.items[id];
    for (int i = 0; value->index && i < nest->loop_count; i++)
      value->loops |= value->index->strides[i] ? 1U << i : 0;
    for (int i = 0; i < input_count(value); i++) {
      const Value *input = input_of(value, i);
      value->loops |= input->kind == VALUE_REDUCE ? outer : input->loops;
      value->sweep = input->sweep > value->sweep ? input->sweep : value->sweep;
    }
    if (value->kind == VALUE_REDUCE) {
      value->loops = all;
      value->sweep++;
    } else if (value->kind == VALUE_STORE || value->kind == VALUE_ADD_TO) {
      value->loops = outer;
    }
  }
  for (int i = 0; i < lowering->in_body.count; i++) {
    Value *effect = lowering->in_body.items[i];
    if (effect->kind != VALUE_GUARD)
      effect->loops = all;
    if (nest->kind == NEST_COLUMN)
      effect->sweep = 0;
  }
}

// A short expression with one use goes into its user, unless it could be lifted out of a loop.
static void choose_inlined(Nest *nest, Arena *arena) {
  int *uses = ARENA_ARRAY(arena, int, nest->values.count);
  int *sizes = ARENA_ARRAY(arena, int, nest->values.count);
  for (int id = 0; id < nest->values.count; id++)
    for (int i = 0; i < input_count(nest->values.items[id]); i++)
      uses[input_of(nest->values.items[id], i)->id]++;
  for (int id = 0; id < nest->values.count; id++) {
    Value *value = nest->values.items[id];
    value->inlined = value->kind == VALUE_CONSTANT || value->kind == VALUE_NUMBER;
    sizes[id] = 1;
    for (int i = 0; i < value->operand_count; i++) {
      Value *operand = value->operands[i];
      if ((operand->kind == VALUE_COMPUTE || operand->kind == VALUE_POSITION) &&
          uses[operand->id] == 1 && operand->loops == value->loops &&
          sizes[id] + sizes[operand->id] <= MAX_INLINED) {
        operand->inlined = true;
        sizes[id] += sizes[operand->id];
      }
    }
  }
}

typedef struct {
  Arena *arena;
  unsigned inner_loops;
  ValueList *list;
  ValueList *before;        // where what varies with no inner loop goes instead; may be NULL
  const ValueList **listed; // by id: the latest list that has it
  bool *in_scope;           // by id: in some `before`
} Lister;

static void list_value(Lister *lister, Value *value);

static void list_inputs(Lister *lister, const Value *value) {
  for (int i = 0; i < input_count(value); i++)
    if (input_of(value, i)->kind != VALUE_REDUCE)
      list_value(lister, input_of(value, i));
}

static void list_value(Lister *lister, Value *value) {
  if (lister->in_scope[value->id] || lister->listed[value->id] == lister->list)
    return;
  list_inputs(lister, value);
  if (value->inlined)
    return;
  ValueList *list = lister->list;
  if (lister->before && !(value->loops & lister->inner_loops)) {
    list = lister->before;
    lister->in_scope[value->id] = true;
  }
  lister->listed[value->id] = list;
  LIST_PUSH(lister->arena, *list, value);
}

// A guard comes as early as it can, and stores come after every load.
static void list_effects(Lister *lister, const ValueList *effects) {
  for (int i = 0; i < effects->count; i++) {
    Value *effect = effects->items[i];
    if (effect->kind == VALUE_GUARD || effect->kind == VALUE_REDUCE)
      list_value(lister, effect);
    else
      list_inputs(lister, effect);
  }
  for (int i = 0; i < effects->count; i++)
    list_value(lister, effects->items[i]);
}

static ValueList effects_in_sweep(const Lowering *lowering, int sweep) {
  ValueList effects = {0};
  const ValueList *values = &lowering->nest->values;
  for (int i = 0; i < lowering->in_body.count; i++) // a guard holds for the reductions too
    if (lowering->in_body.items[i]->kind == VALUE_GUARD && !sweep)
      LIST_PUSH(lowering->arena, effects, lowering->in_body.items[i]);
  for (int id = 0; id < values->count; id++)
    if (values->items[id]->kind == VALUE_REDUCE && values->items[id]->sweep == sweep + 1)
      LIST_PUSH(lowering->arena, effects, values->items[id]);
  for (int i = 0; i < lowering->in_body.count; i++)
    if (lowering->in_body.items[i]->sweep == sweep)
      LIST_PUSH(lowering->arena, effects, lowering->in_body.items[i]);
  return effects;
}

static void list_statements(Lowering *lowering) {
  Nest *nest = lowering->nest;
  Arena *arena = lowering->arena;
  while (effects_in_sweep(lowering, nest->sweeps.count).count ||
         (nest->kind != NEST_MAP && !nest->sweeps.count))
    LIST_PUSH(arena, nest->sweeps, (Sweep){0});
  Lister lister = {.arena = arena,
                   .inner_loops = ~first_loops(nest->outer_count),
                   .listed = ARENA_ARRAY(arena, const ValueList *, nest->values.count),
                   .in_scope = ARENA_ARRAY(arena, bool, nest->values.count)};
  for (int i = 0; i < nest->sweeps.count; i++) {
    lister.list = &nest->sweeps.items[i].body;
    lister.before = nest->kind == NEST_ROW ? &nest->sweeps.items[i].before : NULL;
    ValueList effects = effects_in_sweep(lowering, i);
    list_effects(&lister, &effects);
  }
  lister.list = &nest->after;
  lister.before = NULL;
  list_effects(&lister, &lowering->in_after);
}

// What is only read comes first.
static void list_parameters(Nest *nest, Arena *arena) {
  for (int written = 0; written < 2; written++) {
    for (int id = 0; id < nest->values.count; id++) {
      Parameter *parameter = nest->values.items[id]->parameter;
      bool wanted = parameter && parameter->written == written;
      for (int i = 0; wanted && i < nest->parameters.count; i++)
        wanted = nest->parameters.items[i] != parameter;
      if (wanted)
        LIST_PUSH(arena, nest->parameters, parameter);
    }
  }
}

static const char *describe(const Nest *nest, Arena *arena) {
  static const char *const kinds[] = {
      [NEST_MAP] = "Elementwise over", [NEST_ROW] = "Rows", [NEST_COLUMN] = "Columns"};
  const char *text = kinds[nest->kind];
  for (int i = 0; i < nest->loop_count; i++) {
    const char *separator = i == nest->outer_count ? "], each along [" : i ? ", " : " [";
    text = arena_printf(arena, "%s%s%" PRId64, text, separator, nest_points(nest, i, i + 1));
  }
  return arena_printf(arena, "%s].", text);
}

Nest *lowering_finish(Lowering *lowering) {
  Nest *nest = lowering->nest;
  keep_live_values(lowering);
  merge_loops(nest, lowering->has_parts);
  if (nest->kind == NEST_ROW) {
    orient_row_along_memory(nest);
    merge_loops(nest, lowering->has_parts);
  }
  if (lowering->has_parts)
    cut_into_parts(nest);
  // Half the range, so that a printer may round an extent up.
  nest->wide |= nest_points(nest, 0, nest->loop_count) > INT32_MAX / 2;
  find_dependences(lowering);
  choose_inlined(nest, lowering->arena);
  list_statements(lowering);
  list_parameters(nest, lowering->arena);
  nest->summary = describe(nest, lowering->arena);
  return nest;
}
