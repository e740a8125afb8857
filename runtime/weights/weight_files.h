// The weights at one path: a .safetensors file, or a Hugging Face folder with one such file or
// with shards and an index. A folder may hold PEFT's adapter as well, or that alone.
#ifndef MLC_RUNTIME_WEIGHTS_WEIGHT_FILES_H
#define MLC_RUNTIME_WEIGHTS_WEIGHT_FILES_H

#include "runtime/tensors/safetensors.h"

#include <jansson.h>

#define FOLDER_WEIGHTS "model.safetensors"
#define FOLDER_INDEX "model.safetensors.index.json"
#define FOLDER_CONFIG "config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"
#define ADAPTER_CONFIG "adapter_config.json"
#define PEFT_PREFIX "base_model.model."

typedef struct {
  Safetensors *files;
  int count;
  json_t *file_of; // for each tensor's name, the number of its file
  char *index;     // its path, or NULL
  // From the folder's files, or from the metadata of a file that mlc wrote. Either may be NULL.
  json_t *config, *adapter;
  bool has_peft_file; // the last of `files`
} WeightFiles;

typedef struct {
  const Safetensors *file;
  const StoredTensor *stored; // NULL if there is none
} FoundTensor;

// Checks every header, and the index against them. Close the files whatever the result.
bool weight_files_open(WeightFiles *weights, const char *path, Failure *failure);
// The same without configs, and without a folder's adapter.
bool weight_files_open_model(WeightFiles *weights, const char *path, Failure *failure);
void weight_files_close(WeightFiles *weights);
bool folder_has_weights(const char *folder);

// As transformers does, it also tries the name with and without the base model's prefix. An
// adapter's tensor comes before the model's.
FoundTensor weight_files_find(const WeightFiles *weights, const char *name);
// Whether it is a buffer that transformers computes, or a head that repeats the tied embedding.
bool tensor_is_redundant(const WeightFiles *weights, FoundTensor found);

#endif
