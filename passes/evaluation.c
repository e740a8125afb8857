// The passes `training` and `evaluation`. Until they run, one module holds both programs; each of
// the two keeps its own.
//
// Evaluation reports a sum and a count for each term of a loss or metric, and the trainer adds
// those up over the batches. The last batch may be short, so evaluation has a number of examples
// in place of a step, and every sum over the batch leaves the others out.
#include "ir/builder.h"
#include "passes/autodiff/delay.h"
#include "passes/passes.h"

// Dropout chooses its scale by select(0 < step, constant, constant).
static bool depends_on_mode(const Node *node) {
  if (node->op != OP_SELECT || node->operands[1]->op != OP_CONST ||
      node->operands[2]->op != OP_CONST)
    return false;
  const Node *test = node->operands[0];
  return test->op == OP_LT && node_is_constant(test->operands[0], 0) &&
         test->operands[1]->op == OP_STEP;
}

static void choose_mode(Node *node, bool is_training) {
  for (int i = 0; node->op == OP_MUL && i < node->operand_count; i++)
    if (depends_on_mode(node->operands[i]))
      node->operands[i] = node->operands[i]->operands[is_training ? 1 : 2];
}

bool pass_training(Module *module, FILE *errors) {
  (void)errors;
  NodeList nodes = module_take_nodes(module);
  for (int i = 0; i < nodes.count; i++) {
    choose_mode(nodes.items[i], true);
    if (!node_reports_term(nodes.items[i]))
      module_append(module, nodes.items[i]);
  }
  module_finish(module);
  return true;
}

// A draw of 1 is above every rate of dropout.
static void keep_everything(Module *module, Node *draw) {
  Builder builder = builder_at(module, draw);
  draw->op = OP_BROADCAST;
  draw->operands[0] = build_real(&builder, 1);
  node_set_attributes(draw, (Attributes){.over = draw->type->shape});
}

// `chunk` may have moved the end of the forward pass into the backward pass.
static void keep_forward_pass(Module *module) {
  NodeList nodes = module_take_nodes(module);
  for (int i = 0; i < nodes.count; i++) {
    Node *node = nodes.items[i];
    if (node_class(node) == CLASS_SINK && !node_reports_term(node))
      continue;
    choose_mode(node, false);
    for (int j = 0; j < node->operand_count; j++)
      node->operands[j] = without_delay(node->operands[j]);
    if (node->op == OP_RANDOM && node->operand_count)
      keep_everything(module, node);
    if (region_is_loop(node->region) && node->region != REGION_COUNT)
      node->region = REGION_FORWARD;
    node->forward = NULL;
    node->recomputed = false;
    module_append(module, node);
  }
  module_finish(module);
}

static Node *build_example_count(Builder *builder) {
  return build_leaf(builder, OP_STEP, FORMAT_I32, &(Shape){0}, NULL);
}

static Node *without_absent_examples(Builder *builder, Node *value) {
  Dim *batch = builder->module->batch;
  Node *position = build_iota(builder, batch);
  for (Axis axis = 0; axis < AXIS_COUNT; axis++)
    if (type_axes_splitting(value->type, batch) & AXIS_BIT(axis))
      node_set_placement(position, axis, value->type->on[axis]);
  if (value->type->window.dim == batch) {
    Node *whole = position;
    position = build(builder, OP_NARROW, 1, &whole, &(Attributes){.dim = batch});
    position->type = whole->type;
    node_set_window(position, value->type->window);
  }
  Node *is_present = build_binary(builder, OP_LT, position, build_example_count(builder));
  is_present->type = position->type;
  node_set_format(is_present, FORMAT_BOOL);
  Node *masked = build_select(builder, is_present, value, build_real(builder, 0));
  node_set_type(masked, type_passed_on(value->type));
  return masked;
}

// By id, the reports of counts that are fixed for a whole batch, though their sums follow the data.
static bool *find_counts_of_whole_batches(const Module *module, Arena *scratch) {
  bool *follows_data = ARENA_ARRAY(scratch, bool, module->id_limit);
  Table sums = {.arena = scratch};
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    follows_data[i] = node->op == OP_ACCUMULATE;
    for (int j = 0; j < node->operand_count; j++)
      follows_data[i] |= follows_data[node->operands[j]->id];
    if (follows_data[i] && node->op == OP_REPORT && node->attr->report == REPORT_SUM)
      table_put(&sums, node->attr->label, node);
  }
  bool *found = ARENA_ARRAY(scratch, bool, module->id_limit);
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    found[i] = node->op == OP_REPORT && !follows_data[i] && table_get(&sums, node->attr->label);
  }
  return found;
}

static Node *share_of_present_examples(Builder *builder, Node *count) {
  Node *batch = build_real(builder, (double)builder->module->batch->size);
  Node *present = build_cast(builder, build_example_count(builder), FORMAT_F32);
  return build_binary(builder, OP_MUL, build_binary(builder, OP_DIV, count, batch), present);
}

// A model cannot name the batch, so only the sums of its terms reduce it.
static void count_present_examples(Module *module) {
  Arena scratch = {0};
  const bool *counts_whole_batch = find_counts_of_whole_batches(module, &scratch);
  NodeList nodes = module_take_nodes(module);
  for (int i = 0; i < nodes.count; i++) {
    Node *node = nodes.items[i];
    Builder builder = builder_at(module, node);
    if (node->op == OP_SUM && shape_has(&node->attr->over, module->batch))
      node->operands[0] = without_absent_examples(&builder, node->operands[0]);
    else if (counts_whole_batch[i])
      node->operands[0] = share_of_present_examples(&builder, node->operands[0]);
    module_append(module, node);
  }
  arena_free(&scratch);
  module_finish(module);
}

bool pass_evaluation(Module *module, FILE *errors) {
  (void)errors;
  keep_forward_pass(module);
  count_present_examples(module);
  module->options.recompute = RECOMPUTE_NONE;
  return true;
}
