// The widest vectors of the instructions that this is compiled for.
#ifndef MLC_RUNTIME_CPU_TILE_VECTOR_H
#define MLC_RUNTIME_CPU_TILE_VECTOR_H

#include <stdint.h>
#include <string.h>

// ZIP(i) lists the lanes of two vectors alternately, from lane i of each.
#define ZIP_4(i) (i), (i) + LANES, (i) + 1, (i) + 1 + LANES
#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#define ZIP(i) ZIP_4(i), ZIP_4((i) + 2), ZIP_4((i) + 4), ZIP_4((i) + 6)
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2 };
#define ZIP(i) ZIP_4(i), ZIP_4((i) + 2)
#else
enum { LANES = 4, VECTORS = 2 };
#define ZIP(i) ZIP_4(i)
#endif

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (LaneNumbers){__VA_ARGS__})
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline)) // with all the registers to itself
#define UNROLL _Pragma("GCC unroll 32")

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef Vector LooseVector __attribute__((aligned(4)));
typedef int LaneNumbers __attribute__((vector_size(4 * LANES)));

// With a literal `count` these become a few whole vectors, which memcpy would not.
INLINE void copy(void *to, const void *from, int64_t count) {
  if (!__builtin_constant_p(count) || count % LANES != 0) {
    memcpy(to, from, count * sizeof(float));
    return;
  }
  UNROLL
  for (int i = 0; i < count / LANES; i++)
    ((LooseVector *)to)[i] = ((const LooseVector *)from)[i];
}

// Each perfect shuffle rotates the bits of an element's index by one.
INLINE void transpose(Vector square[LANES]) {
  UNROLL
  for (int done = 1; done < LANES; done *= 2) {
    Vector shuffled[LANES];
    UNROLL
    for (int i = 0; i < LANES / 2; i++) {
      shuffled[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIP(0));
      shuffled[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIP(LANES / 2));
    }
    UNROLL
    for (int i = 0; i < LANES; i++)
      square[i] = shuffled[i];
  }
}

#endif
