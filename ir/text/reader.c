// Reads the words, strings, numbers and values of the text form.
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ir/text/fields.h"

enum { MAX_CONSTANTS = 1000000 }; // one line can hold any number of them

_Noreturn void reader_fail(Reader *reader, const char *format, ...) {
  int line = 1;
  const char *line_start = reader->text;
  for (const char *c = reader->text; c < reader->last; c++) {
    if (*c == '\n') {
      line++;
      line_start = c + 1;
    }
  }
  fprintf(reader->errors, "%s:%d:%td: error: ", reader->path, line, reader->last - line_start + 1);
  va_list arguments;
  va_start(arguments, format);
  vfprintf(reader->errors, format, arguments);
  va_end(arguments);
  fputc('\n', reader->errors);
  longjmp(reader->failure, 1);
}

static void skip_blanks(Reader *reader) {
  while (*reader->at == ' ' || *reader->at == '\t' || *reader->at == '\r')
    reader->at++;
}

static void start_word(Reader *reader) {
  skip_blanks(reader);
  reader->last = reader->at;
}

char reader_peek(Reader *reader) {
  skip_blanks(reader);
  return *reader->at == '#' ? '\n' : *reader->at;
}

static bool token_follows(Reader *reader, const char *token) {
  skip_blanks(reader);
  size_t length = strlen(token);
  return strncmp(reader->at, token, length) == 0 &&
         !(is_word_character(token[length - 1]) && is_word_character(reader->at[length]));
}

bool read_if(Reader *reader, const char *token) {
  if (!token_follows(reader, token))
    return false;
  reader->last = reader->at;
  reader->at += strlen(token);
  return true;
}

void read_token(Reader *reader, const char *token) {
  start_word(reader);
  if (!read_if(reader, token))
    reader_fail(reader, "expected '%s'", token);
}

void read_line_end(Reader *reader) {
  start_word(reader);
  if (reader_peek(reader) != '\n' && *reader->at)
    reader_fail(reader, "expected the end of the line");
  while (reader_peek(reader) == '\n') {
    reader->at = strchrnul(reader->at, '\n');
    reader->at += *reader->at == '\n';
  }
}

const char *read_word(Reader *reader) {
  start_word(reader);
  while (is_word_character(*reader->at))
    reader->at++;
  if (reader->at == reader->last)
    reader_fail(reader, "expected a name");
  return arena_strndup(&reader->module->arena, reader->last, (size_t)(reader->at - reader->last));
}

static char read_escape(Reader *reader) {
  const char *c = reader->at;
  if (c[1] == '"' || c[1] == '\\') {
    reader->at += 2;
    return c[1];
  }
  long byte = 0;
  if (c[1] == 'x' && c[2] && c[3]) {
    char digits[] = {c[2], c[3], 0};
    byte = strspn(digits, "0123456789abcdefABCDEF") == 2 ? strtol(digits, NULL, 16) : 0;
  }
  if (!byte) {
    reader->last = c;
    reader_fail(reader, "an escape is \\\", \\\\, or a byte from \\x01 to \\xff");
  }
  reader->at += 4;
  return (char)byte;
}

const char *read_string(Reader *reader) {
  start_word(reader);
  if (*reader->at != '"')
    reader_fail(reader, "expected a string");
  const char *close = ++reader->at;
  for (; *close != '"'; close += *close == '\\' && close[1] ? 2 : 1)
    if (!*close || *close == '\n')
      reader_fail(reader, "this string never ends");
  char *text = arena_alloc(&reader->module->arena, (size_t)(close - reader->at) + 1), *end = text;
  while (reader->at < close)
    *end++ = *reader->at == '\\' ? read_escape(reader) : *reader->at++;
  reader->at++;
  return text;
}

const char *read_name(Reader *reader) {
  return reader_peek(reader) == '"' ? read_string(reader) : read_word(reader);
}

Dim *read_dim(Reader *reader) {
  const char *name = read_name(reader);
  Dim *dim = module_find_dim(reader->module, name);
  if (!dim)
    reader_fail(reader, "there is no dimension %s", string_text(name, &reader->module->arena));
  return dim;
}

