// `dot` as a batch of matmuls. Every element adds its terms in the same order, wherever it
// lies in a tile, so equal rows give equal bits.
#include <string.h>

#include "ir/interpret/work.h"

enum { TILE = 4 };

typedef double Pair __attribute__((vector_size(2 * sizeof(double))));

// c[m, n] = a[m, k] b[k, n]
typedef struct {
  int64_t m, n, k;
} Sizes;

static void multiply_tile(const double *a, const double *b, double *c, Sizes sizes) {
  Pair left[TILE] = {0}, right[TILE] = {0};
  for (int64_t k = 0; k < sizes.k; k++, b += sizes.n) {
    Pair b_left = {b[0], b[1]}, b_right = {b[2], b[3]};
#pragma GCC unroll 4
    for (int i = 0; i < TILE; i++) {
      left[i] += a[i * sizes.k + k] * b_left;
      right[i] += a[i * sizes.k + k] * b_right;
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < TILE; i++, c += sizes.n) {
    memcpy(c, &left[i], sizeof(Pair));
    memcpy(c + 2, &right[i], sizeof(Pair));
  }
}

static void multiply(const double *a, const double *b, double *c, Sizes sizes) {
  int64_t tiled_rows = sizes.m / TILE * TILE, tiled_columns = sizes.n / TILE * TILE;
  for (int64_t j = 0; j < tiled_columns; j += TILE)
    for (int64_t i = 0; i < tiled_rows; i += TILE)
      multiply_tile(a + i * sizes.k, b + j, c + i * sizes.n + j, sizes);
  for (int64_t i = 0; i < sizes.m; i++) {
    for (int64_t j = i < tiled_rows ? tiled_columns : 0; j < sizes.n; j++) {
      double total = 0;
      for (int64_t k = 0; k < sizes.k; k++)
        total += a[i * sizes.k + k] * b[k * sizes.n + j];
      c[i * sizes.n + j] = total;
    }
  }
}

void run_dot(Work *work) {
  const Shape *left = &work->operands[0]->shape, *right = &work->operands[1]->shape;
  Shape summed = shape_common(left, &work->node->attr->over), batch = shape_common(left, right);
  batch = shape_minus(&batch, &summed);
  Shape rows = shape_minus(left, right), columns = shape_minus(right, left);
  Shape a_order = shape_join(&batch, &rows, &summed);
  Shape b_order = shape_join(&batch, &summed, &columns);
  Shape c_order = shape_join(&batch, &rows, &columns);

  Sizes sizes = {work_count(work, &rows), work_count(work, &columns), work_count(work, &summed)};
  const double *a = work_operand(work, 0, &a_order), *b = work_operand(work, 1, &b_order);
  double *c = work_result(work, &c_order, 0);
  for (int64_t i = 0, count = work_count(work, &batch); i < count; i++)
    multiply(a + i * sizes.m * sizes.k, b + i * sizes.k * sizes.n, c + i * sizes.m * sizes.n,
             sizes);
}
