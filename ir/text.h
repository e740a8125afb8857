// The text form of a module's graph. plan/module.h has that of a whole module.
#ifndef MLC_IR_TEXT_H
#define MLC_IR_TEXT_H

#include "ir/syntax.h"

// `names` are those of module_value_names.
void graph_print(const Module *module, const char *const *names, FILE *out);
// `read_plan` reads what follows the nodes of a scheduled module.
Module *graph_parse(const char *text, const char *path, void (*read_plan)(Reader *reader),
                    FILE *errors);

#endif
