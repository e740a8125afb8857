// The arithmetic of attention on the CPU, on small float32 tiles that stay in cache.

// A matmul keeps ATTENTION_ROWS x 2 vectors of its result in registers.
#if defined(__AVX512F__)
enum { ATTENTION_LANES = 16, ATTENTION_ROWS = 8 };
#elif defined(__AVX__)
enum { ATTENTION_LANES = 8, ATTENTION_ROWS = 6 };
#else
enum { ATTENTION_LANES = 4, ATTENTION_ROWS = 6 };
#endif

// Scores are held as [key][query] for a strip of queries, so that softmax never crosses lanes.
enum { ATTENTION_STRIP = 32, ATTENTION_VECTORS = ATTENTION_STRIP / ATTENTION_LANES };

#define ATTENTION_LOG2_E 1.44269504F

// A tile's rows are padded with zeros to whole pairs of vectors.
#define ATTENTION_WIDTH(n) (((n) + 2 * ATTENTION_LANES - 1) & -(2 * ATTENTION_LANES))

typedef float AttentionVector __attribute__((vector_size(4 * ATTENTION_LANES), may_alias));
typedef int AttentionMask __attribute__((vector_size(4 * ATTENTION_LANES)));
typedef u32 AttentionBits __attribute__((vector_size(4 * ATTENTION_LANES)));

INLINE AttentionVector attention_splat(float x) {
  return x - (AttentionVector){0};
}

INLINE AttentionVector attention_blend(AttentionMask c, AttentionVector a, AttentionVector b) {
  return (AttentionVector)(((AttentionMask)a & c) | ((AttentionMask)b & ~c));
}

// 2^x, for x up to about 0. Tiny weights become 0, because denormals would slow the matmuls down.
INLINE AttentionVector attention_exp2(AttentionVector x) {
  AttentionVector rounded = x + (ROUNDER + 127), r = x - (rounded - (ROUNDER + 127));
  AttentionVector p = 0.0555073358F + r * (0.00967151299F + r * 0.00132647238F);
  p = 1 + r * (0.693147004F + r * (0.240222424F + r * p));
  p *= (AttentionVector)((AttentionBits)rounded << 23);
  return (AttentionVector)((AttentionMask)p & ~(x < -80));
}

// c[rows][columns] += a[rows][terms] b[terms][columns]. Only `a` may be transposed.
typedef struct {
  float *c;
  const float *a, *b;
  i64 rows, columns, terms;
  i64 c_row, a_row, a_term, b_term; // strides
  bool overwrite;
} AttentionMatmul;

// The loops have a literal bound, or clang would not keep the sums in registers.
INLINE void attention_matmul_block(const AttentionMatmul *p, i64 row, i64 column, int rows) {
  const i64 c_row = p->c_row, a_row = p->a_row, a_term = p->a_term, b_term = p->b_term;
  float *c = p->c + row * c_row + column;
  const float *a = p->a + row * a_row, *b = p->b + column;
  AttentionVector left[ATTENTION_ROWS], right[ATTENTION_ROWS];
  UNROLL
  for (int i = 0; i < ATTENTION_ROWS; i++) {
    if (i >= rows)
      continue;
    const AttentionVector *old = (const AttentionVector *)(c + i * c_row);
    left[i] = p->overwrite ? attention_splat(0) : old[0];
    right[i] = p->overwrite ? attention_splat(0) : old[1];
  }
  for (i64 term = p->terms; term > 0; term--, a += a_term, b += b_term) {
    AttentionVector b_left = ((const AttentionVector *)b)[0];
    AttentionVector b_right = ((const AttentionVector *)b)[1];
    UNROLL
    for (int i = 0; i < ATTENTION_ROWS; i++) {
      if (i >= rows)
        continue;
      left[i] += a[i * a_row] * b_left;
      right[i] += a[i * a_row] * b_right;
    }
  }
  UNROLL
  for (int i = 0; i < ATTENTION_ROWS; i++) {
    if (i >= rows)
      continue;
    ((AttentionVector *)(c + i * c_row))[0] = left[i];
    ((AttentionVector *)(c + i * c_row))[1] = right[i];
  }
}

static __attribute__((noinline)) void attention_matmul(const AttentionMatmul *p) {
  for (i64 column = 0; column < p->columns; column += 2 * ATTENTION_LANES) {
    i64 row = 0;
    // Two blocks of four keep the multipliers busier than one of six and two single rows.
    for (; p->rows - row >= ATTENTION_ROWS && p->rows - row != ATTENTION_ROWS + 2;
         row += ATTENTION_ROWS)
      attention_matmul_block(p, row, column, ATTENTION_ROWS);
    for (; p->rows - row >= 4; row += 4)
      attention_matmul_block(p, row, column, 4);
    for (; row < p->rows; row++)
      attention_matmul_block(p, row, column, 1);
  }
}

