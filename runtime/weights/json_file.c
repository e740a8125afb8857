// The file is mapped, which refuses pipes and devices, where jansson's own reader would wait.
#include "runtime/weights/json_file.h"

#include "runtime/support/files.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_JSON_MIB = 64 }; // an index of shards has a line for each tensor

json_t *json_file_read(const char *path, Failure *failure) {
  MappedFile file;
  if (!file_map(path, &file, failure))
    return NULL;
  if (file.size > (int64_t)MAX_JSON_MIB << 20) {
    file_unmap(&file);
    failure_set(failure, "%s is larger than %d MiB; is it the right file?", path, MAX_JSON_MIB);
    return NULL;
  }
  const char *text = file.bytes ? (const char *)file.bytes : "";
  int byte_order_mark = file.size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
  json_error_t error;
  json_t *json = json_loadb(text + byte_order_mark, file.size - byte_order_mark, 0, &error);
  file_unmap(&file);
  if (json_is_object(json))
    return json;
  if (json)
    failure_set(failure, "%s is damaged: it holds no JSON object", path);
  else
    failure_set(failure, "%s is damaged: it is not valid JSON at line %d: %s", path, error.line,
                error.text);
  json_decref(json);
  return NULL;
}

json_t *json_file_read_in(const char *folder, const char *name, Failure *failure) {
  char *path = allocate_text("%s/%s", folder, name);
  json_t *json = json_file_read(path, failure);
  free(path);
  return json;
}

bool text_file_write(const char *folder, const char *name, const char *text, Failure *failure) {
  char *path = allocate_text("%s/%s", folder, name);
  bool ok = file_write(path, text, strlen(text), failure) && path_sync(path, failure);
  free(path);
  return ok;
}

// With 15 digits where those are exact, so that 0.1 stays 0.1.
bool json_file_write(const char *folder, const char *name, const json_t *json, Failure *failure) {
  char *text = json_dumps(json, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
  json_t *again = json_loads(text, 0, NULL);
  if (!json_equal(json, again)) {
    free(text);
    text = json_dumps(json, JSON_INDENT(2));
  }
  json_decref(again);
  char *lines = allocate_text("%s\n", text);
  bool ok = text_file_write(folder, name, lines, failure);
  free(lines);
  free(text);
  return ok;
}
