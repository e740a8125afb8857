// The kernels of attention nodes. Each is a few lines that describe its tensors, as literals, to
// the fixed text of codegen/text/attention*.
#ifndef MLC_CODEGEN_ATTENTION_H
#define MLC_CODEGEN_ATTENTION_H

#include "codegen/kernels.h"

// One launch. The kernel's name is a stem, and its sources have an '@' where the final name goes,
// so that equal kernels have equal text.
typedef struct {
  Kernel kernel;
  Launch launch; // the arguments; `kernel` is left for the caller
} AttentionLaunch;

// For the attention nodes [first, end) of the module's list. A result with no storage is left out.
AttentionLaunch attention_generate(const Module *module, const Storage *storage, int first, int end,
                                   Arena *arena);

// A copy of such a kernel, with its final name.
Kernel attention_named(const Kernel *text, const char *name, Arena *arena);

// NULL gives NULL.
const MlcAttention *attention_copy(const MlcAttention *attention, Arena *arena);
// Prints it as an expression in C.
void attention_print_for_host(const MlcAttention *attention, FILE *out);

#endif
