// The weights at one path: a .safetensors file, or a Hugging Face folder with one such file or
// with shards and an index.
#ifndef MLC_RUNTIME_WEIGHTS_WEIGHT_FILES_H
#define MLC_RUNTIME_WEIGHTS_WEIGHT_FILES_H

#include "runtime/tensors/safetensors.h"

#include <jansson.h>

#define FOLDER_WEIGHTS "model.safetensors"
#define FOLDER_INDEX "model.safetensors.index.json"

typedef struct {
  Safetensors *files;
  int count;
  json_t *file_of; // for each tensor's name, the number of its file
  char *index;     // its path, or NULL
} WeightFiles;

typedef struct {
  const Safetensors *file;
  const StoredTensor *stored; // NULL if there is none
} FoundTensor;

// Checks every header, and the index against them. Close the files whatever the result.
bool weight_files_open(WeightFiles *weights, const char *path, Failure *failure);
void weight_files_close(WeightFiles *weights);
bool folder_has_weights(const char *folder);

// As transformers does, it also tries the name with and without the base model's prefix.
FoundTensor weight_files_find(const WeightFiles *weights, const char *name);

#endif
