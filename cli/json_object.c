// Parses with jansson, and explains the mistakes that are usual in hand-written JSON.
#include "cli/json_object.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "cli/messages.h"
#include "support/file_text.h"

enum { MAX_JSON_MIB = 4 };

// What usually lies behind a syntax error at this token, as a note.
static const char *likely_cause(const json_error_t *error) {
  if (json_error_code(error) != json_error_invalid_syntax)
    return "";
  if (strstr(error->text, "'NaN'") || strstr(error->text, "'Infinity'"))
    return "\n  JSON has only finite numbers";
  if (strstr(error->text, "'`'"))
    return "\n  remove the ``` lines of Markdown";
  return "\n  JSON has no comments, no single quotes, and no comma after the last item";
}

static json_t *parse_object(const char *text, size_t length, const char *path, size_t flags) {
  const char *start = past_byte_order_mark(text);
  json_error_t error;
  json_t *root = json_loadb(start, length - (size_t)(start - text), flags, &error);
  if (json_is_object(root))
    return root;
  if (root)
    complain("%s does not hold a JSON object", path);
  else if (!length)
    complain("%s is empty", path);
  else if (is_utf16(text))
    complain("%s is UTF-16; save it as UTF-8", path);
  else if (json_error_code(&error) == json_error_stack_overflow)
    complain("%s:%d:%d: arrays and objects nest more than %d deep", path, error.line, error.column,
             JSON_PARSER_MAX_DEPTH);
  else
    complain("%s:%d:%d: this is not JSON in UTF-8: %s%s", path, error.line, error.column,
             error.text, likely_cause(&error));
  json_decref(root);
  return NULL;
}

json_t *read_json_object(FILE *file, const char *path, size_t flags) {
  size_t length;
  char *text = read_file_text(file, (size_t)MAX_JSON_MIB << 20, &length);
  if (!text && errno == EFBIG)
    complain("%s is larger than %d MiB; is it the right file?", path, MAX_JSON_MIB);
  else if (!text)
    complain("cannot read %s: %s", path, strerror(errno));
  json_t *root = text ? parse_object(text, length, path, flags) : NULL;
  free(text);
  return root;
}
