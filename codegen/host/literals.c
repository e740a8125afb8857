// Prints text and numbers as C that means only what it should, whatever bytes the text holds.
#include <inttypes.h>
#include <string.h>

#include "codegen/host/printer.h"

#define ENUMERATOR(id, ...) "DTYPE_" #id,
const char *const host_dtypes[DTYPE_COUNT] = {MLC_DTYPES(ENUMERATOR)};

// A question mark could start a trigraph, and a backslash could join two lines.
static bool is_plain(unsigned char c, const char *also_special) {
  return c >= ' ' && c <= '~' && c != '?' && c != '\\' && !strchr(also_special, c);
}

// An octal escape ends after three digits, where a hexadecimal one would run on.
void print_c_string(const char *text, FILE *out) {
  fputc('"', out);
  for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
    if (is_plain(*c, "\""))
      fputc(*c, out);
    else
      fprintf(out, "\\%03o", *c);
  }
  fputc('"', out);
}

void print_comment_text(const char *text, FILE *out) {
  for (const unsigned char *c = (const unsigned char *)text; *c; c++)
    fputc(is_plain(*c, "*") ? *c : '_', out);
}

void print_position_terms(const Position *position, FILE *out) {
  // C has no literal for the lowest number, which a random key may be.
  if (position->base == INT64_MIN)
    fputs("INT64_MIN", out);
  else
    fprintf(out, "%" PRId64, position->base);
  bool varies = false;
  for (Axis axis = 0; axis < AXIS_COUNT; axis++)
    varies |= position->step[axis] != 0;
  for (Axis axis = 0; varies && axis < AXIS_COUNT; axis++)
    fprintf(out, "%s%" PRId64, axis ? ", " : ", {", position->step[axis]);
  if (varies)
    fputc('}', out);
}
