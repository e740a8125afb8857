// The file is mapped, which refuses pipes and devices, where jansson's own reader would wait.
#include "runtime/weights/json_file.h"

#include "runtime/support/files.h"

#include <string.h>

enum { MOST_JSON_MIB = 64 }; // an index of shards has a line for each tensor

json_t *json_file_read(const char *path, Failure *failure) {
  MappedFile file;
  if (!file_map(path, &file, failure))
    return NULL;
  if (file.size > (int64_t)MOST_JSON_MIB << 20) {
    file_unmap(&file);
    failure_set(failure, "%s is larger than %d MiB; is it the right file?", path, MOST_JSON_MIB);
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
