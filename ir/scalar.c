#include "ir/scalar.h"

#include <math.h>

static double wrap(int64_t number) {
  return (int32_t)(uint32_t)number;
}

static double apply_cast(DType result, double x) {
  if (result == DTYPE_BOOL)
    return x != 0;
  if (result == DTYPE_I32)
    return isnan(x) ? 0 : wrap((int64_t)fmax(INT32_MIN, fmin(INT32_MAX, x)));
  return x;
}

// clang-format off
#define FUNCTION(id, name, n, takes, cost, gradient, flags, meaning) case OP_##id: return (meaning);
#define OPERATOR(id, name, n, takes, cost, gradient, flags, meaning, _) case OP_##id: return (meaning);
// clang-format on

static double apply_meaning(Op op, DType result, double a, double b, double c) {
  switch (op) {
    MLC_FUNCTIONS(FUNCTION)
    MLC_OPERATORS(OPERATOR)
  case OP_CAST: return apply_cast(result, a);
  case OP_COPY:
  case OP_MATERIALIZE:
  case OP_STOP_GRADIENT:
  case OP_GRADIENT_OF:
  case OP_GRADIENT:
  case OP_APPORTION: return a;
  default: unhandled_op(op);
  }
}

double scalar_apply(Op op, DType result, const double *operands) {
  int count = op_table[op].min_operands;
  double a = operands[0], b = count > 1 ? operands[1] : 0;
  double value = apply_meaning(op, result, a, b, count > 2 ? operands[2] : 0);
  if (result != DTYPE_I32 || op_table[op].takes != TAKES_NUMBERS)
    return value;
  if (op == OP_MUL) // a double drops the low bits of a large product
    return wrap((int64_t)a * (int64_t)b);
  return isfinite(value) ? wrap((int64_t)value) : 0; // as after a division by 0
}
