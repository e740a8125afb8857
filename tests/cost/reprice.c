// For tools/validate-cost: compiles a model once, whether it fits or not, and predicts that one
// plan on several clusters.
//
//   reprice SHARE MODEL [options of mlc compile] -- CLUSTER.json...
//
// Under `--recompute auto`, it recomputes about SHARE of the forward pass's matmuls.
#include <jansson.h>
#include <math.h>
#include <stdlib.h>

#include "cli/cluster_file.h"
#include "cli/command_line.h"
#include "cost/cost.h"
#include "cost/estimate.h"
#include "passes/compile.h"

static double recomputed_matmuls(const Module *module) {
  double forward = 0, again = 0;
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    if (node->op == OP_DOT && (node->recomputed || node->region == REGION_FORWARD))
      *(node->recomputed ? &again : &forward) += node_flops(&module->mesh, node);
  }
  return again / forward;
}

// For one stage, by bisection on the bytes that are given up.
static Module *compile_recomputing(const Module *model, double share) {
  Options options = model->options;
  int remat_permille = REMAT_ALL / 2, low = 0, high = REMAT_ALL;
  options.remat_permille = &remat_permille;
  for (;; remat_permille = (low + high) / 2) {
    Module *module = compile_exactly(model, &options, NULL, NULL, stderr);
    double found = module ? recomputed_matmuls(module) : share;
    if (fabs(found - share) < 0.02 || high - low <= 2)
      return module;
    *(found < share ? &low : &high) = remat_permille;
    module_free(module);
  }
}

static json_t *time_json(StepTime time) {
  json_t *json = json_pack("{sf}", "step", time.step_seconds);
  for (TimeKind kind = 0; kind < TIME_KINDS; kind++)
    json_object_set_new(json, time_kind_names[kind], json_real(time.seconds[kind]));
  return json;
}

static bool print_prices(Module *module, const WordList *paths) {
  json_t *times = json_array();
  bool ok = true;
  for (int i = 0; ok && i < paths->count; i++) {
    ok = cluster_read(paths->items[i], &module->options.cluster);
    if (ok)
      json_array_append_new(times, time_json(predict_step(module)));
  }
  MemoryUse use = fullest_rank_memory(module);
  json_int_t state = use.parameters + use.gradients + use.optimizer;
  json_t *result =
      json_pack("{so sI sI}", "seconds", times, "peak", (json_int_t)use.peak, "state", state);
  json_dumpf(result, stdout, 0);
  json_decref(result);
  return ok;
}

int main(int argc, char **argv) {
  static const Command command = {.name = "reprice", .bit = FOR_RUN, .input_kind = "model file"};
  Arena arena = {0};
  CommandLine line;
  int status = STATUS_USAGE;
  bool parsed =
      argc > 2 && parse_command_line(&command, argc - 2, argv + 2, &arena, &line) == PARSED;
  Module *model = parsed ? load_model(&line, &status) : NULL;
  Module *module = NULL;
  if (model && model->options.recompute == RECOMPUTE_AUTO && model->options.pp == 1)
    module = compile_recomputing(model, strtod(argv[1], NULL));
  else if (model)
    module = compile_exactly(model, &model->options, NULL, NULL, stderr);
  if (model)
    status = module && print_prices(module, &line.trainer_arguments) ? STATUS_OK : STATUS_FAILED;
  module_free(module);
  module_free(model);
  arena_free(&arena);
  return status;
}
