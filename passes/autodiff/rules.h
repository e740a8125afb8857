// The derivative of each operation, written as more IR.
#ifndef MLC_PASSES_AUTODIFF_RULES_H
#define MLC_PASSES_AUTODIFF_RULES_H

#include "ir/builder.h"

// `value` where `gate` holds, and 0 elsewhere. A gate is applied only once the gradient leaves the
// pointwise operations, so the side that a `select` leaves gets 0 even where its slope is not
// finite, as in select(x > 0, sqrt(x), 0).
typedef struct {
  Node *value; // NULL: zero everywhere
  Node *gate;  // NULL: holds everywhere
} Gradient;

// One forward node on its way backward.
typedef struct {
  Builder *builder;
  Node *node;
  Node *gradient;        // of its result, with the same dimensions
  bool gated;            // the caller will gate whatever the rule gives
  Node *lse;             // for an attention
  const NodeList *users; // by id
} Derivation;

// What the node contributes to one operand's gradient. The caller sums or broadcasts that to the
// operand's dimensions. Not for operations of GRADIENT_ZERO or GRADIENT_NONE.
Gradient operand_gradient(const Derivation *at, int operand);

#endif
