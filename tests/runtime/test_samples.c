// The bound on a matmul's samples lets through the worst that sound hardware does, and nothing
// that is plausibly wrong.
#include "tests/runtime/fixture.h"

#include "runtime/support/grid.h"
#include "runtime/support/matmul_samples.h"
#include "runtime/support/numbers.h"

#include <math.h>
#include <stdlib.h>

enum { SIDE = 4 };

typedef enum { TRUNCATES, ROUNDS_TO_TF32, DROPS_BIAS, DROPS_TERMS, GIVES_NAN } Habit;

static double element(const View *view, int64_t row, int64_t column) {
  double value = 0;
  noise_read(view, view_offset(view, (int64_t[VIEW_RANK]){0, row, column}), 1, 1, &value);
  return value;
}

static double toward_zero(double x, int dropped_bits) {
  const float near = (float)x, kept = fabsf(near) > fabs(x) ? nextafterf(near, 0) : near;
  return float_from_bits(float_bits(kept) >> dropped_bits << dropped_bits);
}

// Every addition truncates, where tensor cores do so once for several terms.
static uint32_t multiply(const MlcMatmul *matmul, const MatmulViews *views, int64_t row,
                         int64_t column, Habit habit) {
  const int dropped = habit == ROUNDS_TO_TF32 ? 13 : 0;
  double sum = 0;
  for (int64_t i = habit == DROPS_TERMS ? matmul->k / 64 : 0; i < matmul->k; i++)
    sum = toward_zero(sum + toward_zero(element(&views->a, row, i), dropped) *
                                toward_zero(element(&views->b, i, column), dropped),
                      0);
  const DType dtype = matmul->c.dtype;
  if (dtype_is_half(dtype)) // as where a kernel adds the bias afterwards
    sum = widen_16_bits(dtype, round_to_16_bits(dtype, (float)sum));
  sum += habit == DROPS_BIAS ? 0 : habit == GIVES_NAN ? NAN : element(&views->bias, 0, column);
  return dtype_is_half(dtype) ? round_to_16_bits(dtype, (float)sum) : float_bits((float)sum);
}

// b is a transposed where they share memory, and the sums on the diagonal then only grow.
static bool passes(DType in, DType out, int64_t k, bool shares, Habit habit) {
  const MlcMatmul matmul = {
      1, SIDE, SIDE, k, {in, 0, k, 1}, {in, 0, 1, k}, {out, 0, SIDE, 1}, .has_bias = true};
  const int64_t far = 1LL << 30;
  const MatmulViews views =
      matmul_views(&matmul, (int64_t[]){far, shares ? far : 2 * far, 0, 3 * far, 0});
  Samples samples = {0};
  matmul_samples(&matmul, &views, 0, &samples);
  assert_int_equal(samples.count, SIDE * SIDE);
  bool holds = true;
  for (int i = 0; i < samples.count && holds; i++) {
    const int64_t index = samples.items[i].offset / dtype_bytes(out);
    holds = sample_holds(&samples.items[i],
                         multiply(&matmul, &views, index / SIDE, index % SIDE, habit));
  }
  free(samples.items);
  return holds;
}

static const DType dtypes[][2] = {{DTYPE_BF16, DTYPE_BF16},
                                  {DTYPE_BF16, DTYPE_F32},
                                  {DTYPE_F16, DTYPE_F16},
                                  {DTYPE_F32, DTYPE_F32}};

static void sums_that_truncate_pass(void **state) {
  (void)state;
  for (size_t i = 0; i < sizeof dtypes / sizeof *dtypes; i++)
    for (int64_t k = 1; k <= 65536; k *= 16)
      for (int shares = 0; shares < 2; shares++)
        assert_true(passes(dtypes[i][0], dtypes[i][1], k, shares, TRUNCATES));
}

static void plausible_faults_fail(void **state) {
  (void)state;
  for (size_t i = 0; i < sizeof dtypes / sizeof *dtypes; i++)
    for (int64_t k = 256; k <= 65536; k *= 16)
      for (Habit habit = DROPS_BIAS; habit <= GIVES_NAN; habit++)
        assert_false(passes(dtypes[i][0], dtypes[i][1], k, false, habit));
  assert_false(passes(DTYPE_F32, DTYPE_F32, 1024, false, ROUNDS_TO_TF32));
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(sums_that_truncate_pass),
                                     cmocka_unit_test(plausible_faults_fail)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
