// Numbers in files. The files are little-endian, and so is every machine that we run on.
#include "runtime/tensors/elements.h"

#include "runtime/support/numbers.h"

#include <math.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read without swapping bytes");

DType element_named(const char *name) {
  for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
    if (dtype_table[dtype].file_name && strcmp(dtype_table[dtype].file_name, name) == 0)
      return dtype;
  return DTYPE_UNKNOWN;
}

static inline uint64_t element_bits(DType element, const unsigned char *data, int64_t index) {
  uint64_t bits = 0;
  int bytes = dtype_bytes(element);
  for (int i = 0; i < bytes; i++)
    bits |= (uint64_t)data[index * bytes + i] << 8 * i;
  return bits;
}

int64_t element_integer(DType element, const unsigned char *data, int64_t index) {
  uint64_t bits = element_bits(element, data, index);
  const int spare = 64 - dtype_table[element].bits;
  if (dtype_table[element].kind == NUMBER_SIGNED)
    return (int64_t)(bits << spare) >> spare;
  return bits > INT64_MAX ? INT64_MAX : (int64_t)bits;
}

// Each dtype that the host converts gets loops of its own, with its conversion inline.
// clang-format off
#define WIDEN(id, name, host, ...) WHEN_##host( \
  for (int64_t i = 0; element == DTYPE_##id && i < count; i++) \
    floats[i] = widen_##name(element_bits(DTYPE_##id, data, first + i));)
#define ROUND(id, name, host, ...) WHEN_##host( \
  for (int64_t i = 0; element == DTYPE_##id && i < count; i++) { \
    const uint64_t bits = round_to_##name(floats[i]); \
    overflows |= !isfinite(widen_##name(bits)) && isfinite(floats[i]); \
    memcpy(data + i * dtype_bytes(DTYPE_##id), &bits, dtype_bytes(DTYPE_##id)); \
  })
// clang-format on

void elements_to_floats(DType element, const unsigned char *data, int64_t first, int64_t count,
                        float *floats) {
  if (element == DTYPE_F32)
    memcpy(floats, data + first * sizeof *floats, count * sizeof *floats);
  for (int64_t i = 0; !dtype_is_floating(element) && i < count; i++)
    floats[i] = (float)element_integer(element, data, first + i);
  MLC_DTYPES(WIDEN)
}

bool elements_from_floats(DType element, const float *floats, int64_t count, unsigned char *data) {
  bool overflows = false;
  MLC_DTYPES(ROUND)
  return !overflows;
}

// Infinity and NaN have every bit of the exponent set, and it lies in the last two bytes.
bool elements_are_finite(DType element, const unsigned char *data, int64_t count) {
  const uint16_t exponent = 0x8000 - (0x8000 >> dtype_table[element].exponent_bits);
  const int bytes = dtype_bytes(element);
  bool are_finite = true;
  for (int64_t i = 1; i <= count; i++) {
    uint16_t top;
    memcpy(&top, data + i * bytes - sizeof top, sizeof top);
    are_finite &= (top & exponent) != exponent;
  }
  return are_finite;
}
