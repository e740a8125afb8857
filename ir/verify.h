// Checks that a finished module's graph keeps every rule of its form.
#ifndef MLC_IR_VERIFY_H
#define MLC_IR_VERIFY_H

#include <stdio.h>

#include "ir/ir.h"

// Names the first node at fault on `errors`, with what was expected and what was found.
bool graph_verify(const Module *module, FILE *errors);

#endif
