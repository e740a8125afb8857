// Small arithmetic that the whole runtime uses.
#ifndef MLC_RUNTIME_NUMBERS_H
#define MLC_RUNTIME_NUMBERS_H

#include "runtime/mlc_program.h"
#include "support/numbers.h"

#include <stdint.h>
#include <string.h>

static inline uint32_t float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float widen_bf16(uint16_t value) {
  return float_from_bits((uint32_t)value << 16);
}

// To the nearest, ties to even. Rounding would turn some NaNs into infinities or zeros.
static inline uint16_t round_to_bf16(float value) {
  uint32_t bits = float_bits(value);
  uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  return ((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : rounded) >> 16;
}

// These two have no branches, so that loops around them vectorise.
static inline float widen_f16(uint16_t value) {
  uint32_t magnitude = value & 0x7fffU, is_denormal = -(uint32_t)(magnitude < 0x400);
  uint32_t normal = (magnitude << 13) + (magnitude < 0x7c00 ? 0x38000000 : 0x70000000);
  uint32_t denormal = float_bits((float)(int32_t)magnitude * 0x1p-24F);
  return float_from_bits((denormal & is_denormal) | (normal & ~is_denormal) |
                         (value & 0x8000U) << 16);
}

// To the nearest, ties to even, and infinite from 65520 on.
static inline uint16_t round_to_f16(float value) {
  uint32_t bits = float_bits(value), magnitude = bits & 0x7fffffff;
  uint32_t is_denormal = -(uint32_t)(magnitude < 0x38800000);
  uint32_t capped = magnitude < 0x47800000 ? magnitude : 0x47800000;
  uint32_t normal = (capped - 0x38000000 + 0xfff + (capped >> 13 & 1)) >> 13;
  uint32_t denormal = float_bits(float_from_bits(magnitude) + 0.5F) - float_bits(0.5F);
  return (denormal & is_denormal) | (normal & ~is_denormal) | (magnitude > 0x7f800000) << 9 |
         (bits >> 16 & 0x8000);
}

static inline float widen_f64(uint64_t bits) {
  double value;
  memcpy(&value, &bits, sizeof value);
  return (float)value;
}

static inline uint64_t round_to_f64(float value) {
  uint64_t bits;
  memcpy(&bits, &(double){value}, sizeof bits);
  return bits;
}

static inline float widen_16_bits(DType dtype, uint16_t value) {
  return dtype == DTYPE_BF16 ? widen_bf16(value) : widen_f16(value);
}

static inline uint16_t round_to_16_bits(DType dtype, float value) {
  return dtype == DTYPE_BF16 ? round_to_bf16(value) : round_to_f16(value);
}

#endif
