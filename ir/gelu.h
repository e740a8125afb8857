// Recognises GELU, the one activation that a library can apply as a matmul's epilogue.
#ifndef MLC_IR_GELU_H
#define MLC_IR_GELU_H

#include "ir/ir.h"

// The x for which the multiplication `y` is GELU's tanh form of x, however that is written, where x
// is a half-precision matmul, with or without an addition. NULL if there is none.
const Node *gelu_operand(const Node *y);

#endif
