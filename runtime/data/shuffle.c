// A Feistel network permutes the numbers of 2h bits, whatever its round function. Applying it again
// until the result is in range (cycle walking) permutes any smaller range, in under four tries on
// average.
#include "runtime/data/shuffle.h"

enum { ROUNDS = 8 };

// The finaliser of SplitMix64.
static uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static uint64_t permute(uint64_t key, int half_bits, uint64_t number) {
  uint64_t mask = ((uint64_t)1 << half_bits) - 1, left = number >> half_bits, right = number & mask;
  for (int round = 0; round < ROUNDS; round++) {
    key = mix(key);
    uint64_t mixed = left ^ (mix(key ^ right) & mask);
    left = right;
    right = mixed;
  }
  return left << half_bits | right;
}

int64_t shuffled_example(uint64_t seed, int64_t position, int64_t count) {
  int half_bits = 1;
  while (half_bits < 32 && (uint64_t)1 << 2 * half_bits < (uint64_t)count)
    half_bits++;
  uint64_t key = mix(seed) ^ (uint64_t)(position / count), number = position % count;
  do
    number = permute(key, half_bits, number);
  while (number >= (uint64_t)count);
  return (int64_t)number;
}
