// The `pair` pass: has each action of a loop take two microbatches, so that one of them can compute
// while the other communicates.
//
// Every kernel and task that depends on the microbatch gets a copy, and the two are marked as the
// first and the second half of the action. What is the same for both, such as a gather of weights,
// runs once. Both halves add into the same sums. The list has an action's first half before its
// second, and `schedule` interleaves them.
#include "passes/passes.h"
#include "plan/storage.h"

typedef struct {
  Module *module;
  const NodeList *nodes; // as they were
  // By id:
  Node **second; // NULL for what the halves share
  int *chain;    // for an accumulate, the id of the first that adds into its buffer
  Node **last;   // by that id: the latest accumulate of the new chain
} Pairer;

// A sum is the same for both halves by the time that anything reads it.
static bool depends_on_microbatch(const Pairer *pairer, const Node *node) {
  bool depends = node->op == OP_ACCUMULATE || node->type->on[AXIS_MICRO].kind != PLACE_REPLICATED;
  for (int i = 0; i < node->operand_count; i++)
    depends |= node->operands[i]->op != OP_ACCUMULATE && pairer->second[node->operands[i]->id];
  return depends;
}

static void copy_task(Pairer *pairer, int first, int end, int kernel) {
  for (int id = first; id < end; id++) {
    Node *node = pairer->nodes->items[id];
    Node *copy = pairer->second[id] = node_copy(pairer->module, node);
    Type type = *node->type;
    type.half = HALF_FIRST;
    node_set_type(node, type);
    type.half = HALF_SECOND;
    node_set_type(copy, type);
    copy->kernel = node->kernel ? kernel : 0;
    for (int i = 0; i < node->operand_count; i++)
      if (node->operands[i]->op != OP_ACCUMULATE && pairer->second[node->operands[i]->id])
        copy->operands[i] = pairer->second[node->operands[i]->id];
    if (node->op == OP_ACCUMULATE)
      pairer->chain[id] = node->operand_count == 2 ? pairer->chain[node->operands[1]->id] : id;
  }
}

static void make_second_halves(Pairer *pairer) {
  const NodeList *nodes = pairer->nodes;
  int kernel = 0;
  for (int id = 0; id < nodes->count; id++)
    kernel = nodes->items[id]->kernel > kernel ? nodes->items[id]->kernel : kernel;
  for (int first = 0, end; first < nodes->count; first = end) {
    end = kernel_end(pairer->module, first);
    bool depends = false;
    for (int id = first; id < end; id++)
      depends |= depends_on_microbatch(pairer, nodes->items[id]);
    if (depends)
      copy_task(pairer, first, end, ++kernel);
  }
}

// `id` is that of the node, or of the one that it is a copy of.
static void append(Pairer *pairer, Node *node, int id) {
  Module *module = pairer->module;
  int read = node->op == OP_ACCUMULATE ? 1 : node->operand_count;
  for (int i = 0; i < read; i++)
    if (node->operands[i]->op == OP_ACCUMULATE)
      node->operands[i] = pairer->last[pairer->chain[node->operands[i]->id]];
  if (node->op == OP_ACCUMULATE) {
    Node **last = &pairer->last[pairer->chain[id]], *term = node->operands[0];
    node->operands = ARENA_ARRAY(&module->arena, Node *, 2);
    node->operands[0] = term;
    node->operands[1] = *last;
    node->operand_count = *last ? 2 : 1;
    *last = node;
  }
  module_append(module, node);
}

static bool same_action(const Node *a, const Node *b) {
  return a->region == b->region && a->stage == b->stage && a->chunk == b->chunk;
}

static bool can_pair(const Module *module, FILE *errors) {
  const char *problem = module->mesh.size[AXIS_MICRO] % 2 ? "an odd number" : NULL;
  for (int id = 0; id < module->nodes.count; id++)
    problem = module->nodes.items[id]->type->half ? "pairs already" : problem;
  if (problem)
    fprintf(errors, "mlc: error: 'pair' takes an even number of microbatches, and this has %s\n",
            problem);
  return !problem;
}

bool pass_pair(Module *module, FILE *errors) {
  if (!can_pair(module, errors))
    return false;
  Arena scratch = {0};
  const NodeList nodes = module->nodes;
  Pairer pairer = {module, &nodes, ARENA_ARRAY(&scratch, Node *, nodes.count),
                   ARENA_ARRAY(&scratch, int, nodes.count),
                   ARENA_ARRAY(&scratch, Node *, nodes.count)};
  make_second_halves(&pairer);
  module_take_nodes(module);
  for (int first = 0, end = 0; first < nodes.count; first = end) {
    for (; end < nodes.count && same_action(nodes.items[first], nodes.items[end]); end++)
      append(&pairer, nodes.items[end], end);
    for (int id = first; id < end; id++)
      if (pairer.second[id])
        append(&pairer, pairer.second[id], id);
  }
  module->mesh.size[AXIS_MICRO] /= 2;
  module_finish(module);
  arena_free(&scratch);
  return true;
}
