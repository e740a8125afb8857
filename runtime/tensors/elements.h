// The types that numbers have in files, and reading them from any alignment.
#ifndef MLC_RUNTIME_TENSORS_ELEMENTS_H
#define MLC_RUNTIME_TENSORS_ELEMENTS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum {
  ELEMENT_BOOL,
  ELEMENT_U8,
  ELEMENT_I8,
  ELEMENT_U16,
  ELEMENT_I16,
  ELEMENT_U32,
  ELEMENT_I32,
  ELEMENT_U64,
  ELEMENT_I64,
  ELEMENT_F16,
  ELEMENT_BF16,
  ELEMENT_F32,
  ELEMENT_F64,
  ELEMENT_UNKNOWN
} Element;

// By its name in a safetensors file.
Element element_named(const char *name);
const char *element_name(Element element);
int element_bytes(Element element);

static inline bool element_is_integer(Element element) {
  return element <= ELEMENT_I64;
}

// A U64 beyond INT64_MAX reads as INT64_MAX.
int64_t element_integer(Element element, const unsigned char *data, int64_t index);
// Converts `count` elements of any known type, from number `first` on.
void elements_to_floats(Element element, const unsigned char *data, int64_t first, int64_t count,
                        float *floats);
// Of F16, BF16 or F32.
bool elements_are_finite(Element element, const unsigned char *data, int64_t count);
// Rounds to F16 or BF16. Returns false if a finite number became infinite.
bool elements_from_floats(Element element, const float *floats, int64_t count, unsigned char *data);

#endif
