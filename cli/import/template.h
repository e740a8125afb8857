// Fills in the text of a model, so that it holds only what this model needs.
//
//   ${name}                    the variable's value
//   ${name?text}               the text, if the variable is set
//   #if name, #else, #end      lines of their own, which keep or drop those between; not nested
#ifndef MLC_CLI_IMPORT_TEMPLATE_H
#define MLC_CLI_IMPORT_TEMPLATE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "support/arena.h"

typedef struct {
  const char *name, *value;
} TemplateVariable;

typedef struct {
  const char *text;
  LIST(TemplateVariable) variables;
  Arena *arena;
} Template;

// The latest value of a name counts.
void template_set(Template *template, const char *name, const char *value);
void template_set_if(Template *template, const char *name, bool condition);
// To "true" or "false".
void template_set_flag(Template *template, const char *name, bool value);
void template_set_integer(Template *template, const char *name, int64_t value);
// With no digit lost.
void template_set_float(Template *template, const char *name, double value);

void template_print(const Template *template, FILE *out);

#endif
