// Holds the stand-in's mma.sync and ldmatrix against CuTe, where NVIDIA states which lane has which
// element. tests/e2e/test_tensor_cores.py builds and runs it.
#include <cstdio>
#include <cstring>
#include <random>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

extern "C" {
#include "tests/standins/driver/fragments.h"
}

enum { LANES = 32, M = 16, N = 8, K = 16 };

// A layout maps (lane, value) to an index of its matrix, in which the first coordinate is fastest.
// Small whole numbers make every sum exact.
template <typename Instruction> static bool multiplies_alike(bool is_bf16) {
  using Traits = cute::MMA_Traits<Instruction>;
  using Element = typename Traits::ValTypeA;
  std::minstd_rand random;
  int a[K][M], b[K][N], c[N][M];
  for (int i = 0; i < K * M; i++) {
    a[i / M][i % M] = (int)(random() % 201) - 100;
    b[i / M][i % N] = (int)(random() % 201) - 100;
    c[i / M % N][i % M] = (int)(random() % 201) - 100;
  }
  float sums[LANES][4];
  uint32_t left[LANES][4] = {};
  MmaLane lanes[LANES];
  void *pointers[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    lanes[lane] = {sums[lane], left[lane], {}};
    pointers[lane] = &lanes[lane];
    for (int value = 0; value < 8; value++) {
      const int at = typename Traits::ALayout{}(lane, value);
      left[lane][value / 2] |= (uint32_t)Element(a[at / M][at % M]).raw() << value % 2 * 16;
    }
    for (int value = 0; value < 4; value++) {
      const int at = typename Traits::BLayout{}(lane, value);
      const int sum_at = typename Traits::CLayout{}(lane, value);
      lanes[lane].b[value / 2] |= (uint32_t)Element(b[at / N][at % N]).raw() << value % 2 * 16;
      sums[lane][value] = (float)c[sum_at / M][sum_at % M];
    }
  }
  fragments_multiply(pointers, is_bf16);
  bool alike = true;
  for (int i = 0; i < LANES * 4; i++) {
    const int at = typename Traits::CLayout{}(i / 4, i % 4), m = at % M, n = at / M;
    int expected = c[n][m];
    for (int k = 0; k < K; k++)
      expected += a[k][m] * b[k][n];
    alike &= sums[i / 4][i % 4] == (float)expected;
  }
  return alike;
}

// Both layouts map (lane, bit) to a bit of the data. Each element holds the number of its first.
template <typename Instruction> static bool loads_alike(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  uint16_t rows[LANES][8];
  uint32_t registers[LANES][4];
  LoadLane lanes[LANES];
  void *pointers[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    for (int i = 0; i < 8; i++)
      rows[lane][i] = typename Traits::SrcLayout{}(lane, 16 * i);
    lanes[lane] = {registers[lane], rows[lane]};
    pointers[lane] = &lanes[lane];
  }
  fragments_load(pointers, transposed);
  bool alike = true;
  for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < 8; i++)
      alike &= (uint16_t)(registers[lane][i / 2] >> i % 2 * 16) ==
               typename Traits::DstLayout{}(lane, 16 * i);
  return alike;
}

static void report(const char *name, bool alike) {
  printf("%s %s\n", alike ? "ok" : "FAILED", name);
}

int main() {
  report("mma bf16", multiplies_alike<cute::SM80_16x8x16_F32BF16BF16F32_TN>(true));
  report("mma f16", multiplies_alike<cute::SM80_16x8x16_F32F16F16F32_TN>(false));
  report("ldmatrix", loads_alike<cute::SM75_U32x4_LDSM_N>(false));
  report("ldmatrix.trans", loads_alike<cute::SM75_U16x8_LDSM_T>(true));
}
