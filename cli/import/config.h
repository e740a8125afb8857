// Typed, range-checked settings from a Hugging Face config.json.
// The first bad setting is reported and sets `failed`. Readers then return their fallback, so a
// caller reads on and checks once. No reader returns the file's own text, which therefore cannot
// reach a model file.
#ifndef MLC_CLI_IMPORT_CONFIG_H
#define MLC_CLI_IMPORT_CONFIG_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "support/arena.h"

typedef struct {
  const char *path;
  json_t *root;
  Arena *arena;
  bool failed;
} Config;

// The caller releases `root`.
bool config_open(Config *config, const char *folder, Arena *arena);

// A key may be a path, as "section.key" or "list.0". NULL if it is absent; a null is returned as it
// is.
const json_t *config_find(Config *config, const char *key);
// Whether the key holds something other than null, false, {} or [].
bool config_has(Config *config, const char *key);

// Reports "PATH: 'key' is VALUE: " and the reason.
void config_refuse(Config *config, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

// An absent key or a null gives the fallback.
bool config_flag(Config *config, const char *key, bool fallback);
int64_t config_integer(Config *config, const char *key, int64_t fallback, int64_t minimum,
                       int64_t maximum);
double config_float(Config *config, const char *key, double fallback, double minimum,
                    double maximum);
// A position in `names`.
int config_choice(Config *config, const char *key, int fallback, const char *const *names,
                  int count);

#endif
