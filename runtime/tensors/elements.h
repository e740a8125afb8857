// Reads and writes the numbers in files, at any alignment.
#ifndef MLC_RUNTIME_TENSORS_ELEMENTS_H
#define MLC_RUNTIME_TENSORS_ELEMENTS_H

#include "support/dtypes.h"

#include <stdint.h>

// What a file may name, and support/dtypes.h has no row for.
#define DTYPE_UNKNOWN DTYPE_COUNT

// By its name in a safetensors file.
DType element_named(const char *name);

static inline bool element_is_integer(DType element) {
  return element != DTYPE_UNKNOWN && !dtype_is_floating(element);
}

// A U64 beyond INT64_MAX reads as INT64_MAX.
int64_t element_integer(DType element, const unsigned char *data, int64_t index);
// Converts `count` elements of any known type, from number `first` on.
void elements_to_floats(DType element, const unsigned char *data, int64_t first, int64_t count,
                        float *floats);
// Of a float with at least 16 bits.
bool elements_are_finite(DType element, const unsigned char *data, int64_t count);
// Rounds to a dtype that the host converts. Returns false if a finite number became infinite.
bool elements_from_floats(DType element, const float *floats, int64_t count, unsigned char *data);

#endif
