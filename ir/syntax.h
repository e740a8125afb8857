// The words of the text form, for the files that print and parse its parts.
#ifndef MLC_IR_SYNTAX_H
#define MLC_IR_SYNTAX_H

#include <setjmp.h>
#include <stdio.h>

#include "ir/ir.h"

// How each node is referred to, by id: a unique "%name", or for a constant the number itself.
const char **module_value_names(const Module *module, Arena *arena);

// A node's line without its indentation or its end, and the part of it after the colon.
void print_node(const Node *node, const char *const *names, FILE *out);
void print_type(const Type *type, FILE *out);

// In double quotes, with every byte that is not printable ASCII escaped.
void print_string(const char *text, FILE *out);
// The shortest text that reads back as the same bits, with a point or an exponent if it is finite.
const char *float_text(double number, Arena *arena);

// Reads a line at a time. Each function first skips blanks, but never a line's end. Whatever finds
// something wrong says so, with file, line and column, and jumps to `failure`: so allocate from the
// module's arena only.
typedef struct {
  const char *path, *text;
  const char *at;   // what is still to be read
  const char *last; // where the latest word began; errors point here
  Module *module;
  int constants;
  Table values;        // nodes by their text, and constants by their dtype and bits
  bool nodes_complete; // no new constant may be made
  FILE *errors;
  jmp_buf failure;
} Reader;

_Noreturn void reader_fail(Reader *reader, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

// The next character: '\n' at a line's end or a comment, and '\0' at the end of the text.
char reader_peek(Reader *reader);
// A token is punctuation or a whole word. Words are made of letters, digits and _ . ' alone.
bool read_if(Reader *reader, const char *token);
void read_token(Reader *reader, const char *token);
// Passes the rest of a line, which may only be a comment, and any empty or comment lines after it.
void read_line_end(Reader *reader);

const char *read_word(Reader *reader);
const char *read_string(Reader *reader);
int read_choice(Reader *reader, const char *const *names, int count);
int64_t read_integer(Reader *reader, int64_t lowest, int64_t highest);
uint64_t read_unsigned(Reader *reader);
double read_float(Reader *reader);
// The "%name" of a node that has been read, or a constant.
Node *read_value(Reader *reader);

#endif
