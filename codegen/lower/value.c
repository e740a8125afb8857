// Builds a nest's indices, parameters and values, with constant folding and value numbering: asking
// for the same value twice gives the same one.
#include <string.h>

#include "codegen/lower/lowering.h"
#include "ir/scalar.h"

enum { WIDEST_ALIGNMENT = 16 };

static Index *new_index(Lowering *lowering, int64_t base) {
  Index *index = ARENA_NEW(lowering->arena, Index);
  index->base = base;
  return index;
}

const Index *index_constant(Lowering *lowering, int64_t base) {
  return new_index(lowering, base);
}

const Index *index_of_loop(Lowering *lowering, int loop) {
  Index *index = new_index(lowering, 0);
  index->strides[loop] = 1;
  return index;
}

const Index *index_of_value(Lowering *lowering, Value *value) {
  if (value->kind == VALUE_CONSTANT)
    return new_index(lowering, (int64_t)value->number);
  Index *index = new_index(lowering, 0);
  LIST_PUSH(lowering->arena, index->terms, (Term){value, 1});
  return index;
}

const Index *index_add(Lowering *lowering, const Index *a, const Index *b, int64_t factor) {
  Index *sum = new_index(lowering, a->base + b->base * factor);
  for (int i = 0; i < MAX_LOOPS; i++)
    sum->strides[i] = a->strides[i] + b->strides[i] * factor;
  for (int i = 0; i < a->terms.count; i++)
    LIST_PUSH(lowering->arena, sum->terms, a->terms.items[i]);
  for (int i = 0; i < b->terms.count; i++)
    LIST_PUSH(lowering->arena, sum->terms,
              (Term){b->terms.items[i].value, b->terms.items[i].stride * factor});
  return sum;
}

bool index_is_constant(const Index *index) {
  for (int i = 0; i < MAX_LOOPS; i++)
    if (index->strides[i])
      return false;
  return !index->terms.count;
}

// The largest power of two that divides the position times `unit` on every rank.
static int alignment_of(const Position *position, int unit) {
  uint64_t bits = (uint64_t)position->base * (uint64_t)unit | WIDEST_ALIGNMENT;
  for (Axis axis = 0; axis < AXIS_COUNT; axis++)
    bits |= (uint64_t)position->step[axis] * (uint64_t)unit;
  return (int)(bits & -bits);
}

static Parameter *parameter_like(Lowering *lowering, Parameter wanted) {
  const KernelArgument *argument = &wanted.argument;
  int64_t key[5 + AXIS_COUNT] = {argument->kind, argument->node ? argument->node->id : 0,
                                 wanted.dtype, wanted.multiple, argument->number.base};
  memcpy(&key[5], argument->number.step, sizeof argument->number.step);
  void **slot = table_slot(&lowering->known_parameters, key, sizeof key);
  if (!*slot)
    *slot = memcpy(ARENA_NEW(lowering->arena, Parameter), &wanted, sizeof wanted);
  return *slot;
}

Parameter *buffer_parameter(Lowering *lowering, const Node *node) {
  DType dtype = node->type->dtype;
  int multiple = alignment_of(&lowering->storage[node->id].offset, dtype_bytes(dtype));
  return parameter_like(lowering, (Parameter){.name = node->name,
                                              .argument = {ARGUMENT_BUFFER, .node = node},
                                              .dtype = dtype,
                                              .multiple = multiple});
}

Parameter *workspace_part(Lowering *lowering, const char *name, DType dtype, int64_t offset) {
  const KernelArgument argument = {.kind = ARGUMENT_WORKSPACE, .number.base = offset};
  return parameter_like(lowering, (Parameter){.name = name,
                                              .argument = argument,
                                              .dtype = dtype,
                                              .multiple = WIDEST_ALIGNMENT});
}

Parameter *workspace_parameter(Lowering *lowering, DType dtype) {
  return workspace_part(lowering, "partials", dtype, 0);
}

static Parameter *number_parameter(Lowering *lowering, const char *name, Position number,
                                   int multiple) {
  return parameter_like(lowering, (Parameter){.name = name,
                                              .argument = {ARGUMENT_NUMBER, .number = number},
                                              .dtype = DTYPE_I32,
                                              .multiple = multiple});
}

static Value *value_like(Lowering *lowering, Value wanted, const Index *index) {
  enum { FIXED = 9 };
  int count = index ? FIXED + MAX_LOOPS + 2 * index->terms.count : FIXED;
  int64_t *key = ARENA_ARRAY(lowering->arena, int64_t, count);
  key[0] = wanted.kind;
  key[1] = wanted.dtype;
  key[2] = wanted.op;
  key[3] = (int64_t)(intptr_t)wanted.parameter;
  memcpy(&key[4], &wanted.number, sizeof wanted.number);
  for (int i = 0; i < wanted.operand_count; i++)
    key[5 + i] = wanted.operands[i]->id;
  if (index) {
    key[FIXED - 1] = index->base;
    memcpy(&key[FIXED], index->strides, sizeof index->strides);
    for (int i = 0; i < index->terms.count; i++) {
      key[FIXED + MAX_LOOPS + 2 * i] = index->terms.items[i].value->id;
      key[FIXED + MAX_LOOPS + 2 * i + 1] = index->terms.items[i].stride;
    }
  }
  void **slot = table_slot(&lowering->known_values, key, sizeof *key * (size_t)count);
  if (*slot)
    return *slot;

  Value *value = *slot = ARENA_NEW(lowering->arena, Value);
  *value = wanted;
  value->id = lowering->values.count;
  value->name =
      value->parameter && value->kind == VALUE_LOAD ? value->parameter->name : lowering->name;
  if (index) { // a copy of its own, since merging loops rewrites it
    value->index = ARENA_NEW(lowering->arena, Index);
    *value->index = *index;
  }
  LIST_PUSH(lowering->arena, lowering->values, value);
  return value;
}

