// third-entry MODEL FOLDER TP PP: compiles the model with a third entry point, which the front end
// cannot write. It halves every parameter, as an outer optimizer might, and counts its own calls in
// a state. It takes over the name "evaluation", so that --eval-data makes the trainer call it.
#include <stdlib.h>

#include "cli/output.h"
#include "codegen/host/host.h"
#include "frontend/frontend.h"
#include "ir/builder.h"
#include "passes/compile.h"

static const char entry[] = "evaluation";

static void update(Builder *builder, Node *target, Node *value) {
  build(builder, OP_UPDATE, 2, (Node *[]){target, value}, &(Attributes){.entry = entry});
}

static void count_calls(Builder *builder) {
  Node *calls =
      build_leaf(builder, OP_STATE, DTYPE_F32, &(Shape){0}, &(Attributes){.label = "calls"});
  Node *one = build_float(builder, 1);
  build_binary(builder, OP_INITIALIZE, calls, build_float(builder, 100));
  Node *more = build_binary(builder, OP_ADD, calls, one);
  Attributes report = {.report = REPORT_LOSS, .label = "calls", .term = 1, .entry = entry};
  build(builder, OP_REPORT, 1, &more, &report);
  report.report = REPORT_COUNT;
  build(builder, OP_REPORT, 1, &one, &report);
  update(builder, calls, more);
}

static void halve(Builder *builder, Node *parameter) {
  update(builder, parameter, build_binary(builder, OP_MUL, parameter, build_float(builder, 0.5)));
}

// Its nodes stand before the optimizer, as every read of a parameter must.
static void add_entry(Module *module) {
  Builder builder = {.module = module, .name = "third", .region = REGION_FORWARD};
  NodeList nodes = module_take_nodes(module);
  for (int i = 0; i < nodes.count; i++) {
    Node *node = nodes.items[i];
    module_append(module, node);
    if (node->op == OP_PARAM)
      halve(&builder, node);
    if (node->attr->report == REPORT_LR)
      count_calls(&builder);
    if (node->attr->entry) {
      Attributes attr = *node->attr;
      attr.entry = "held_out";
      node_set_attributes(node, attr);
    }
  }
  module_finish(module);
}

int main(int argc, char **argv) {
  Module *model =
      argc == 5 ? frontend_elaborate(&(ModelRequest){.path = argv[1]}, stderr, NULL) : NULL;
  if (!model)
    return 1;
  add_entry(model);
  Options options = default_options();
  options.tp = (int)strtol(argv[3], NULL, 10);
  options.pp = (int)strtol(argv[4], NULL, 10);
  options.recompute = RECOMPUTE_NONE;
  Module *module = compile_exactly(model, &options, NULL, NULL, stderr);
  if (!module)
    return 1;
  Output output = {0};
  const Storage *storage = module_storage(module, &output.arena);
  const KernelSet kernels = kernels_generate(module, storage, &output.arena);
  FILE *c = output_open(&output, "kernels.c"), *host = output_open(&output, "train.c");
  kernels_print_c(&kernels, c);
  host_print(module, storage, &kernels, host);
  const bool written = fclose(c) == 0 && fclose(host) == 0 && output_write(&output, argv[2]);
  output_free(&output);
  module_free(module);
  module_free(model);
  return !written;
}
