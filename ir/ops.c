#include "ir/ops.h"

#include <stdio.h>
#include <stdlib.h>

// clang-format off
#define ROW(id, name, operands, takes, cost, gradient, flags, ...) \
  [OP_##id] = {#name, operands, TAKES_##takes, cost, GRADIENT_##gradient, flags, __VA_ARGS__},
#define FUNCTION(id, name, operands, takes, cost, gradient, flags, text) \
  ROW(id, name, operands, takes, cost, gradient, flags, CLASS_POINTWISE, operands, .meaning = #text)
#define OPERATOR(id, name, operands, takes, cost, gradient, flags, text, c_operator) \
  ROW(id, name, operands, takes, cost, gradient, flags, CLASS_POINTWISE, operands, \
      .meaning = #text, .symbol = (c_operator))
#define TENSOR_OP(id, name, operands, takes, cost, gradient, flags, class, maximum, over, dim, has) \
  ROW(id, name, operands, takes, cost, gradient, flags, CLASS_##class, maximum, DIM_##over, DIM_##dim, \
      .attributes = (has) | (DIM_##over ? HAS_OVER : 0) | (DIM_##dim ? HAS_DIM : 0))

const OpInfo op_table[OP_COUNT] = {
    MLC_FUNCTIONS(FUNCTION) MLC_OPERATORS(OPERATOR) MLC_TENSOR_OPS(TENSOR_OP)};
// clang-format on

void unhandled_op(Op op) {
  fprintf(stderr, "mlc: internal error: no rule for the operation '%s'\n", op_table[op].name);
  abort();
}
