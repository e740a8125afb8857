// Any matmul, as tiles that the threads share out and sum in float32.
#ifndef MLC_RUNTIME_CPU_TILED_MATMUL_H
#define MLC_RUNTIME_CPU_TILED_MATMUL_H

#include "runtime/cpu/instructions.h"
#include "runtime/cpu/tile/tile.h"

typedef struct {
  Instructions instructions;
  int64_t m, n;           // the size of a tile
  int64_t scratch_floats; // for each thread; bounded, whatever the matmul's size
} Tiling;

Tiling tiling_choose(const MlcMatmul *matmul, Instructions instructions, int threads);
// `scratch` is aligned to a cache line.
void tiled_matmul_run(const MlcMatmul *matmul, const Tiling *tiling, int threads, const void *a,
                      const void *b, void *c, const void *bias, const void *addend, float *scratch);

#endif
