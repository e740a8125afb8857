// Numbers in files. The files are little-endian, and so is every machine that we run on.
#include "runtime/tensors/elements.h"

#include "runtime/support/numbers.h"

#include <math.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read without swapping bytes");

Format element_named(const char *name) {
  for (Format format = 0; format < FORMAT_COUNT; format++)
    if (format_table[format].file_name && strcmp(format_table[format].file_name, name) == 0)
      return format;
  return FORMAT_UNKNOWN;
}

static inline uint64_t element_bits(Format element, const unsigned char *data, int64_t index) {
  uint64_t bits = 0;
  int bytes = format_bytes(element);
  for (int i = 0; i < bytes; i++)
    bits |= (uint64_t)data[index * bytes + i] << 8 * i;
  return bits;
}

int64_t element_integer(Format element, const unsigned char *data, int64_t index) {
  uint64_t bits = element_bits(element, data, index);
  const int spare = 64 - format_table[element].bits;
  if (format_table[element].kind == NUMBER_SIGNED)
    return (int64_t)(bits << spare) >> spare;
  return bits > INT64_MAX ? INT64_MAX : (int64_t)bits;
}

// Each format that the host converts gets loops of its own, with its conversion inline.
// clang-format off
#define WIDEN(id, name, host, ...) WHEN_##host( \
  for (int64_t i = 0; element == FORMAT_##id && i < count; i++) \
    floats[i] = widen_##name(element_bits(FORMAT_##id, data, first + i));)
#define ROUND(id, name, host, ...) WHEN_##host( \
  for (int64_t i = 0; element == FORMAT_##id && i < count; i++) { \
    const uint64_t bits = round_to_##name(floats[i]); \
    overflows |= !isfinite(widen_##name(bits)) && isfinite(floats[i]); \
    memcpy(data + i * format_bytes(FORMAT_##id), &bits, format_bytes(FORMAT_##id)); \
  })
// clang-format on

void elements_to_floats(Format element, const unsigned char *data, int64_t first, int64_t count,
                        float *floats) {
  if (element == FORMAT_F32)
    memcpy(floats, data + first * sizeof *floats, count * sizeof *floats);
  for (int64_t i = 0; !format_is_real(element) && i < count; i++)
    floats[i] = (float)element_integer(element, data, first + i);
  MLC_FORMATS(WIDEN)
}

bool elements_from_floats(Format element, const float *floats, int64_t count, unsigned char *data) {
  bool overflows = false;
  MLC_FORMATS(ROUND)
  return !overflows;
}

// Infinity and NaN have every bit of the exponent set, and it lies in the last two bytes.
bool elements_are_finite(Format element, const unsigned char *data, int64_t count) {
  const uint16_t exponent = 0x8000 - (0x8000 >> format_table[element].exponent_bits);
  const int bytes = format_bytes(element);
  bool are_finite = true;
  for (int64_t i = 1; i <= count; i++) {
    uint16_t top;
    memcpy(&top, data + i * bytes - sizeof top, sizeof top);
    are_finite &= (top & exponent) != exponent;
  }
  return are_finite;
}
