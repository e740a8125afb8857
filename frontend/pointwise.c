// Operators and element-by-element functions. Compile-time numbers are folded in 64 bits; tensors
// get the casts that the IR's strict kinds need.
#include <assert.h>
#include <math.h>
#include <string.h>

#include "frontend/elaborator.h"
#include "ir/scalar.h"

enum { MAX_OPERANDS = 3 };

// The lowest dtype that an operation computes in, in the order bool, i32, f32.
static DType narrowest_dtype(Op op) {
  const OperandKinds takes = op_table[op].takes;
  if (takes == TAKES_ANY || takes == TAKES_BOOLEANS)
    return DTYPE_BOOL;
  return takes == TAKES_FLOATS && op != OP_FLOOR && op != OP_CEIL ? DTYPE_F32 : DTYPE_I32;
}

static Value fold_integers(Elaborator *e, Op op, int64_t a, int64_t b, Span span) {
  int64_t result = a;
  bool overflowed = false;
  switch (op) {
  case OP_EQ: return boolean_value(a == b, span);
  case OP_NE: return boolean_value(a != b, span);
  case OP_LT: return boolean_value(a < b, span);
  case OP_LE: return boolean_value(a <= b, span);
  case OP_AND: return boolean_value(a && b, span);
  case OP_OR: return boolean_value(a || b, span);
  case OP_NOT: return boolean_value(!a, span);
  case OP_ADD: overflowed = __builtin_add_overflow(a, b, &result); break;
  case OP_SUB: overflowed = __builtin_sub_overflow(a, b, &result); break;
  case OP_MUL: overflowed = __builtin_mul_overflow(a, b, &result); break;
  case OP_NEG: overflowed = __builtin_mul_overflow(a, -1, &result); break;
  case OP_ABS: overflowed = __builtin_mul_overflow(a, a < 0 ? -1 : 1, &result); break;
  case OP_SIGN: result = (a > 0) - (a < 0); break;
  case OP_MAXIMUM: result = a > b ? a : b; break;
  case OP_MINIMUM: result = a < b ? a : b; break;
  case OP_FLOOR_DIV:
  case OP_MOD: {
    assert(b);
    // C's own division of the lowest integer by -1 traps.
    int64_t rest = b == -1 ? 0 : a % b;
    bool rounded_up = rest && (rest < 0) != (b < 0);
    if (op == OP_MOD)
      result = rounded_up ? rest + b : rest;
    else if (b == -1)
      overflowed = __builtin_mul_overflow(a, -1, &result);
    else
      result = a / b - rounded_up;
    break;
  }
  case OP_FLOOR:
  case OP_CEIL: break;
  default: unhandled_op(op);
  }
  if (overflowed)
    FAIL(e, span,
         "the result does not fit in a 64-bit integer\n"
         "multiply an operand by 1.0 to compute with reals");
  return integer_value(result, span);
}

static Value fold_floats(Elaborator *e, Op op, double a, double b, Span span) {
  double result = scalar_apply(op, DTYPE_F32, (double[]){a, b});
  if (op_table[op].takes == TAKES_NUMBERS_TO_BOOLEAN)
    return boolean_value(result != 0, span);
  if (op == OP_FLOOR || op == OP_CEIL)
    return integer_value(as_whole(e, float_value(result, span), "the result"), span);
  if (isnan(result))
    FAIL(e, span, "%s(%g%s) is not a number", op_table[op].name, a,
         op_table[op].min_operands == 2 ? arena_printf(e->arena, ", %g", b) : "");
  return float_value(result, span);
}

static Value fold(Elaborator *e, Op op, const Value *operands, DType dtype, Span span) {
  Value first = operands[0], last = operands[op_table[op].min_operands - 1];
  if (op == OP_STOP_GRADIENT)
    return first;
  if (op == OP_SELECT) {
    Value chosen = operands[first.integer ? 1 : 2];
    if (dtype == DTYPE_F32)
      return float_value(as_float(e, chosen, "this"), span);
    return dtype == DTYPE_I32 ? integer_value(chosen.integer, span) : chosen;
  }
  if (dtype == DTYPE_F32)
    return fold_floats(e, op, as_float(e, first, "this"), as_float(e, last, "this"), span);
  return fold_integers(e, op, first.integer, last.integer, span);
}

// How many of the leading operands must be boolean.
static int test_count(Op op) {
  return op_table[op].takes == TAKES_BOOLEANS ? op_table[op].min_operands : op == OP_SELECT;
}

Value apply_pointwise(Elaborator *e, Op op, const Value *operands, Span span) {
  if ((op == OP_EQ || op == OP_NE) && operands[0].kind == VALUE_STRING) {
    const char *other = as_string(e, operands[1], "what a string is compared with");
    return boolean_value((strcmp(operands[0].string, other) == 0) == (op == OP_EQ), span);
  }

  int count = op_table[op].min_operands;
  Value numeric[MAX_OPERANDS] = {0};
  Node *nodes[MAX_OPERANDS] = {0};
  DType dtype = narrowest_dtype(op);
  bool known = true;
  for (int i = 0; i < count; i++) {
    if (i < test_count(op))
      nodes[i] = as_test(e, operands[i], op == OP_SELECT ? "the test" : "a logical operand");
    numeric[i] = as_numeric(e, operands[i]);
    dtype = wider_dtype(dtype, dtype_of(numeric[i]));
    known &= numeric[i].kind != VALUE_TENSOR;
  }
  // A tensor may be divided by 0 on the side that a select leaves.
  bool divides = op == OP_FLOOR_DIV || op == OP_MOD || (op == OP_DIV && known);
  if (divides && numeric[1].kind != VALUE_TENSOR && as_float(e, numeric[1], "this") == 0)
    FAIL(e, span, "division by zero");
  if (known)
    return fold(e, op, numeric, dtype, span);

  for (int i = test_count(op); i < count; i++)
    nodes[i] = as_node(e, numeric[i], dtype);
  bool rounds = op == OP_FLOOR || op == OP_CEIL;
  if (rounds && dtype == DTYPE_I32)
    return tensor_value(e, nodes[0], span);
  Node *result = build(&e->builder, op, count, nodes, NULL);
  return tensor_value(e, rounds ? build_cast(&e->builder, result, DTYPE_I32) : result, span);
}

Value apply_binary(Elaborator *e, Op op, Value a, Value b, Span span) {
  return apply_pointwise(e, op, (Value[MAX_OPERANDS]){a, b}, span);
}
