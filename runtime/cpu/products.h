// A stage's matrix products. All that they need is made at start-up.
#ifndef MLC_RUNTIME_CPU_PRODUCTS_H
#define MLC_RUNTIME_CPU_PRODUCTS_H

#include "runtime/cpu/tiled_product.h"
#include "runtime/support/failure.h"

typedef struct Products Products;

// NULL on failure. OpenMP must already be set to `threads`.
Products *products_open(const MlcProgram *program, const MlcStage *stage, Instructions instructions,
                        int threads, Failure *failure);
void products_close(Products *products);
bool products_run(Products *products, int index, const void *a, const void *b, void *c,
                  const void *bias, const void *addend, Failure *failure);

#endif
