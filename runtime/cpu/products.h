// A stage's matrix products. All that they need is made at start-up.
#ifndef MLC_RUNTIME_CPU_PRODUCTS_H
#define MLC_RUNTIME_CPU_PRODUCTS_H

#include "runtime/cpu/tiled_product.h"
#include "runtime/support/team.h"

typedef struct Products Products;

// NULL on failure.
Products *products_open(const MlcProgram *program, const MlcStage *stage, Instructions instructions,
                        int threads, Failure *failure);
void products_close(Products *products);
// Checks the tiles that use AMX, in an arena that holds nothing yet, and leaves noise there.
bool products_try(Products *products, char *arena, Failure *failure);
// All ranks call it together. A product leaves AMX for vectors unless it was right on a whole
// stage.
void products_agree(Products *products, const Team *team);
void products_run(Products *products, int index, const void *a, const void *b, void *c,
                  const void *bias, const void *addend);

#endif
