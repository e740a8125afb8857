// Cuts a product's result into tiles. A sum is never split among threads, so its bits do not depend
// on their number.
#include "runtime/cpu/tiled_product.h"

#include "runtime/cpu/tile/amx.h"
#include "runtime/support/grid.h"
#include "runtime/support/numbers.h"

#include <omp.h>
#include <unistd.h>

// Each operand is packed once for each tile that it meets, so tiles are large.
enum { MOST_ROWS = 1056, MOST_COLUMNS = 768 };
enum { LEAST_CACHE_BYTES = 512 << 10, MOST_CACHE_BYTES = 2 << 20 };

// Waking the other threads takes about as long as this many multiplications.
enum { SHARED_FROM = 1 << 17 };

static TileFunction *const tile_functions[] = {
    [INSTRUCTIONS_PORTABLE] = tile_multiply_portable,
#ifdef __x86_64__
    [INSTRUCTIONS_AVX2] = tile_multiply_avx2,
    [INSTRUCTIONS_AVX512] = tile_multiply_avx512,
    [INSTRUCTIONS_AVX512_BF16] = tile_multiply_avx512_bf16,
    [INSTRUCTIONS_AMX] = tile_multiply_amx,
#endif
};

static Instructions instructions_for(Format format, Instructions best) {
  bool is_taken = format == FORMAT_BF16 || (format == FORMAT_F32 && best == INSTRUCTIONS_AMX);
  return best > INSTRUCTIONS_AVX512 && !is_taken ? INSTRUCTIONS_AVX512 : best;
}

// The packed columns take most of the second cache.
static int64_t most_columns(int64_t column_bytes) {
  int64_t bytes = LEAST_CACHE_BYTES;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = least(MOST_CACHE_BYTES, greatest(bytes, sysconf(_SC_LEVEL2_CACHE_SIZE)));
#endif
  return least(MOST_COLUMNS, bytes * 5 / 8 / column_bytes / TILE_COLUMNS * TILE_COLUMNS);
}

static int64_t tile_side(int64_t size, int64_t parts, int64_t multiple) {
  return divide_up(divide_up(size, parts), multiple) * multiple;
}

static int64_t tile_count(const MlcProduct *product, const Tiling *tiling) {
  return product->batch * divide_up(product->m, tiling->m) * divide_up(product->n, tiling->n);
}

// The time of the busiest thread, counting the packing of an element as 24 multiplications.
static double tiling_cost(const MlcProduct *product, const Tiling *tiling, int threads) {
  return (double)divide_up(tile_count(product, tiling), threads) *
         (double)(tiling->m * tiling->n + 24 * (tiling->m + tiling->n));
}

Tiling tiling_choose(const MlcProduct *product, Instructions instructions, int threads) {
  const Format format = product->a.format;
  instructions = instructions_for(format, instructions);
  const bool is_amx = instructions == INSTRUCTIONS_AMX;
  int64_t column_floats = is_amx ? amx_line_floats(format, product->k) : TILE_CELLS;
  int64_t fewest_down = divide_up(product->m, MOST_ROWS);
  int64_t fewest_across =
      divide_up(product->n, most_columns(column_floats * (int64_t)sizeof(float)));
  Tiling best = {0};
  for (int64_t down = fewest_down; down < fewest_down + threads; down++)
    for (int64_t across = fewest_across; across < fewest_across + threads; across++) {
      Tiling tiling = {.instructions = instructions,
                       .m = tile_side(product->m, down, is_amx ? AMX_SIDE : TILE_ROWS),
                       .n = tile_side(product->n, across, is_amx ? AMX_SIDE : TILE_COLUMNS)};
      if (!best.m || tiling_cost(product, &tiling, threads) < tiling_cost(product, &best, threads))
        best = tiling;
    }
  best.scratch_floats = is_amx ? amx_scratch_floats(format, best.m, best.n, product->k)
                               : tile_scratch_floats(best.m, best.n, product->k);
  return best;
}

// The stride of a dimension of size 1 may be anything.
static Lines lines_of(const MlcMatrix *matrix, const void *data, int64_t batch, Lines shape) {
  shape.data = (char *)data + batch * matrix->batch_stride * format_bytes(matrix->format);
  shape.format = matrix->format;
  if (shape.length == 1)
    shape.stride = 1;
  return shape;
}

static void run_tile(const MlcProduct *product, const Tiling *tiling, int64_t number, const void *a,
                     const void *b, void *c, const void *bias, const void *addend, float *scratch) {
  int64_t across = divide_up(product->n, tiling->n), down = divide_up(product->m, tiling->m);
  int64_t batch = number / across / down, row = number / across % down * tiling->m;
  int64_t column = number % across * tiling->n;
  Lines left = lines_of(&product->a, a, batch,
                        (Lines){.lines = product->m,
                                .length = product->k,
                                .line_stride = product->a.row_stride,
                                .stride = product->a.column_stride});
  Lines right = lines_of(&product->b, b, batch,
                         (Lines){.lines = product->n,
                                 .length = product->k,
                                 .line_stride = product->b.column_stride,
                                 .stride = product->b.row_stride});
  Lines result = lines_of(&product->c, c, batch,
                          (Lines){.lines = product->m,
                                  .length = product->n,
                                  .line_stride = product->c.row_stride,
                                  .stride = 1});
  Tile tile = {.a = part_of(&left, row, tiling->m, 0, product->k),
               .b = part_of(&right, column, tiling->n, 0, product->k),
               .c = part_of(&result, row, tiling->m, column, tiling->n)};
  if (product->accumulate || product->has_addend)
    tile.addend = (const char *)(product->accumulate ? c : addend) + (tile.c.data - (char *)c);
  if (product->has_bias)
    tile.bias = (const char *)bias + column * format_bytes(product->c.format);
  tile_functions[tiling->instructions](&tile, scratch);
}

void tiled_product_run(const MlcProduct *product, const Tiling *tiling, int threads, const void *a,
                       const void *b, void *c, const void *bias, const void *addend,
                       float *scratch) {
  int64_t tiles = tile_count(product, tiling);
  bool is_shared =
      tiles > 1 &&
      (double)tiles * (double)(tiling->m * tiling->n) * (double)product->k >= SHARED_FROM;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (is_shared)
  for (int64_t tile = 0; tile < tiles; tile++)
    run_tile(product, tiling, tile, a, b, c, bias, addend,
             scratch + omp_get_thread_num() * tiling->scratch_floats);
}
