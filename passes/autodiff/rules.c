// Where a slope can be had from the result or from the operand, the rules take the result, which
// the next operation often needs too: fewer forward values then wait for the backward pass.
#include "passes/autodiff/rules.h"

#include <math.h>

// A stack with this many parts is always cheaper than a comparison for each element.
enum { FEW_PARTS = 8 };

static Gradient ungated(Node *value) {
  return (Gradient){value, NULL};
}

static Node *real(const Derivation *at, double number) {
  return build_real(at->builder, number);
}

static Node *unary(const Derivation *at, Op op, Node *x) {
  return build_unary(at->builder, op, x);
}

static Node *binary(const Derivation *at, Op op, Node *a, Node *b) {
  return build_binary(at->builder, op, a, b);
}

static Node *scaled(const Derivation *at, Node *x, double factor) {
  return binary(at, OP_MUL, x, real(at, factor));
}

static Gradient times_slope(const Derivation *at, Node *slope) {
  return ungated(binary(at, OP_MUL, at->gradient, slope));
}

// The gradient of a sum, a broadcast or an identity is the result's, with other dimensions.
static Gradient rule_through(const Derivation *at, int operand) {
  (void)operand;
  return ungated(at->gradient);
}

static Gradient rule_negate(const Derivation *at, int operand) {
  bool negated = at->node->op == OP_NEG || operand == 1;
  return ungated(negated ? unary(at, OP_NEG, at->gradient) : at->gradient);
}

static Gradient rule_mul(const Derivation *at, int operand) {
  return times_slope(at, at->node->operands[1 - operand]);
}

static Gradient rule_div(const Derivation *at, int operand) {
  Node *divisor = at->node->operands[1];
  if (operand == 0 && divisor->op == OP_CONST)
    return ungated(scaled(at, at->gradient, 1 / divisor->attr->number));
  if (operand == 0)
    return ungated(binary(at, OP_DIV, at->gradient, divisor));
  Node *weighted = binary(at, OP_MUL, at->gradient, at->node);
  if (!at->gated) { // divide once for each divisor, after the sum
    Shape spread = shape_minus(&weighted->type->shape, &divisor->type->shape);
    weighted = build_reduce(at->builder, OP_SUM, weighted, &spread);
  }
  return ungated(unary(at, OP_NEG, binary(at, OP_DIV, weighted, divisor)));
}

static Gradient rule_mod(const Derivation *at, int operand) {
  if (operand == 0)
    return ungated(at->gradient);
  Node *quotient = binary(at, OP_FLOOR_DIV, at->node->operands[0], at->node->operands[1]);
  return times_slope(at, unary(at, OP_NEG, quotient));
}

// x^0 does not vary with x, nor 0^y with y, although both formulas give NaN at 0.
static Gradient rule_pow(const Derivation *at, int operand) {
  Node *base = at->node->operands[0], *exponent = at->node->operands[1];
  Node *slope;
  if (operand == 0) {
    Node *lower = binary(at, OP_SUB, exponent, real(at, 1));
    slope = binary(at, OP_MUL, binary(at, OP_POW, base, lower), exponent);
  } else {
    slope = binary(at, OP_MUL, at->node, unary(at, OP_LOG, base));
  }
  Gradient gradient = times_slope(at, slope);
  gradient.gate = binary(at, OP_NE, operand == 0 ? exponent : base, real(at, 0));
  return gradient;
}

// It is 0 at NaN, so that a gradient of 0 from a masked element stays 0.
static Node *slope_of_abs(const Derivation *at, Node *x) {
  return build_select(at->builder, binary(at, OP_EQ, x, x), unary(at, OP_SIGN, x), real(at, 0));
}

static Node *slope_of_function(const Derivation *at) {
  Node *x = at->node->operands[0], *y = at->node;
  switch (y->op) {
  case OP_EXP: return y;
  case OP_SQRT: return binary(at, OP_DIV, real(at, 0.5), y);
  case OP_RSQRT: return scaled(at, binary(at, OP_MUL, binary(at, OP_MUL, y, y), y), -0.5);
  case OP_TANH: {
    Node *square = binary(at, OP_MUL, y, y);
    return binary(at, OP_SUB, real(at, 1), square);
  }
  case OP_SIGMOID: return binary(at, OP_MUL, y, binary(at, OP_SUB, real(at, 1), y));
  case OP_ERF:
    return scaled(at, unary(at, OP_EXP, unary(at, OP_NEG, binary(at, OP_MUL, x, x))), M_2_SQRTPI);
  case OP_SIN: return unary(at, OP_COS, x);
  case OP_COS: return unary(at, OP_NEG, unary(at, OP_SIN, x));
  default: return slope_of_abs(at, x);
  }
}

static Gradient rule_function(const Derivation *at, int operand) {
  (void)operand;
  return times_slope(at, slope_of_function(at));
}

static Gradient rule_log(const Derivation *at, int operand) {
  return ungated(binary(at, OP_DIV, at->gradient, at->node->operands[operand]));
}

static Gradient rule_select(const Derivation *at, int operand) {
  Node *test = at->node->operands[0];
  return (Gradient){at->gradient, operand == 1 ? test : unary(at, OP_NOT, test)};
}

static Gradient rule_extreme_of_two(const Derivation *at, int operand) {
  Node *own = at->node->operands[operand], *other = at->node->operands[1 - operand];
  Node *tied = binary(at, OP_EQ, own, other);
  Node *half = scaled(at, at->gradient, 0.5);
  Node *share = build_select(at->builder, tied, half, at->gradient);
  bool largest = at->node->op == OP_MAXIMUM;
  return (Gradient){share, binary(at, OP_LE, largest ? other : own, largest ? own : other)};
}

