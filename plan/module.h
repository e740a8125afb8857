// Prints, parses and verifies a whole module: its graph, and its plan if it has one. What is
// printed parses back to a module that prints the same.
#ifndef MLC_PLAN_MODULE_H
#define MLC_PLAN_MODULE_H

#include <stdio.h>

#include "ir/ir.h"

void module_print(const Module *module, FILE *out);
// A dump: the same, under a comment that names the pass.
void module_dump(const Module *module, const char *pass, FILE *out);
// The pass that a dump names, or NULL.
const char *dump_pass_name(const char *text, Arena *arena);

// Returns NULL after saying what is wrong on `errors`. `path` is for messages.
// The module is finished, but still has to be verified.
Module *module_parse(const char *text, const char *path, FILE *errors);

// Names the first fault on `errors`, with what was expected and what was found.
bool module_verify(const Module *module, FILE *errors);

#endif
