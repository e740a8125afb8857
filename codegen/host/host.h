// Prints train.c: a placed module as the tables of runtime/mlc_program.h.
#ifndef MLC_CODEGEN_HOST_HOST_H
#define MLC_CODEGEN_HOST_HOST_H

#include <stdio.h>

#include "codegen/kernels.h"

// Every train.c starts with this line.
extern const char host_heading[];

// With all of the module's entry points.
void host_print(const Module *module, const Storage *storage, const KernelSet *kernels, FILE *out);

#endif
