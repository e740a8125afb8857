// How names, strings and numbers are spelt.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ir/text/fields.h"

bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
         c == '.' || c == '\'';
}

bool is_path_character(char c) {
  return is_word_character(c) || (c && strchr("/-+<>", c));
}

static bool is_word(const char *text) {
  const char *end = text;
  while (is_word_character(*end))
    end++;
  return end > text && !*end;
}

bool is_number(const char *text) {
  return *text && !text[strspn(text, "0123456789")];
}

char *string_text(const char *text, Arena *arena) {
  char *quoted = arena_alloc(arena, 4 * strlen(text) + 3), *end = quoted;
  *end++ = '"';
  for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
    if (*c < ' ' || *c > '~') {
      end += snprintf(end, 5, "\\x%02x", *c);
      continue;
    }
    if (*c == '"' || *c == '\\')
      *end++ = '\\';
    *end++ = (char)*c;
  }
  *end = '"';
  return quoted;
}

void print_string(const char *text, FILE *out) {
  Arena scratch = {0};
  fputs(string_text(text, &scratch), out);
  arena_free(&scratch);
}

void print_name(const char *name, FILE *out) {
  if (is_word(name))
    fputs(name, out);
  else
    print_string(name, out);
}

const char *float_text(double number, Arena *arena) {
  if (isnan(number))
    return "nan";
  if (isinf(number))
    return number < 0 ? "-inf" : "inf";
  if (number == floor(number) && fabs(number) < 1e15)
    return arena_printf(arena, "%.1f", number);
  char text[32];
  for (int digits = 1; digits <= 17; digits++) {
    snprintf(text, sizeof text, "%.*g", digits, number);
    if (strtod(text, NULL) == number)
      break;
  }
  return arena_printf(arena, "%s%s", text, strpbrk(text, ".e") ? "" : ".0");
}

static const char *constant_text(const Node *node, Arena *arena) {
  double number = node->attr->number;
  DType dtype = node->type->dtype;
  if (dtype == DTYPE_F32)
    return float_text(number, arena);
  if (dtype == DTYPE_BOOL && (number == 0 || number == 1))
    return number == 0 ? "false" : "true";
  if (dtype == DTYPE_I32 && number == floor(number) && number >= INT32_MIN && number <= INT32_MAX)
    return arena_printf(arena, "%" PRId64, (int64_t)number);
  return arena_printf(arena, "%s(%s)", dtype_names[dtype], float_text(number, arena));
}

// The second node of a name is %name~2. Nodes with no name are %1, %2 and so on.
static const char *unique_name(const char *name, Table *counts, Arena *arena) {
  int **count = (int **)table_slot(counts, name, strlen(name));
  if (!*count)
    *count = ARENA_NEW(arena, int);
  int number = ++**count;
  if (!*name)
    return arena_printf(arena, "%%%d", number);
  if (!is_word(name) || is_number(name))
    name = string_text(name, arena);
  return number == 1 ? arena_printf(arena, "%%%s", name)
                     : arena_printf(arena, "%%%s~%d", name, number);
}

const char **module_value_names(const Module *module, Arena *arena) {
  const char **names = ARENA_ARRAY(arena, const char *, module->id_limit);
  Table counts = {.arena = arena};
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    names[node->id] =
        node->op == OP_CONST ? constant_text(node, arena) : unique_name(node->name, &counts, arena);
  }
  return names;
}
