// Fills in the text of a model.
#include "cli/import/template.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void template_set(Template *template, const char *name, const char *value) {
  LIST_PUSH(template->arena, template->variables, (TemplateVariable){name, value});
}

void template_set_if(Template *template, const char *name, bool condition) {
  if (condition)
    template_set(template, name, "true");
}

void template_set_flag(Template *template, const char *name, bool value) {
  template_set(template, name, value ? "true" : "false");
}

void template_set_integer(Template *template, const char *name, int64_t value) {
  template_set(template, name, arena_printf(template->arena, "%" PRId64, value));
}

void template_set_float(Template *template, const char *name, double value) {
  // From 9 digits up: a whole number beyond 32 bits gets an exponent, and so stays a float.
  int digits = 9;
  const char *text;
  do
    text = arena_printf(template->arena, "%.*g", digits++, value);
  while (strtod(text, NULL) != value);
  template_set(template, name, text);
}

static const char *find(const Template *template, const char *name) {
  for (int i = template->variables.count - 1; i >= 0; i--)
    if (strcmp(template->variables.items[i].name, name) == 0)
      return template->variables.items[i].value;
  return NULL;
}

static void print_line(const Template *template, char *line, FILE *out) {
  for (char *start; (start = strstr(line, "${"));) {
    fwrite(line, 1, (size_t)(start - line), out);
    line = start + 2;
    char *text = strsep(&line, "}");
    const char *value = find(template, strsep(&text, "?"));
    assert(line && (value || text));
    if (value)
      fputs(text ? text : value, out);
  }
  fprintf(out, "%s\n", line);
}

void template_print(const Template *template, FILE *out) {
  bool kept = true;
  for (char *rest = arena_strdup(template->arena, template->text); rest && *rest;) {
    char *line = strsep(&rest, "\n");
    if (strncmp(line, "#if ", 4) == 0)
      kept = find(template, line + 4);
    else if (strcmp(line, "#else") == 0)
      kept = !kept;
    else if (strcmp(line, "#end") == 0)
      kept = true;
    else if (kept)
      print_line(template, line, out);
  }
}
