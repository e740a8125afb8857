// Arithmetic on sizes and counts.
#ifndef MLC_SUPPORT_NUMBERS_H
#define MLC_SUPPORT_NUMBERS_H

#include <stdint.h>

static inline int64_t min(int64_t a, int64_t b) {
  return a < b ? a : b;
}

static inline int64_t max(int64_t a, int64_t b) {
  return a > b ? a : b;
}

static inline int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

static inline int64_t round_up(int64_t a, int64_t multiple) {
  return divide_up(a, multiple) * multiple;
}

static inline int64_t saturating_product(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

static inline int64_t greatest_common_divisor(int64_t a, int64_t b) {
  while (b) {
    int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

static inline int64_t least_common_multiple(int64_t a, int64_t b) {
  return a / greatest_common_divisor(a, b) * b;
}

#endif
