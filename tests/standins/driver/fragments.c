// Both instructions work in squares of 8 x 8. Of each, lane l has row l / 4, and in it column
// 2 (l % 4) and the next.
#include "fragments.h"

#include "../standin.h"

enum { LANES = 32 };

static inline float element(uint32_t pair, int which, bool is_bf16) {
  const uint16_t bits = pair >> 16 * which;
  return is_bf16 ? bf16_widen(bits) : f16_widen(bits);
}

// The squares of a and of the sums go down first, and then across. Those of b are transposed.
void fragments_multiply(void *const *lanes, bool is_bf16) {
  float a[16][16], b[16][8], sums[16][8];
  for (int l = 0; l < LANES; l++) {
    const MmaLane *lane = lanes[l];
    const int row = l / 4, column = l % 4 * 2;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      a[row + i % 2 * 8][column + i / 2 * 8] = element(lane->a[i], 0, is_bf16);
      a[row + i % 2 * 8][column + i / 2 * 8 + 1] = element(lane->a[i], 1, is_bf16);
      b[column + i % 2 + i / 2 * 8][row] = element(lane->b[i / 2], i % 2, is_bf16);
      sums[row + i / 2 * 8][column + i % 2] = lane->sums[i];
    }
  }
  for (int term = 0; term < 16; term++)
    for (int row = 0; row < 16; row++)
#pragma GCC unroll 8
      for (int column = 0; column < 8; column++)
        sums[row][column] += a[row][term] * b[term][column];
  for (int l = 0; l < LANES; l++)
    for (int i = 0; i < 4; i++)
      ((MmaLane *)lanes[l])->sums[i] = sums[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2];
}

void fragments_load(void *const *lanes, bool transposed) {
  for (int square = 0; square < 4; square++) {
    uint16_t at[8][8];
    for (int row = 0; row < 8; row++)
      memcpy(at[row], ((const LoadLane *)lanes[8 * square + row])->row, sizeof at[row]);
    for (int l = 0; l < LANES; l++) {
      const int row = l / 4, column = l % 4 * 2;
      ((LoadLane *)lanes[l])->to[square] =
          transposed ? (uint32_t)at[column + 1][row] << 16 | at[column][row]
                     : (uint32_t)at[row][column + 1] << 16 | at[row][column];
    }
  }
}
