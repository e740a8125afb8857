// Reads a .safetensors file in place.
#ifndef MLC_RUNTIME_TENSORS_SAFETENSORS_H
#define MLC_RUNTIME_TENSORS_SAFETENSORS_H

#include "runtime/support/files.h"
#include "runtime/tensors/elements.h"

#include <jansson.h>

typedef struct {
  char *name, *dtype;
  DType element;
  int rank;
  int64_t *shape;
  int64_t begin, end; // bytes from the start of the file
} StoredTensor;

typedef struct {
  char *path;
  MappedFile file;
  StoredTensor *tensors;
  int count;
  json_t *metadata; // or NULL
} Safetensors;

// Checks the whole header against the file's size. Close the file whatever the result.
bool safetensors_open(Safetensors *file, const char *path, Failure *failure);
void safetensors_close(Safetensors *file);
// NULL, with a failure that lists what the file does hold, if there is none.
const StoredTensor *safetensors_find(const Safetensors *file, const char *name, Failure *failure);

typedef struct {
  char text[256];
} ShapeText;

// As "2, 3", for messages.
ShapeText shape_text(const int64_t *shape, int rank);
bool same_shape(const int64_t *a, int a_rank, const int64_t *b, int b_rank);

#endif
