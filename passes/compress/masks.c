// Saves a boolean mask in place of an activation that the backward pass only tests. ReLU's gradient
// needs just x > 0, so that comparison moves to the forward pass, and x need not be kept.
#include "ir/analysis.h"
#include "passes/compress/compress.h"

typedef struct {
  Module *module;
  // By id:
  bool *movable;      // a backward node that the forward pass could compute in passing
  bool *needed;       // as a number, and not only for a test
  const Node **after; // of a movable node: the last forward value that it reads
  Node **hoisted;
} Hoisting;

static void find_movable(Hoisting *hoisting) {
  const NodeList *nodes = &hoisting->module->nodes;
  for (int i = 0; i < nodes->count; i++) {
    const Node *node = nodes->items[i];
    const Node **after = &hoisting->after[i];
    *after = node->region == REGION_FORWARD && node->op != OP_CONST ? node : NULL;
    hoisting->movable[i] = node->region == REGION_BACKWARD && node_is_elementwise(node);
    for (int j = 0; hoisting->movable[i] && j < node->operand_count; j++) {
      const Node *operand = node->operands[j], *source = hoisting->after[operand->id];
      hoisting->movable[i] = operand->op == OP_CONST || operand->region != REGION_BACKWARD ||
                             hoisting->movable[operand->id];
      if (source && (!*after || source->id > (*after)->id))
        *after = source;
    }
  }
}

static void find_needed(Hoisting *hoisting) {
  const NodeList *nodes = &hoisting->module->nodes;
  for (int i = nodes->count - 1; i >= 0; i--) {
    const Node *node = nodes->items[i];
    bool needs = !hoisting->movable[i] || (hoisting->needed[i] && node->type->dtype != DTYPE_BOOL);
    for (int j = 0; node->region == REGION_BACKWARD && j < node->operand_count; j++)
      hoisting->needed[node->operands[j]->id] |= needs;
  }
}

// By id: the movable nodes that read a kept value of their own size which only tests need.
static bool *find_worth_moving(const Hoisting *hoisting, Arena *scratch) {
  const Module *module = hoisting->module;
  bool *worth = ARENA_ARRAY(scratch, bool, module->id_limit);
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    worth[i] = node->region == REGION_FORWARD && node->op != OP_INPUT &&
               dtype_is_floating(node->type->dtype) && node_has(node, module->batch) &&
               !hoisting->needed[i];
    for (int j = 0; hoisting->movable[i] && j < node->operand_count; j++)
      worth[i] |= worth[node->operands[j]->id] &&
                  shape_includes(&node->operands[j]->type->shape, &node->type->shape);
  }
  return worth;
}

// Appends a forward copy of the node, after those of the backward nodes that it reads.
static Node *hoist(Hoisting *hoisting, Node *node) {
  if (!hoisting->movable[node->id])
    return node;
  Node **copy = &hoisting->hoisted[node->id];
  if (!*copy) {
    *copy = node_copy(hoisting->module, node);
    (*copy)->region = REGION_FORWARD;
    for (int i = 0; i < node->operand_count; i++)
      (*copy)->operands[i] = hoist(hoisting, node->operands[i]);
    module_append(hoisting->module, *copy);
  }
  return *copy;
}

void hoist_masks(Module *module) {
  Arena scratch = {0};
  int count = module->id_limit;
  Hoisting hoisting = {
      module, ARENA_ARRAY(&scratch, bool, count), ARENA_ARRAY(&scratch, bool, count),
      ARENA_ARRAY(&scratch, const Node *, count), ARENA_ARRAY(&scratch, Node *, count)};
  find_movable(&hoisting);
  find_needed(&hoisting);
  const bool *worth = find_worth_moving(&hoisting, &scratch);
  NodeList *masks_after = ARENA_ARRAY(&scratch, NodeList, count);
  NodeList nodes = module_take_nodes(module);
  for (int i = 0; i < nodes.count; i++)
    if (worth[i] && hoisting.needed[i] && nodes.items[i]->type->dtype == DTYPE_BOOL)
      LIST_PUSH(&scratch, masks_after[hoisting.after[i]->id], nodes.items[i]);

  Node **kept = ARENA_ARRAY(&scratch, Node *, count);
  for (int i = 0; i < nodes.count; i++) {
    Node *node = nodes.items[i];
    for (int j = 0; j < node->operand_count; j++)
      if (kept[node->operands[j]->id])
        node->operands[j] = kept[node->operands[j]->id];
    module_append(module, node);
    for (int j = 0; j < masks_after[i].count; j++)
      kept[masks_after[i].items[j]->id] = hoist(&hoisting, masks_after[i].items[j]);
  }
  arena_free(&scratch);
  module_finish(module);
}
