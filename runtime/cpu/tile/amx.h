// Tiles on Intel's matrix unit, for operands in bf16 or float32.
#ifndef MLC_RUNTIME_CPU_TILE_AMX_H
#define MLC_RUNTIME_CPU_TILE_AMX_H

#include "runtime/cpu/tile/tile.h"

// A step multiplies this many rows by as many columns, over as many terms.
enum { AMX_SIDE = 32 };

// The unit takes only bf16, so a float32 goes to it as three.
static inline int amx_parts(DType dtype) {
  return dtype == DTYPE_F32 ? 3 : 1;
}

// How many terms are packed and summed at a time.
static inline int64_t amx_run(DType dtype, int64_t terms) {
  int64_t runs = divide_up(terms, dtype == DTYPE_F32 ? 384 : 1024);
  return divide_up(divide_up(terms, runs), AMX_SIDE) * AMX_SIDE;
}

// The size of one packed row or column.
static inline int64_t amx_line_floats(DType dtype, int64_t terms) {
  return amx_run(dtype, terms) * amx_parts(dtype) / 2;
}

// The scratch of tile.c for one block, two panels of a, those of b, and the sums so far.
static inline int64_t amx_scratch_floats(DType dtype, int64_t rows, int64_t columns,
                                         int64_t terms) {
  return tile_scratch_floats(TILE_GROUP, TILE_COLUMNS, terms) +
         (AMX_SIDE + AMX_SIDE + columns) * amx_line_floats(dtype, terms) +
         (terms > amx_run(dtype, terms) ? rows * columns : 0);
}

TileFunction tile_multiply_amx;

#endif
