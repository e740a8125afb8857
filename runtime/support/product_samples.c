// Sums a grid of rows and columns in float64, and bounds what float32 may make of each sum.
#include "runtime/support/product_samples.h"

#include <math.h>

enum { MATRICES_SAMPLED = 3, SIDE = 16 };

typedef struct {
  int64_t matrix, rows[SIDE], columns[SIDE];
  int row_count, column_count;
  double sums[SIDE][SIDE], squares[SIDE][SIDE]; // of the terms
} Grid;

static View matrix_view(const MlcProduct *product, const MlcMatrix *matrix, int64_t offset,
                        int64_t rows, int64_t columns, int exponent) {
  return (View){offset,
                matrix->format,
                exponent,
                {1, product->batch, rows, columns},
                {0, matrix->batch_stride, matrix->row_stride, matrix->column_stride}};
}

ProductViews product_views(const MlcProduct *product, const int64_t offsets[5]) {
  const int exponent = -ilogb((double)product->k) / 4;
  return (ProductViews){
      matrix_view(product, &product->a, offsets[0], product->m, product->k, exponent),
      matrix_view(product, &product->b, offsets[1], product->k, product->n, exponent),
      matrix_view(product, &product->c, offsets[2], product->m, product->n, 0),
      {offsets[3], product->c.format, 0, {1, 1, 1, product->n}, {0, 0, 0, 1}},
      matrix_view(product, &product->c, offsets[4], product->m, product->n, 0)};
}

static double element(const View *view, int64_t matrix, int64_t row, int64_t column) {
  return noise_at(view, view_offset(view, 0, matrix, row, column));
}

static void sum_terms(const ProductViews *views, int64_t k, Grid *grid) {
  for (int64_t inner = 0; inner < k; inner++) {
    double right[SIDE] = {0};
    for (int j = 0; j < grid->column_count; j++)
      right[j] = element(&views->b, grid->matrix, inner, grid->columns[j]);
    for (int i = 0; i < grid->row_count; i++) {
      const double left = element(&views->a, grid->matrix, grid->rows[i], inner);
      for (int j = 0; j < SIDE; j++) {
        const double term = left * right[j];
        grid->sums[i][j] += term;
        grid->squares[i][j] += term * term;
      }
    }
  }
}

// Tensor cores truncate, so each of k additions may lose a whole last place of the running sum, and
// all in one direction. Terms have random signs, so in any order that sum keeps near the line from
// 0 to its end, within about the root of their squares. The sum may be stored before the addend
// joins it.
static double error_bound(const MlcProduct *product, double sum, double squares, double addend,
                          double operand_epsilon) {
  const double running = fabs(sum) + fabs(addend) + 2 * sqrt(squares);
  const double lost = (double)(product->k + 2) * format_epsilon(MLC_F32) + 4 * operand_epsilon;
  return lost * running + (addend != 0 ? format_epsilon(product->c.format) * fabs(sum) : 0);
}

static void add_grid(const MlcProduct *product, const ProductViews *views, const Grid *grid,
                     double operand_epsilon, Samples *samples) {
  for (int i = 0; i < grid->row_count; i++) {
    for (int j = 0; j < grid->column_count; j++) {
      const int64_t column = grid->columns[j];
      const int64_t offset = view_offset(&views->c, 0, grid->matrix, grid->rows[i], column);
      const View *added = product->accumulate ? &views->c : &views->addend;
      const double old = product->accumulate || product->has_addend
                             ? element(added, grid->matrix, grid->rows[i], column)
                             : 0;
      const double bias = product->has_bias ? element(&views->bias, 0, 0, column) : 0;
      samples_add(samples, &views->c, offset, grid->sums[i][j] + old + bias,
                  error_bound(product, grid->sums[i][j] + (bias != 0 ? old : 0),
                              grid->squares[i][j], fabs(old) + fabs(bias), operand_epsilon));
    }
  }
}

void product_samples(const MlcProduct *product, const ProductViews *views, double operand_epsilon,
                     Samples *samples) {
  int64_t matrices[MATRICES_SAMPLED];
  const int count = pick_positions(product->batch, MATRICES_SAMPLED, matrices);
  for (int i = 0; i < count; i++) {
    Grid grid = {.matrix = matrices[i]};
    grid.row_count = pick_positions(product->m, SIDE, grid.rows);
    grid.column_count = pick_positions(product->n, SIDE, grid.columns);
    sum_terms(views, product->k, &grid);
    add_grid(product, views, &grid, operand_epsilon, samples);
  }
}
