// Runs generated kernels one at a time on a real back end, with no trainer around them.
#ifndef MLC_TESTS_KERNEL_CHECK_RIG_H
#define MLC_TESTS_KERNEL_CHECK_RIG_H

#include "codegen/kernels.h"

typedef struct {
  const char *backend; // the path of libmlc_cpu.so or libmlc_cuda.so
  const char *folder;  // an existing one, for kernels.c and kernels.cu
} Target;

typedef struct Rig Rig;

// Compiles the kernels, for launches that use up to `bytes`, with attention's workspace at the
// offset `workspace`. These two exit if the back end fails.
Rig *rig_open(const Target *target, const KernelSet *set, int64_t bytes, int64_t workspace,
              Arena *arena);
// Copies `memory` to the device and back. `values` has each number, and each buffer's offset.
void rig_launch(Rig *rig, const Launch *launch, const int64_t *values, char *memory, int64_t bytes);
void rig_close(Rig *rig);

double element_get(const char *buffer, DType dtype, int64_t index);
void element_set(char *buffer, DType dtype, int64_t index, double value);

#endif
