#include "codegen/names.h"

#include <string.h>

enum { LONGEST_IDENTIFIER = 24 };

static bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

const char *identifier_from(const char *name, int components, Arena *arena) {
  const char *start = name + strlen(name);
  while (start > name && (start[-1] != '.' || --components))
    start--;
  char text[LONGEST_IDENTIFIER];
  size_t length = 0;
  for (const char *next = start; *next && length < sizeof text; next++) {
    char c = *next >= 'A' && *next <= 'Z' ? (char)(*next - 'A' + 'a') : *next;
    if ((c >= 'a' && c <= 'z') || (length && is_digit(c)))
      text[length++] = c;
    else if (length && text[length - 1] != '_')
      text[length++] = '_';
  }
  length -= length && text[length - 1] == '_';
  return length ? arena_strndup(arena, text, length) : "x";
}

static const char *numbered(Table *counts, const char *name) {
  const char *word = identifier_from(name, 1, counts->arena);
  void **slot = table_slot(counts, word, strlen(word));
  if (!*slot)
    *slot = ARENA_NEW(counts->arena, int);
  int *count = *slot;
  return arena_printf(counts->arena, "%s_%d", word, (*count)++);
}

void nest_assign_names(Nest *nest, Arena *arena) {
  if (nest->on_cpu)
    nest_assign_names(nest->on_cpu, arena);
  Table counts = {.arena = arena};
  for (int i = 0; i < nest->loop_count; i++)
    nest->loops[i].name = arena_printf(arena, "i%d", i);
  for (int i = 0; i < nest->parameters.count; i++)
    nest->parameters.items[i]->name = numbered(&counts, nest->parameters.items[i]->name);
  for (int id = 0; id < nest->values.count; id++) {
    Value *value = nest->values.items[id];
    if (!value->inlined && value->kind < VALUE_STORE)
      value->name = numbered(&counts, value->name);
  }
}
