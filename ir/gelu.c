// Recognises GELU numerically, not by pattern: it evaluates the expression at several points, and
// compares the results with the tanh formula's.
#include "ir/gelu.h"

#include <math.h>

#include "ir/scalar.h"

enum { MAX_NODES = 48, POINTS = 16 };

// A formula of these has no kinks, so it is GELU everywhere if it is at many points.
static bool is_smooth(const Node *node) {
  const Op op = node->op;
  return op == OP_ADD || op == OP_SUB || op == OP_MUL || op == OP_DIV || op == OP_NEG ||
         op == OP_POW || op == OP_EXP || op == OP_TANH || op == OP_SIGMOID;
}

static bool is_matmul(const Node *node) {
  return node->op == OP_DOT || (node->op == OP_ADD && (node->operands[0]->op == OP_DOT ||
                                                       node->operands[1]->op == OP_DOT));
}

// NaN if the node depends on anything but x, or takes too long a formula.
static double evaluate(const Node *node, const Node *x, double at, int *nodes_left) {
  if (node == x || node->op == OP_CONST)
    return node == x ? at : node->attr->number;
  double operands[2] = {0};
  for (int i = 0; i < node->operand_count; i++)
    if (!is_smooth(node) || --*nodes_left < 0 ||
        isnan(operands[i] = evaluate(node->operands[i], x, at, nodes_left)))
      return NAN;
  return is_smooth(node) ? scalar_apply(node->op, DTYPE_F32, operands) : NAN;
}

const Node *gelu_operand(const Node *y) {
  if (y->op != OP_MUL || !dtype_is_half(y->type->dtype))
    return NULL;
  const Node *x = y;
  for (int depth = 0; depth < MAX_NODES && is_smooth(x) && !is_matmul(x); depth++)
    x = x->operands[x->operand_count == 2 && x->operands[0]->op == OP_CONST];
  if (!is_matmul(x) || x->type->dtype != y->type->dtype)
    return NULL;
  for (int point = 0; point < POINTS; point++) {
    const double at = 0.7 * point - 5;
    const double gelu = at / 2 * (1 + tanh(sqrt(2 / M_PI) * (at + 0.044715 * at * at * at)));
    int nodes_left = MAX_NODES;
    if (!(fabs(evaluate(y, x, at, &nodes_left) - gelu) < 1e-6))
      return NULL;
  }
  return x;
}