static DType widened(DType dtype) {
  return dtype_is_floating(dtype) ? DTYPE_F32 : dtype == DTYPE_BIT ? DTYPE_I32 : dtype;
}

const Index *index_of_number(Lowering *lowering, Position number, bool for_address) {
  Parameter *parameter =
      number_parameter(lowering, "start", number, for_address ? alignment_of(&number, 1) : 1);
  Value wanted = {.kind = VALUE_NUMBER, .dtype = DTYPE_I32, .parameter = parameter};
  return index_of_value(lowering, value_like(lowering, wanted, NULL));
}

Value *value_constant(Lowering *lowering, DType dtype, double number) {
  Value wanted = {.kind = VALUE_CONSTANT, .dtype = widened(dtype), .number = number};
  return value_like(lowering, wanted, NULL);
}

Value *value_position(Lowering *lowering, const Index *index) {
  if (index_is_constant(index))
    return value_constant(lowering, DTYPE_I32, (double)index->base);
  return value_like(lowering, (Value){.kind = VALUE_POSITION, .dtype = DTYPE_I32}, index);
}

Value *value_random(Lowering *lowering, uint64_t key, Value *step, const Index *index) {
  Value wanted = {.kind = VALUE_RANDOM,
                  .dtype = DTYPE_F32,
                  .operand_count = 1,
                  .operands = {step},
                  .parameter =
                      number_parameter(lowering, "key", (Position){.base = (int64_t)key}, 1)};
  return value_like(lowering, wanted, index);
}

Value *value_load(Lowering *lowering, Parameter *parameter, const Index *index) {
  Value wanted = {.kind = VALUE_LOAD, .dtype = widened(parameter->dtype), .parameter = parameter};
  return value_like(lowering, wanted, index);
}

static bool is_comparison(Op op) {
  return op == OP_EQ || op == OP_NE || op == OP_LT || op == OP_LE;
}

// Unrolled loops make constants that `simplify` never saw.
Value *value_pointwise(Lowering *lowering, Op op, DType dtype, int count, Value *const *operands) {
  Value wanted = {.kind = VALUE_COMPUTE, .dtype = widened(dtype), .op = op};
  double numbers[COUNT_OF(wanted.operands)] = {0};
  bool constant = true;
  for (int i = 0; i < count; i++) {
    wanted.operands[wanted.operand_count++] = operands[i];
    numbers[i] = operands[i]->number;
    constant &= operands[i]->kind == VALUE_CONSTANT;
  }
  if (constant)
    return value_constant(lowering, dtype, scalar_apply(op, dtype, numbers));
  if (op == OP_SELECT && operands[0]->kind == VALUE_CONSTANT)
    return wanted.operands[numbers[0] != 0 ? 1 : 2];
  if (op == OP_CAST && operands[0]->dtype == wanted.dtype)
    return operands[0];
  if (is_comparison(op) && operands[0] == operands[1] && operands[0]->dtype != DTYPE_F32)
    return value_constant(lowering, DTYPE_BOOL, op == OP_EQ || op == OP_LE);
  return value_like(lowering, wanted, NULL);
}

Value *value_binary(Lowering *lowering, Op op, Value *a, Value *b) {
  return value_pointwise(lowering, op, is_comparison(op) ? DTYPE_BOOL : a->dtype, 2,
                         (Value *[]){a, b});
}

Value *value_select(Lowering *lowering, Value *test, Value *a, Value *b) {
  return value_pointwise(lowering, OP_SELECT, a->dtype, 3, (Value *[]){test, a, b});
}

Value *value_cast(Lowering *lowering, Value *x, DType dtype) {
  return value_pointwise(lowering, OP_CAST, dtype, 1, &x);
}

static Value unary(ValueKind kind, Value *x) {
  return (Value){.kind = kind, .dtype = x->dtype, .operand_count = 1, .operands = {x}};
}

Value *value_reduce(Lowering *lowering, Op op, Value *x) {
  Value wanted = unary(VALUE_REDUCE, x);
  wanted.op = op;
  return value_like(lowering, wanted, NULL);
}

Value *value_guard(Lowering *lowering, Value *test) {
  return value_like(lowering, unary(VALUE_GUARD, test), NULL);
}

Value *value_store(Lowering *lowering, ValueKind kind, Parameter *parameter, const Index *index,
                   Value *x) {
  Value wanted = unary(kind, x);
  wanted.parameter = parameter;
  parameter->written = true;
  return value_like(lowering, wanted, index);
}
