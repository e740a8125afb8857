// Reads a Hugging Face folder's config.json.
#include "cli/import/config.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/json_object.h"
#include "cli/messages.h"

enum { MAX_SHOWN = 60 };

bool config_open(Config *config, const char *folder, Arena *arena) {
  *config = (Config){arena_printf(arena, "%s/config.json", folder), .arena = arena};
  FILE *file = fopen(config->path, "rb");
  if (!file)
    return complain("cannot open %s: %s\n"
                    "  give a model's folder, such as 'hf download NAME --local-dir DIR' makes",
                    config->path, strerror(errno));
  config->root = read_json_object(file, config->path, 0);
  return config->root;
}

const json_t *config_find(Config *config, const char *key) {
  const json_t *value = config->root;
  for (char *rest = arena_strdup(config->arena, key); rest;) {
    const char *part = strsep(&rest, ".");
    value = json_is_array(value) ? json_array_get(value, strtoul(part, NULL, 10))
                                 : json_object_get(value, part);
  }
  return value;
}

static const json_t *find_value(Config *config, const char *key) {
  const json_t *value = config_find(config, key);
  return json_is_null(value) ? NULL : value;
}

bool config_has(Config *config, const char *key) {
  const json_t *value = find_value(config, key);
  if (json_is_object(value) || json_is_array(value))
    return json_object_size(value) || json_array_size(value);
  return value && !json_is_false(value);
}

void config_refuse(Config *config, const char *key, const char *format, ...) {
  if (config->failed)
    return;
  config->failed = true;
  va_list arguments;
  va_start(arguments, format);
  const char *reason = arena_vprintf(config->arena, format, arguments);
  va_end(arguments);
  char *shown = json_dumps(config_find(config, key),
                           JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
  complain("%s: '%s' is %.*s%s: %s", config->path, key, MAX_SHOWN, shown ? shown : "missing",
           shown && strlen(shown) > MAX_SHOWN ? "..." : "", reason);
  free(shown);
}

bool config_flag(Config *config, const char *key, bool fallback) {
  const json_t *value = find_value(config, key);
  if (json_is_boolean(value))
    return json_is_true(value);
  if (value)
    config_refuse(config, key, "it must be true or false");
  return fallback;
}

int64_t config_integer(Config *config, const char *key, int64_t fallback, int64_t minimum,
                       int64_t maximum) {
  const json_t *value = find_value(config, key);
  int64_t number = json_integer_value(value);
  if (json_is_integer(value) && number >= minimum && number <= maximum)
    return number;
  if (value)
    config_refuse(config, key, "it must be a whole number from %" PRId64 " to %" PRId64, minimum,
                  maximum);
  return fallback;
}

double config_float(Config *config, const char *key, double fallback, double minimum,
                    double maximum) {
  const json_t *value = find_value(config, key);
  double number = json_number_value(value);
  if (json_is_number(value) && number >= minimum && number <= maximum)
    return number;
  if (value)
    config_refuse(config, key, "it must be a number from %g to %g", minimum, maximum);
  return fallback;
}

int config_choice(Config *config, const char *key, int fallback, const char *const *names,
                  int count) {
  const json_t *value = find_value(config, key);
  if (!value)
    return fallback;
  for (int i = 0; json_is_string(value) && i < count; i++)
    if (strcmp(json_string_value(value), names[i]) == 0)
      return i;
  config_refuse(config, key, "mlc can import only %s", joined(names, count, config->arena));
  return fallback;
}