// scores[key][query] = the dot product of a row of `tile` and a column of `strip`.
static void attention_scores(float *scores, const float *tile, const float *strip, i64 keys,
                             i64 size) {
  attention_matmul(&(AttentionMatmul){scores, tile, strip, keys, ATTENTION_STRIP, size,
                                      ATTENTION_STRIP, ATTENTION_WIDTH(size), 1, ATTENTION_STRIP,
                                      true});
}

// sums[query] += the rows of `tile`, one for each key, times weights[key][query].
static void attention_sum_keys(float *sums, const float *weights, const float *tile, i64 queries,
                               i64 keys, i64 width) {
  attention_matmul(&(AttentionMatmul){sums, weights, tile, queries, width, keys, width, 1,
                                      ATTENTION_STRIP, width, false});
}

// sums[key] += the rows of `tile`, one for each query, times weights[key][query].
static void attention_sum_queries(float *sums, const float *weights, const float *tile, i64 queries,
                                  i64 keys, i64 width) {
  attention_matmul(&(AttentionMatmul){sums, weights, tile, keys, width, queries, width,
                                      ATTENTION_STRIP, 1, width, false});
}

// From a tile's rows to strips of [size][ATTENTION_STRIP], scaled.
static void attention_transpose(float *restrict strips, const float *restrict tile, i64 rows,
                                i64 size, float scale) {
  const i64 width = ATTENTION_WIDTH(size);
  for (i64 first = 0; first < rows; first += ATTENTION_STRIP)
    for (i64 column = 0; column < size; column++, strips += ATTENTION_STRIP)
      for (int row = 0; row < ATTENTION_STRIP; row++)
        strips[row] = tile[(first + row) * width + column] * scale;
}

// Bends each score to cap * tanh(score / cap), and leaves that function's slope in `slopes`.
static void attention_cap(float *restrict scores, float *restrict slopes, i64 keys, float cap) {
  const float inverse = 1 / cap;
#pragma omp simd
  for (i64 i = 0; i < keys * ATTENTION_STRIP; i++) {
    const float bent = tanh_f32(scores[i] * inverse);
    scores[i] = cap * bent;
    slopes[i] = 1 - bent * bent;
  }
}

// One step of the online softmax, in base 2. Scores become weights relative to the new `highest`,
// and `shrink` is what the earlier weights must be multiplied by.
static void attention_softmax(AttentionVector *restrict scores, i64 keys,
                              AttentionVector *restrict highest, AttentionVector *restrict total,
                              AttentionVector *restrict shrink) {
  AttentionVector top[ATTENTION_VECTORS], sum[ATTENTION_VECTORS];
  for (int i = 0; i < ATTENTION_VECTORS; i++)
    top[i] = highest[i];
  for (i64 key = 0; key < keys; key++)
    for (int i = 0; i < ATTENTION_VECTORS; i++) {
      AttentionVector score = scores[key * ATTENTION_VECTORS + i];
      top[i] = attention_blend(score > top[i], score, top[i]);
    }
  for (int i = 0; i < ATTENTION_VECTORS; i++) {
    shrink[i] = attention_exp2(highest[i] - top[i]);
    highest[i] = top[i];
    sum[i] = attention_splat(0);
  }
  for (i64 key = 0; key < keys; key++, scores += ATTENTION_VECTORS)
    for (int i = 0; i < ATTENTION_VECTORS; i++) {
      scores[i] = attention_exp2(scores[i] - top[i]);
      sum[i] += scores[i];
    }
  for (int i = 0; i < ATTENTION_VECTORS; i++)
    total[i] = total[i] * shrink[i] + sum[i];
}

// Turns scores in base 2 into the softmax's weights again.
static void attention_weights(AttentionVector *restrict scores, i64 keys,
                              const AttentionVector *restrict lse) {
  for (i64 key = 0; key < keys; key++, scores += ATTENTION_VECTORS)
    for (int i = 0; i < ATTENTION_VECTORS; i++)
      scores[i] = attention_exp2(scores[i] - lse[i] * ATTENTION_LOG2_E);
}

// From the gradient of the weights to that of the unscaled scores, in place.
static void attention_softmax_gradient(AttentionVector *restrict gradient,
                                       const AttentionVector *restrict weights, i64 keys,
                                       const AttentionVector *restrict delta, float scale) {
  for (i64 at = 0; at < keys * ATTENTION_VECTORS; at += ATTENTION_VECTORS)
    for (int i = 0; i < ATTENTION_VECTORS; i++)
      gradient[at + i] = (gradient[at + i] - delta[i]) * weights[at + i] * scale;
}