int read_choice(Reader *reader, const char *const *names, int count) {
  start_word(reader);
  for (int i = 0; i < count; i++)
    if (read_if(reader, names[i]))
      return i;
  const char *list = names[0];
  for (int i = 1; i < count; i++)
    list = arena_printf(&reader->module->arena, "%s, %s", list, names[i]);
  reader_fail(reader, "expected one of: %s", list);
}

static bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

int64_t read_integer(Reader *reader, int64_t lowest, int64_t highest) {
  start_word(reader);
  char *end;
  errno = 0;
  int64_t value = strtoll(reader->at, &end, 10);
  if (!is_digit(reader->at[*reader->at == '-']) || errno || value < lowest || value > highest)
    reader_fail(reader, "expected a whole number from %" PRId64 " to %" PRId64, lowest, highest);
  reader->at = end;
  return value;
}

uint64_t read_unsigned(Reader *reader) {
  start_word(reader);
  char *end;
  errno = 0;
  uint64_t value = strtoull(reader->at, &end, strncmp(reader->at, "0x", 2) == 0 ? 16 : 10);
  if (!is_digit(*reader->at) || errno)
    reader_fail(reader, "expected a whole number of at most 64 bits");
  reader->at = end;
  return value;
}

static bool float_follows(Reader *reader) {
  char next = reader_peek(reader);
  return is_digit(next) || next == '-' || token_follows(reader, "inf") ||
         token_follows(reader, "nan");
}

double read_float(Reader *reader) {
  start_word(reader);
  char *end;
  double value = strtod(reader->at, &end);
  if (!float_follows(reader) || end == reader->at)
    reader_fail(reader, "expected a number");
  reader->at = end;
  return value;
}

const char *read_value_key(Reader *reader, const char **name) {
  read_token(reader, "%");
  const char *start = reader->last;
  bool quoted = *reader->at == '"';
  *name = read_name(reader);
  if (!quoted && is_number(*name))
    *name = "";
  if (*reader->at == '~') {
    reader->at++;
    read_integer(reader, 0, INT32_MAX);
  }
  reader->last = start;
  return arena_strndup(&reader->module->arena, start, (size_t)(reader->at - start));
}

Node *find_value(Reader *reader, const char *key) {
  Node *node = table_get(&reader->values, key);
  if (!node)
    reader_fail(reader, "%s is not defined before this", key);
  return node;
}

bool value_follows(Reader *reader) {
  for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
    if (token_follows(reader, dtype_names[dtype]))
      return true;
  return reader_peek(reader) == '%' || float_follows(reader) || token_follows(reader, "true") ||
         token_follows(reader, "false");
}

// Equal constants are one node, which stands before its first user.
static Node *intern_constant(Reader *reader, DType dtype, double number) {
  unsigned char key[1 + sizeof number] = {(unsigned char)dtype};
  memcpy(key + 1, &number, sizeof number);
  Node **node = (Node **)table_slot(&reader->values, key, sizeof key);
  if (*node)
    return *node;
  if (reader->nodes_complete)
    reader_fail(reader, "no node uses this constant");
  if (++reader->constants > MAX_CONSTANTS)
    reader_fail(reader, "a dump may have at most %d different constants", MAX_CONSTANTS);
  *node = node_new(reader->module, OP_CONST, 0);
  node_set_dtype(*node, dtype);
  node_set_attributes(*node, (Attributes){.number = number});
  (*node)->region = reader->module->form >= FORM_MICROBATCHED ? REGION_INIT : REGION_FORWARD;
  module_append(reader->module, *node);
  return *node;
}

Node *read_value(Reader *reader) {
  start_word(reader);
  if (!value_follows(reader))
    reader_fail(reader, "expected a %%name or a constant");
  if (*reader->at == '%') {
    const char *name;
    return find_value(reader, read_value_key(reader, &name));
  }
  bool truth = read_if(reader, "true");
  if (truth || read_if(reader, "false"))
    return intern_constant(reader, DTYPE_BOOL, truth);
  if (float_follows(reader)) {
    double number = read_float(reader);
    bool whole = reader->last + strspn(reader->last, "-0123456789") >= reader->at;
    return intern_constant(reader, whole ? DTYPE_I32 : DTYPE_F32, number);
  }
  DType dtype = read_choice(reader, dtype_names, DTYPE_COUNT);
  read_token(reader, "(");
  double number = read_float(reader);
  read_token(reader, ")");
  return intern_constant(reader, dtype, number);
}
