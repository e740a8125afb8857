// A safetensors file is a length, that many bytes of JSON, and packed data. Nothing in the header
// is trusted until it has been checked against the file.
#include "runtime/tensors/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8, LONGEST_HEADER = 100000000, NAMES_LISTED = 6 };

ShapeText shape_text(const int64_t *shape, int rank) {
  ShapeText result = {""};
  size_t length = 0;
  for (int i = 0; i < rank && length < sizeof result.text; i++)
    length += snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64,
                       i ? ", " : "", shape[i]);
  return result;
}

bool same_shape(const int64_t *a, int a_rank, const int64_t *b, int b_rank) {
  return a_rank == b_rank && (a_rank == 0 || memcmp(a, b, a_rank * sizeof *a) == 0);
}

static bool read_shape(StoredTensor *tensor, const json_t *shape) {
  tensor->rank = (int)json_array_size(shape);
  tensor->shape = allocate_zeroed(tensor->rank, sizeof *tensor->shape);
  for (int i = 0; i < tensor->rank; i++) {
    const json_t *size = json_array_get(shape, i);
    tensor->shape[i] = json_integer_value(size);
    if (!json_is_integer(size) || tensor->shape[i] < 0)
      return false;
  }
  return json_is_array(shape);
}

// A type that we do not know has no size to check. It is refused only if the tensor is used.
static bool size_agrees(const StoredTensor *tensor) {
  if (tensor->element == DTYPE_UNKNOWN)
    return true;
  int64_t bytes = dtype_bytes(tensor->element);
  for (int i = 0; i < tensor->rank; i++)
    if (__builtin_mul_overflow(bytes, tensor->shape[i], &bytes))
      return false;
  return bytes == tensor->end - tensor->begin;
}

static bool read_tensor(Safetensors *file, const char *name, json_t *entry, int64_t data_start,
                        Failure *failure) {
  StoredTensor *tensor = &file->tensors[file->count++];
  const char *dtype = NULL;
  json_t *shape = NULL;
  json_int_t begin = 0, end = 0;
  if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape", &shape, "data_offsets",
                  &begin, &end) != 0 ||
      !read_shape(tensor, shape) || begin < 0 || end < begin)
    return FAIL(failure, "%s is damaged: tensor '%s' has no valid dtype, shape and data_offsets",
                file->path, name);
  if (end > file->file.size - data_start)
    return FAIL(failure,
                "%s is truncated: tensor '%s' ends at byte %lld of the data, and the file holds "
                "only %" PRId64,
                file->path, name, end, file->file.size - data_start);
  tensor->name = allocate_text("%s", name);
  tensor->dtype = allocate_text("%s", dtype);
  tensor->element = element_named(dtype);
  tensor->begin = data_start + begin;
  tensor->end = data_start + end;
  if (!size_agrees(tensor))
    return FAIL(failure,
                "%s is damaged: tensor '%s' has %lld bytes, which is not the size of %s [%s]",
                file->path, name, end - begin, dtype, shape_text(tensor->shape, tensor->rank).text);
  return true;
}

static int by_range(const void *left, const void *right) {
  const StoredTensor *a = left, *b = right;
  if (a->begin != b->begin)
    return a->begin < b->begin ? -1 : 1;
  return (a->end > b->end) - (a->end < b->end);
}

static int by_name(const void *left, const void *right) {
  return strcmp(((const StoredTensor *)left)->name, ((const StoredTensor *)right)->name);
}

static bool check_packing(Safetensors *file, int64_t data_start, Failure *failure) {
  qsort(file->tensors, file->count, sizeof *file->tensors, by_range);
  int64_t end = data_start;
  for (int i = 0; i < file->count; i++) {
    const StoredTensor *tensor = &file->tensors[i];
    if (tensor->begin != end)
      return FAIL(failure, "%s is damaged: tensor '%s' %s", file->path, tensor->name,
                  tensor->begin < end ? "overlaps another" : "has a gap before it");
    end = tensor->end;
  }
  if (end != file->file.size)
    return FAIL(failure, "%s is damaged: %" PRId64 " bytes follow its last tensor", file->path,
                file->file.size - end);
  return true;
}

static bool read_header(Safetensors *file, json_t *header, int64_t data_start, Failure *failure) {
  if (!json_is_object(header))
    return FAIL(failure, "%s is not a safetensors file: its header is no JSON object", file->path);
  file->tensors = allocate_zeroed(json_object_size(header), sizeof *file->tensors);
  file->metadata = json_incref(json_object_get(header, "__metadata__"));
  const char *name = NULL;
  json_t *entry = NULL;
  json_object_foreach(header, name, entry) {
    if (strcmp(name, "__metadata__") != 0 && !read_tensor(file, name, entry, data_start, failure))
      return false;
  }
  if (!check_packing(file, data_start, failure))
    return false;
  qsort(file->tensors, file->count, sizeof *file->tensors, by_name);
  return true;
}

bool safetensors_open(Safetensors *file, const char *path, Failure *failure) {
  *file = (Safetensors){.path = allocate_text("%s", path)};
  if (!file_map(path, &file->file, failure))
    return false;
  if (file->file.size == 0)
    return FAIL(failure, "%s is empty", path);
  static const char pointer[] = "version https://git-lfs";
  if (file->file.size >= (int64_t)strlen(pointer) &&
      !memcmp(file->file.bytes, pointer, strlen(pointer)))
    return FAIL(failure, "%s is only a Git LFS pointer; fetch the file with `git lfs pull`", path);
  int64_t length =
      file->file.size < LENGTH_BYTES ? 0 : element_integer(DTYPE_U64, file->file.bytes, 0);
  if (length == 0 || length > LONGEST_HEADER)
    return FAIL(failure, "%s is not a safetensors file: it does not begin with a header's length",
                path);
  if (length > file->file.size - LENGTH_BYTES)
    return FAIL(failure,
                "%s is truncated: its header takes %" PRId64 " bytes, and the file has %" PRId64,
                path, length, file->file.size);
  json_error_t error;
  json_t *header = json_loadb((const char *)file->file.bytes + LENGTH_BYTES, length,
                              JSON_REJECT_DUPLICATES, &error);
  if (!header)
    return FAIL(failure, "%s is damaged: its header is not valid JSON: %s", path, error.text);
  bool ok = read_header(file, header, LENGTH_BYTES + length, failure);
  json_decref(header);
  return ok;
}

void safetensors_close(Safetensors *file) {
  for (int i = 0; i < file->count; i++) {
    free(file->tensors[i].name);
    free(file->tensors[i].dtype);
    free(file->tensors[i].shape);
  }
  free(file->tensors);
  free(file->path);
  json_decref(file->metadata);
  file_unmap(&file->file);
  *file = (Safetensors){0};
}

const StoredTensor *safetensors_find(const Safetensors *file, const char *name, Failure *failure) {
  StoredTensor key = {.name = (char *)name};
  const StoredTensor *found = bsearch(&key, file->tensors, file->count, sizeof key, by_name);
  if (found)
    return found;
  char names[1024] = "no tensors";
  size_t length = 0;
  for (int i = 0; i < file->count && i < NAMES_LISTED && length < sizeof names; i++)
    length += snprintf(names + length, sizeof names - length, "%s'%s'", i ? ", " : "",
                       file->tensors[i].name);
  failure_set(failure, "%s has no tensor '%s', which the model needs; it holds %s%s", file->path,
              name, names, file->count > NAMES_LISTED ? " and more" : "");
  return NULL;
}