// The forward pass may have taken its extreme before x was rounded, and then no stored element
// would equal it. So the extreme is taken again, of the very bits that it is compared with.
static Gradient rule_extreme(const Derivation *at, int operand) {
  const Shape *over = &at->node->attr->over;
  Node *x = unary(at, OP_MATERIALIZE, at->node->operands[operand]);
  Node *hit = binary(at, OP_EQ, x, build_reduce(at->builder, at->node->op, x, over));
  Node *ties = build_reduce(at->builder, OP_SUM, build_cast(at->builder, hit, FORMAT_F32), over);
  return (Gradient){binary(at, OP_DIV, at->gradient, ties), hit};
}

static bool is_mostly_sliced(const Derivation *at, const Node *x, const Dim *dim) {
  const NodeList *users = &at->users[x->id];
  int64_t slices = 0;
  for (int i = 0; i < users->count; i++)
    slices += users->items[i]->op == OP_SLICE && users->items[i]->attr->dim == dim;
  return 2 * slices >= dim->size;
}

// `simplify` merges the stacks that the slices of one value give.
static Gradient rule_slice(const Derivation *at, int operand) {
  Dim *dim = at->node->attr->dim;
  int64_t index = at->node->attr->index;
  if (dim->size > FEW_PARTS && !is_mostly_sliced(at, at->node->operands[operand], dim)) {
    Node *position = build_constant(at->builder, FORMAT_I32, (double)index);
    return (Gradient){at->gradient, binary(at, OP_EQ, build_iota(at->builder, dim), position)};
  }
  Node **parts = ARENA_ARRAY(&at->builder->module->arena, Node *, dim->size);
  Node *zero = real(at, 0);
  for (int64_t i = 0; i < dim->size; i++)
    parts[i] = i == index ? at->gradient : zero;
  return ungated(build_stack(at->builder, dim, parts));
}

static Gradient rule_stack(const Derivation *at, int operand) {
  return ungated(build_slice(at->builder, at->gradient, at->node->attr->dim, operand));
}

static Gradient rule_rename(const Derivation *at, int operand) {
  (void)operand;
  const Attributes *attr = at->node->attr;
  return ungated(build_rename(at->builder, at->gradient, &attr->onto, &attr->over));
}

static Gradient rule_dot(const Derivation *at, int operand) {
  Node *own = at->node->operands[operand], *other = at->node->operands[1 - operand];
  Shape over = shape_minus(&other->type->shape, &own->type->shape);
  return over.rank ? ungated(build_dot(at->builder, at->gradient, other, &over))
                   : times_slope(at, other);
}

static Gradient rule_attention(const Derivation *at, int operand) {
  Node *y = at->node;
  Node *operands[8] = {y->operands[0], y->operands[1], y->operands[2], y, at->lse, at->gradient};
  int count = op_table[OP_ATTENTION_DQ].min_operands;
  for (int i = attention_real_operands(y); i < y->operand_count; i++)
    operands[count++] = y->operands[i];
  return ungated(build(at->builder, OP_ATTENTION_DQ + operand, count, operands, y->attr));
}

static Gradient rule_take(const Derivation *at, int operand) {
  Node *table = at->node->operands[operand], *index = at->node->operands[1];
  Shape over = shape_minus(&index->type->shape, &table->type->shape);
  return ungated(build_scatter_add(at->builder, at->gradient, index, &over, at->node->attr->dim));
}

static Gradient rule_scatter_add(const Derivation *at, int operand) {
  (void)operand;
  return ungated(build_take(at->builder, at->gradient, at->node->operands[1], at->node->attr->dim));
}

static Gradient rule_cumsum(const Derivation *at, int operand) {
  (void)operand;
  const Attributes *attr = at->node->attr;
  return ungated(build_cumsum(at->builder, at->gradient, attr->dim, !attr->reverse));
}

static Rule *const rules[OP_COUNT] = {
    [OP_NEG] = rule_negate,
    [OP_ABS] = rule_function,
    [OP_ADD] = rule_through,
    [OP_SUB] = rule_negate,
    [OP_MUL] = rule_mul,
    [OP_MOD] = rule_mod,
    [OP_MAXIMUM] = rule_extreme_of_two,
    [OP_MINIMUM] = rule_extreme_of_two,
    [OP_DIV] = rule_div,
    [OP_POW] = rule_pow,
    [OP_EXP] = rule_function,
    [OP_LOG] = rule_log,
    [OP_SQRT] = rule_function,
    [OP_RSQRT] = rule_function,
    [OP_TANH] = rule_function,
    [OP_SIGMOID] = rule_function,
    [OP_ERF] = rule_function,
    [OP_SIN] = rule_function,
    [OP_COS] = rule_function,
    [OP_SELECT] = rule_select,
    [OP_CAST] = rule_through,
    [OP_COPY] = rule_through,
    [OP_MATERIALIZE] = rule_through,
    [OP_BROADCAST] = rule_through,
    [OP_SLICE] = rule_slice,
    [OP_STACK] = rule_stack,
    [OP_RENAME] = rule_rename,
    [OP_SUM] = rule_through,
    [OP_MAX] = rule_extreme,
    [OP_MIN] = rule_extreme,
    [OP_DOT] = rule_dot,
    [OP_ATTENTION] = rule_attention,
    [OP_TAKE] = rule_take,
    [OP_SCATTER_ADD] = rule_scatter_add,
    [OP_CUMSUM] = rule_cumsum,
};

Rule *gradient_rule(Op op) {
  return rules[op];
}

bool blocks_gradient(Op op) {
  return op == OP_STOP_GRADIENT || op == OP_SIGN || op == OP_FLOOR || op == OP_CEIL ||
         op == OP_FLOOR_DIV;
}
