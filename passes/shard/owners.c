// Finds the parameter that each value outside the loops belongs to, so that ZeRO and expert
// parallelism can shard a weight together with its gradient, its optimizer state and its update.
#include "passes/shard/owners.h"

#include "ir/analysis.h"
#include "ir/layout.h"

// The one owner of the tensors that the node reads. Scalars and rematerializable values have no
// say.
static Node *owner_of_operands(const Node *node, Node *const *owners,
                               const bool *rematerializable) {
  Node *owner = NULL;
  for (int i = 0; i < node->operand_count; i++) {
    const Node *operand = node->operands[i];
    if (rematerializable[operand->id] || !operand->type->shape.rank)
      continue;
    if (!owners[operand->id] || (owner && owner != owners[operand->id]))
      return NULL;
    owner = owners[operand->id];
  }
  return owner;
}

static Node *owner_of_users(const NodeList *users, Node *const *owners) {
  for (int i = 1; i < users->count; i++)
    if (owners[users->items[i]->id] != owners[users->items[0]->id])
      return NULL;
  return users->count ? owners[users->items[0]->id] : NULL;
}

Node **find_owners(const Module *module, Arena *arena) {
  Node **owners = ARENA_ARRAY(arena, Node *, module->id_limit);
  const bool *rematerializable = find_rematerializable(module, arena);
  Table parameters = {.arena = arena};
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    if (node->op == OP_PARAM && !table_get(&parameters, node->attr->label))
      table_put(&parameters, node->attr->label, node);
  }
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    const char *label = node->op == OP_PARAM || node->op == OP_GRADIENT ? node->attr->label
                        : node->op == OP_STATE                          ? node->attr->stored.owner
                                                                        : NULL;
    if (label)
      owners[i] = table_get(&parameters, label);
    else if (node_writes_target(node))
      owners[i] = owners[node->operands[0]->id];
    else if (!region_is_loop(node->region))
      owners[i] = owner_of_operands(node, owners, rematerializable);
  }
  const NodeList *users = module_users(module, arena);
  for (int i = module->nodes.count - 1; i >= 0; i--) {
    const Node *node = module->nodes.items[i];
    bool runs_once = !region_is_loop(node->region) || node->op == OP_ACCUMULATE;
    if (!owners[i] && runs_once && !rematerializable[i] && node->type->shape.rank &&
        node_class(node) != CLASS_LEAF)
      owners[i] = owner_of_users(&users[i], owners);
  }
  return owners;
}

void split_owned(Node *node, Dim *dim, AxisSet axes) {
  for (Axis axis = 0; axis < AXIS_COUNT; axis++) {
    if (!(axes & AXIS_BIT(axis)))
      continue;
    if (node_writes_target(node))
      node_set_placement(node, axis, node->operands[0]->type->on[axis]);
    else if (node_can_split(node, dim))
      node_set_placement(node, axis, placement_when_split(node, dim));
  }
}

void defer_scalar_sums(Module *module, AxisSet axes, Arena *arena) {
  const Placement partial_sum = {.kind = PLACE_PARTIAL, .reduction = REDUCE_SUM};
  const NodeList *users = module_users(module, arena);
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    if (node->op != OP_ADD || node->region != REGION_EPILOGUE || node->type->shape.rank ||
        !dtype_is_floating(node->type->dtype) || node->operands[0]->op == OP_CONST ||
        node->operands[1]->op == OP_CONST)
      continue;
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
      for (int j = 0; j < 2 && axes & AXIS_BIT(axis); j++)
        if (placement_equal(node->operands[j]->type->on[axis], partial_sum) &&
            users[node->operands[j]->id].count == 1)
          node_set_placement(node, axis, partial_sum);
  }
}
