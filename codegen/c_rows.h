// What a CPU's kernel keeps of a row between its sweeps over it.
#ifndef MLC_CODEGEN_C_ROWS_H
#define MLC_CODEGEN_C_ROWS_H

#include "codegen/nest.h"

// Each sweep of a nest computes all that it uses. That suits cheap values, but an expensive one is
// better written to an array by the first sweep that has it, and read from there by the others.
typedef struct {
  int *kept_from;    // by a value's id: the sweep that writes its array, or -1
  ValueList *bodies; // by sweep: the statements that are still needed
} KeptRows;

KeptRows keep_rows(const Nest *nest, Arena *arena);

#endif
