// What each pointwise operation does to one element. Booleans and integers are held in doubles.
#ifndef MLC_IR_SCALAR_H
#define MLC_IR_SCALAR_H

#include "ir/ops.h"
#include "ir/type.h"

// `result` is the result's dtype. Floats are not rounded to it. Operations that only mark or move
// their operand give it back.
double scalar_apply(Op op, DType result, const double *operands);

#endif
