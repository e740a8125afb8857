// The passes, in order. Each takes a finished module and leaves one (see module_finish).
// A pass that cannot do what the user asked says why on `errors`, and returns false.
#ifndef MLC_PASSES_PASSES_H
#define MLC_PASSES_PASSES_H

#include <stdio.h>

#include "ir/ir.h"

enum { MAX_MICROBATCHES = 1 << 16 }; // in a step

bool pass_simplify(Module *module, FILE *errors);
bool pass_autodiff(Module *module, FILE *errors);
bool pass_precision(Module *module, FILE *errors);
bool pass_microbatch(Module *module, FILE *errors);
bool pass_pipeline(Module *module, FILE *errors);
bool pass_shard(Module *module, FILE *errors);
bool pass_comm(Module *module, FILE *errors);
bool pass_chunk(Module *module, FILE *errors);
bool pass_training(Module *module, FILE *errors);
bool pass_evaluation(Module *module, FILE *errors); // in place of `training`
bool pass_checkpoint(Module *module, FILE *errors);
bool pass_compress(Module *module, FILE *errors);
bool pass_fuse(Module *module, FILE *errors);
bool pass_pair(Module *module, FILE *errors);
bool pass_schedule(Module *module, FILE *errors);
bool pass_offload(Module *module, FILE *errors);
bool pass_memory(Module *module, FILE *errors);

#endif
