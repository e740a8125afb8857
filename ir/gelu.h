// Recognises the one activation that a library can apply as a product writes its result.
#ifndef MLC_IR_GELU_H
#define MLC_IR_GELU_H

#include "ir/ir.h"

// The x for which the multiplication `y` is GELU's tanh form of x, however that is written, where
// x is a 16-bit product, with or without an addition. NULL if there is none.
const Node *gelu_operand(const Node *y);

#endif
