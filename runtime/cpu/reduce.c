// Reductions, a tile at a time: each part is widened to float32 or int32, and folded into a total.
#include "runtime/cpu/reduce.h"

#include "runtime/cpu/convert.h"
#include "runtime/support/numbers.h"

enum { TILE = 1024 };

typedef union {
  float floats[TILE];
  int32_t integers[TILE];
} Tile;

static void load(Tile *tile, DType dtype, const void *part, int64_t first, int count) {
  if (dtype_is_half(dtype)) {
    widen_run(dtype, (const uint16_t *)part + first, tile->floats, count);
  } else if (dtype == DTYPE_BOOL) {
    for (int i = 0; i < count; i++)
      tile->integers[i] = ((const uint8_t *)part)[first + i];
  } else {
    memcpy(tile, (const int32_t *)part + first, count * sizeof(int32_t));
  }
}

static void store(const Tile *tile, DType dtype, void *result, int64_t first, int count) {
  if (dtype_is_half(dtype)) {
    round_run(dtype, tile->floats, (uint16_t *)result + first, count);
  } else if (dtype == DTYPE_BOOL) {
    for (int i = 0; i < count; i++)
      ((uint8_t *)result)[first + i] = tile->integers[i] != 0;
  } else {
    memcpy((int32_t *)result + first, tile, count * sizeof(int32_t));
  }
}

static void fold_floats(float *total, const float *next, MlcReduction reduction, int count) {
  if (reduction == MLC_SUM) {
#pragma omp simd
    for (int i = 0; i < count; i++)
      total[i] += next[i];
    return;
  }
  for (int i = 0; i < count; i++)
    if (__builtin_isnan(next[i]) ||
        (reduction == MLC_MAX ? next[i] > total[i] : next[i] < total[i]))
      total[i] = next[i];
}

static void fold_integers(int32_t *total, const int32_t *next, MlcReduction reduction, int count) {
  for (int i = 0; i < count; i++)
    total[i] = (int32_t)(reduction == MLC_SUM   ? (int64_t)total[i] + next[i]
                         : reduction == MLC_MAX ? max(total[i], next[i])
                                                : min(total[i], next[i]));
}

void reduce_parts(DType dtype, MlcReduction reduction, const void *const *parts, int part_count,
                  int64_t count, void *result) {
  Tile total, next;
  for (int64_t first = 0; first < count; first += TILE) {
    int length = (int)min(TILE, count - first);
    load(&total, dtype, parts[0], first, length);
    for (int part = 1; part < part_count; part++) {
      load(&next, dtype, parts[part], first, length);
      if (dtype == DTYPE_F32 || dtype_is_half(dtype))
        fold_floats(total.floats, next.floats, reduction, length);
      else
        fold_integers(total.integers, next.integers, reduction, length);
    }
    store(&total, dtype, result, first, length);
  }
}
