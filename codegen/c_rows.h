// What a CPU's kernel keeps of a row between its passes over it.
#ifndef MLC_CODEGEN_C_ROWS_H
#define MLC_CODEGEN_C_ROWS_H

#include "codegen/nest.h"

// Each pass of a nest computes all that it uses. That suits cheap values, but a dear one is better
// written to an array by the first pass that has it, and read from there by the others.
typedef struct {
  int *kept_from;    // by a value's id: the phase that writes its array, or -1
  ValueList *bodies; // by phase: the statements that are still needed
} KeptRows;

KeptRows keep_rows(const Nest *nest, Arena *arena);

#endif
