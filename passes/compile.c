#include "passes/compile.h"

#include <string.h>

#include "passes/memory/memory.h"
#include "passes/passes.h"
#include "plan/module.h"

static bool compresses(const Options *options) {
  return options->compress;
}

static bool pairs(const Options *options) {
  return options->overlap == OVERLAP_PAIRS;
}

static bool offloads(const Options *options) {
  return options->offload;
}

const Pass pipeline[] = {
    {"simplify", pass_simplify, FORM_ELABORATED, "folds, merges and drops values", NULL},
    {"autodiff", pass_autodiff, FORM_ELABORATED, "adds the gradients, their norm and clipping",
     NULL},
    {"simplify", pass_simplify, FORM_DIFFERENTIATED, "tidies the backward pass", NULL},
    {"precision", pass_precision, FORM_DIFFERENTIATED, "chooses each value's format", NULL},
    {"microbatch", pass_microbatch, FORM_DIFFERENTIATED, "turns the batch into a loop", NULL},
    {"pipeline", pass_pipeline, FORM_MICROBATCHED, "cuts the graph into stages", NULL},
    {"shard", pass_shard, FORM_PIPELINED, "gives every value a layout", NULL},
    {"comm", pass_comm, FORM_SHARDED, "inserts collectives where layouts disagree", NULL},
    {"chunk", pass_chunk, FORM_LOCAL, "computes huge products a window at a time", NULL},
    {"training", pass_training, FORM_LOCAL, "drops what only evaluation needs", NULL},
    {"checkpoint", pass_checkpoint, FORM_LOCAL, "chooses what the backward pass recomputes", NULL},
    {"compress", pass_compress, FORM_LOCAL, "shrinks what waits for the backward pass", compresses},
    {"fuse", pass_fuse, FORM_LOCAL, "forms kernels, and orders dimensions in memory", NULL},
    {"pair", pass_pair, FORM_FUSED, "gives each turn two microbatches", pairs},
    {"schedule", pass_schedule, FORM_FUSED, "orders each stage's tasks", NULL},
    {"offload", pass_offload, FORM_SCHEDULED, "moves buffers to the host, and adds their copies",
     offloads},
    {"memory", pass_memory, FORM_SCHEDULED, "places every buffer in the arena", NULL},
};
const int pipeline_length = COUNT_OF(pipeline);
const Pass evaluation_pass = {"evaluation", pass_evaluation, FORM_LOCAL,
                              "in place of training: keeps the forward pass, without dropout",
                              NULL};

const Pass *find_pass(const char *name, Form form) {
  const Pass *found = strcmp(evaluation_pass.name, name) == 0 ? &evaluation_pass : NULL;
  for (int i = 0; i < pipeline_length; i++)
    if (strcmp(pipeline[i].name, name) == 0 && (!found || pipeline[i].needs == form))
      found = &pipeline[i];
  return found;
}

bool run_pass(const Pass *pass, Module *module, FILE *errors) {
  if (module->form != pass->needs) {
    fprintf(errors, "mlc: error: '%s' takes a module that is %s, and this one is %s\n", pass->name,
            form_names[pass->needs], form_names[module->form]);
    return false;
  }
  if (pass->is_asked_for && !pass->is_asked_for(&module->options))
    return true;
  if (!pass->run(module, errors))
    return false;
  if (module->drafted || module_verify(module, errors))
    return true;
  fprintf(errors, "mlc: internal error: pass '%s' left an invalid module\n", pass->name);
  return false;
}

// Takes a copy through `evaluation`, and through the passes that follow `training`.
static bool derive_evaluation(Module *module, int training_row, FILE *errors) {
  Module *whole = module_clone(module);
  bool ok = run_pass(&evaluation_pass, whole, errors);
  module->evaluation = ok ? module_clone(whole) : NULL; // without all that the pass dropped
  module_free(whole);
  for (int i = training_row + 1; i < pipeline_length && ok; i++)
    ok = run_pass(&pipeline[i], module->evaluation, errors);
  return ok;
}

Module *compile_exactly(const Module *elaborated, const Options *options, Observer *observer,
                        void *context, FILE *errors) {
  Module *module = module_clone(elaborated);
  module_set_options(module, options);
  bool ok = !observer || observer(context, "elaborate", module);
  for (int i = module->drafted; i < pipeline_length && ok; i++)
    ok = (pipeline[i].run != pass_training || derive_evaluation(module, i, errors)) &&
         run_pass(&pipeline[i], module, errors) &&
         (!observer || observer(context, pipeline[i].name, module));
  if (ok) {
    share_arenas(module->evaluation, module);
    ok = module->drafted || module_verify(module->evaluation, errors);
  }
  if (ok)
    return module;
  module_free(module);
  return NULL;
}

Module *compile_draft(const Module *start, const Options *options, const char *until,
                      FILE *errors) {
  Module *module = module_clone(start);
  module_set_options(module, options);
  while (module->drafted < pipeline_length &&
         !(until && strcmp(pipeline[module->drafted].name, until) == 0)) {
    if (!run_pass(&pipeline[module->drafted++], module, errors)) {
      module_free(module);
      return NULL;
    }
  }
  return module;
}
