// Error messages, spelling suggestions and shell quoting.
#include "cli/messages.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "support/spelling.h"

bool complain(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fflush(stdout);
  fputs("mlc: error: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  return false;
}

const char *suggestion(const char *word, const char *const *names, int count, Arena *arena) {
  Spelling spelling = {.word = word};
  for (int i = 0; i < count; i++)
    spelling_consider(&spelling, names[i]);
  return spelling.best ? arena_printf(arena, "; did you mean '%s'?", spelling.best) : "";
}

const char *joined(const char *const *names, int count, Arena *arena) {
  const char *list = "";
  for (int i = 0; i < count; i++)
    list = arena_printf(arena, "%s%s%s", list, !i ? "" : i + 1 < count ? ", " : " or ", names[i]);
  return list;
}

void print_shell_word(const char *word, FILE *out) {
  bool plain = *word != '\0';
  for (const char *c = word; *c; c++)
    plain &= isalnum((unsigned char)*c) || strchr("_-+./,:@", *c);
  if (plain) {
    fputs(word, out);
    return;
  }
  fputc('\'', out);
  for (const char *c = word; *c; c++) {
    if (*c == '\'')
      fputs("'\\''", out);
    else
      fputc(*c, out);
  }
  fputc('\'', out);
}

FILE *open_text(char **text, size_t *length) {
  FILE *out = open_memstream(text, length);
  if (!out) {
    complain("out of memory");
    exit(EXIT_FAILURE);
  }
  return out;
}
