// The parts of a node's line. Each is printed and read by a pair of functions that stand together.
#ifndef MLC_IR_TEXT_FIELDS_H
#define MLC_IR_TEXT_FIELDS_H

#include "ir/syntax.h"

bool is_word_character(char c);
bool is_number(const char *text); // digits alone
bool is_path_character(char c);
char *string_text(const char *text, Arena *arena); // what print_string prints

// A word where the name is one, else a string.
void print_name(const char *name, FILE *out);
const char *read_name(Reader *reader);
Dim *read_dim(Reader *reader);

// "%name" or "%name~2" as written, which is its key in the reader's table. `name` loses the suffix.
const char *read_value_key(Reader *reader, const char **name);
Node *find_value(Reader *reader, const char *key);
// Whether a value comes next, and not an attribute.
bool value_follows(Reader *reader);

// Reading leaves `stored.axis_count` at -1 where every dimension is an axis of its own.
void print_attributes(const Node *node, FILE *out);
void read_attributes(Reader *reader, Node *node);

Type read_type(Reader *reader);

#endif
