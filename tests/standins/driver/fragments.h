// What mma.sync and ldmatrix compute, given the registers of all 32 lanes of a warp. Valid as C and
// as C++: tests/gpu/layouts.cpp holds it against the layouts of NVIDIA's CuTe.
#ifndef MLC_STANDIN_FRAGMENTS_H
#define MLC_STANDIN_FRAGMENTS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
  float *sums;       // 4, of a matrix of 16 x 8
  const uint32_t *a; // 4 pairs, of 16 x 16
  uint32_t b[2];     // 2 pairs, of 16 x 8
} MmaLane;

typedef struct {
  uint32_t *to;        // a pair of each of 4 matrices of 8 x 8
  const uint16_t *row; // lane l has row l % 8 of matrix l / 8
} LoadLane;

// mma.sync.aligned.m16n8k16.row.col.f32, on MmaLanes: sums += a b
void fragments_multiply(void *const *lanes, bool is_bf16);
// ldmatrix.sync.aligned.m8n8.x4.b16, on LoadLanes
void fragments_load(void *const *lanes, bool transposed);

#endif
