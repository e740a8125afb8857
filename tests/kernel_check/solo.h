// A back end opened for one rank with no program but kernels. The runtime's headers share names
// with the compiler's, so they stay behind this one. Each function exits if the back end fails.
#ifndef MLC_TESTS_KERNEL_CHECK_SOLO_H
#define MLC_TESTS_KERNEL_CHECK_SOLO_H

#include "runtime/mlc_program.h"

typedef struct Solo Solo;

// `arena` receives the device's address of `bytes` of memory. The workspace is at that offset.
Solo *solo_open(const char *backend, const char *folder, const MlcKernel *kernels, int kernel_count,
                int64_t bytes, int64_t workspace, char **arena);
// Copies `memory` to the start of the arena, runs the kernel, and copies it back.
void solo_launch(Solo *solo, int kernel, const MlcValue *arguments, int argument_count,
                 char *memory, int64_t bytes);
void solo_close(Solo *solo);

void require(bool condition, const char *cause);

#endif
