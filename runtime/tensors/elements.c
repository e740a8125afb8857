// Numbers in files. The files are little-endian, and so is every machine that we run on.
#include "runtime/tensors/elements.h"

#include "runtime/support/numbers.h"

#include <math.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read without swapping bytes");

static const struct {
  const char *name;
  int bytes;
} table[ELEMENT_UNKNOWN] = {
    [ELEMENT_BOOL] = {"BOOL", 1}, [ELEMENT_U8] = {"U8", 1},     [ELEMENT_I8] = {"I8", 1},
    [ELEMENT_U16] = {"U16", 2},   [ELEMENT_I16] = {"I16", 2},   [ELEMENT_U32] = {"U32", 4},
    [ELEMENT_I32] = {"I32", 4},   [ELEMENT_U64] = {"U64", 8},   [ELEMENT_I64] = {"I64", 8},
    [ELEMENT_F16] = {"F16", 2},   [ELEMENT_BF16] = {"BF16", 2}, [ELEMENT_F32] = {"F32", 4},
    [ELEMENT_F64] = {"F64", 8},
};

Element element_named(const char *name) {
  Element element = 0;
  while (element < ELEMENT_UNKNOWN && strcmp(table[element].name, name) != 0)
    element++;
  return element;
}

const char *element_name(Element element) {
  return table[element].name;
}

int element_bytes(Element element) {
  return table[element].bytes;
}

static uint64_t element_bits(Element element, const unsigned char *data, int64_t index) {
  uint64_t bits = 0;
  int bytes = table[element].bytes;
  for (int i = 0; i < bytes; i++)
    bits |= (uint64_t)data[index * bytes + i] << 8 * i;
  return bits;
}

int64_t element_integer(Element element, const unsigned char *data, int64_t index) {
  uint64_t bits = element_bits(element, data, index);
  switch (element) {
  case ELEMENT_I8: return (int8_t)bits;
  case ELEMENT_I16: return (int16_t)bits;
  case ELEMENT_I32: return (int32_t)bits;
  case ELEMENT_U64: return bits > INT64_MAX ? INT64_MAX : (int64_t)bits;
  default: return (int64_t)bits;
  }
}

static float element_float(Element element, const unsigned char *data, int64_t index) {
  double wide;
  switch (element) {
  case ELEMENT_F16: return widen_f16(element_bits(element, data, index));
  case ELEMENT_BF16: return widen_bf16(element_bits(element, data, index));
  case ELEMENT_F64: memcpy(&wide, data + index * sizeof wide, sizeof wide); return (float)wide;
  default: return (float)element_integer(element, data, index);
  }
}

void elements_to_floats(Element element, const unsigned char *data, int64_t first, int64_t count,
                        float *floats) {
  if (element == ELEMENT_F32)
    memcpy(floats, data + first * sizeof *floats, count * sizeof *floats);
  else if (element == ELEMENT_BF16) // what most published weights are, so worth a loop of its own
    for (int64_t i = 0; i < count; i++)
      floats[i] = widen_bf16(data[2 * (first + i)] | data[2 * (first + i) + 1] << 8);
  else
    for (int64_t i = 0; i < count; i++)
      floats[i] = element_float(element, data, first + i);
}

bool elements_from_floats(Element element, const float *floats, int64_t count,
                          unsigned char *data) {
  bool is_bf16 = element == ELEMENT_BF16, overflows = false;
  uint16_t infinity = is_bf16 ? 0x7f80 : 0x7c00;
  for (int64_t i = 0; i < count; i++) {
    uint16_t bits = is_bf16 ? round_to_bf16(floats[i]) : round_to_f16(floats[i]);
    overflows |= (bits & 0x7fff) == infinity && isfinite(floats[i]);
    memcpy(data + i * sizeof bits, &bits, sizeof bits);
  }
  return !overflows;
}

// Infinity and NaN have every bit of the exponent set, and it lies in the last two bytes.
bool elements_are_finite(Element element, const unsigned char *data, int64_t count) {
  const uint16_t exponent = element == ELEMENT_F16 ? 0x7c00 : 0x7f80;
  const int bytes = element_bytes(element);
  bool are_finite = true;
  for (int64_t i = 1; i <= count; i++) {
    uint16_t top;
    memcpy(&top, data + i * bytes - sizeof top, sizeof top);
    are_finite &= (top & exponent) != exponent;
  }
  return are_finite;
}
