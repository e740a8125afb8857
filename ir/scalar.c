#include "ir/scalar.h"

#include <math.h>

static int64_t floor_quotient(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t apply_to_integers(Op op, int64_t a, int64_t b) {
  switch (op) {
  case OP_ADD: return a + b;
  case OP_SUB: return a - b;
  case OP_MUL: return a * b;
  case OP_FLOOR_DIV: return b ? floor_quotient(a, b) : 0;
  default: return b ? a - b * floor_quotient(a, b) : 0;
  }
}

static double wrap(int64_t number) {
  return (int32_t)(uint32_t)number;
}

static double apply_arithmetic(Op op, Format result, double a, double b) {
  if (result == FORMAT_I32)
    return wrap(apply_to_integers(op, (int64_t)a, (int64_t)b));
  switch (op) {
  case OP_ADD: return a + b;
  case OP_SUB: return a - b;
  case OP_MUL: return a * b;
  case OP_FLOOR_DIV: return floor(a / b);
  default: return a - b * floor(a / b);
  }
}

static double apply_cast(Format result, double x) {
  if (result == FORMAT_BOOL)
    return x != 0;
  if (result == FORMAT_I32)
    return isnan(x) ? 0 : wrap((int64_t)fmax(INT32_MIN, fmin(INT32_MAX, x)));
  return x;
}

double scalar_apply(Op op, Format result, const double *operands) {
  double a = operands[0], b = op_table[op].min_operands > 1 ? operands[1] : 0;
  switch (op) {
  case OP_NEG: return result == FORMAT_I32 ? wrap(-(int64_t)a) : -a;
  case OP_ABS: return result == FORMAT_I32 ? wrap((int64_t)fabs(a)) : fabs(a);
  case OP_SIGN: return isnan(a) ? a : (a > 0) - (a < 0);
  case OP_ADD:
  case OP_SUB:
  case OP_MUL:
  case OP_FLOOR_DIV:
  case OP_MOD: return apply_arithmetic(op, result, a, b);
  case OP_MAXIMUM: return a > b || isnan(a) ? a : b;
  case OP_MINIMUM: return a < b || isnan(a) ? a : b;
  case OP_DIV: return a / b;
  case OP_POW: return pow(a, b);
  case OP_EXP: return exp(a);
  case OP_LOG: return log(a);
  case OP_SQRT: return sqrt(a);
  case OP_RSQRT: return 1 / sqrt(a);
  case OP_TANH: return tanh(a);
  case OP_SIGMOID: return 1 / (1 + exp(-a));
  case OP_ERF: return erf(a);
  case OP_SIN: return sin(a);
  case OP_COS: return cos(a);
  case OP_FLOOR: return floor(a);
  case OP_CEIL: return ceil(a);
  case OP_EQ: return a == b;
  case OP_NE: return a != b;
  case OP_LT: return a < b;
  case OP_LE: return a <= b;
  case OP_AND: return a != 0 && b != 0;
  case OP_OR: return a != 0 || b != 0;
  case OP_NOT: return a == 0;
  case OP_SELECT: return a != 0 ? b : operands[2];
  case OP_CAST: return apply_cast(result, a);
  default: return a;
  }
}
