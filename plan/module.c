#include "plan/module.h"

#include <string.h>

#include "ir/text.h"
#include "ir/text/fields.h"
#include "ir/verify.h"
#include "plan/plan.h"

static const char dump_heading[] = "# after ";

void module_print(const Module *module, FILE *out) {
  Arena scratch = {0};
  const char **names = module_value_names(module, &scratch);
  graph_print(module, names, out);
  if (module->plan)
    plan_print(module, names, out);
  arena_free(&scratch);
}

void module_dump(const Module *module, const char *pass, FILE *out) {
  fprintf(out, "%s%s\n", dump_heading, pass);
  module_print(module, out);
}

const char *dump_pass_name(const char *text, Arena *arena) {
  if (strncmp(text, dump_heading, strlen(dump_heading)) != 0)
    return NULL;
  const char *name = text + strlen(dump_heading), *end = name;
  while (is_word_character(*end))
    end++;
  return end > name ? arena_strndup(arena, name, (size_t)(end - name)) : NULL;
}

Module *module_parse(const char *text, const char *path, FILE *errors) {
  return graph_parse(text, path, plan_parse, errors);
}

bool module_verify(const Module *module, FILE *errors) {
  return graph_verify(module, errors) &&
         (module->form < FORM_SCHEDULED || plan_check(module, errors)) &&
         (!module->next_entry || module_verify(module->next_entry, errors));
}
