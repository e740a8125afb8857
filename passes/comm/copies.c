// Keeps the replicas of parameters and state identical to the bit. Two process groups that
// all-reduce the same terms may add them in different orders, and their replicas would then drift
// apart; see node_unequal_axes. Nothing changes where no sum has more than two ranks.
//
// The loops are left alone, so their cost stays. Before a value may reach the optimizer or a first
// value, its last sum spans every rank that holds a copy, and is divided by the number of copies.
// An all-reduce that is there anyway takes in those ranks, moves about as many bytes for each, and
// keeps its place in a bucket. Only what was scattered, or summed in a loop, needs one more.
#include "ir/layout.h"
#include "passes/comm/comm.h"

typedef struct {
  Module *module;
  bool *is_stored;  // by id: whether a parameter or state depends on it
  AxisSet *unequal; // by id
  Node **mean;      // by id: the value with equal copies that takes its place
} Copies;

static bool is_whole(const Node *node) {
  return !type_axes_placed(node->type, PLACE_PARTIAL);
}

// 16 bits would round the sum of the copies, or overflow. A later value takes the mean instead.
static bool can_take_mean(const Node *node) {
  return node->type->dtype == DTYPE_F32 && is_whole(node);
}

static bool is_sum(const Node *node) {
  return node->op == OP_ALL_REDUCE && collective_reduction(node) == REDUCE_SUM;
}

// Widens the all-reduce until its copies are equal, and returns what it stands for.
static Node *take_in_copies(Copies *copies, Node *sum) {
  const Mesh *mesh = &copies->module->mesh;
  AxisSet own = sum->attr->axes;
  for (AxisSet unequal; (unequal = node_unequal_axes(mesh, sum, copies->unequal));)
    node_set_attributes(sum, (Attributes){.axes = sum->attr->axes | unequal});
  Builder builder = builder_at(copies->module, sum);
  Node *count = build_float(&builder, mesh_ranks(mesh, sum->attr->axes & ~own));
  Node *mean = build_binary(&builder, OP_DIV, sum, count);
  mean->type = sum->type;
  return mean;
}

static Node *mean_of_copies(Copies *copies, Node *value, const Node *user) {
  Builder builder = builder_at(copies->module, user);
  builder.name = value->name;
  Node *sum = build(&builder, OP_ALL_REDUCE, 1, &value, NULL);
  sum->type = value->type;
  return take_in_copies(copies, sum);
}

static void append_with_equal_copies(Copies *copies, Node *node) {
  const Mesh *mesh = &copies->module->mesh;
  for (int i = 0; i < node->operand_count; i++)
    if (copies->mean[node->operands[i]->id])
      node->operands[i] = copies->mean[node->operands[i]->id];
  bool must_change = (node->region == REGION_INIT || node->region == REGION_EPILOGUE) &&
                     copies->is_stored[node->id] && is_whole(node) &&
                     node_unequal_axes(mesh, node, copies->unequal);
  for (int i = 0; must_change && i < node->operand_count; i++) {
    Node *value = node->operands[i];
    if (copies->unequal[value->id] && can_take_mean(value)) {
      if (!copies->mean[value->id])
        copies->mean[value->id] = mean_of_copies(copies, value, node);
      node->operands[i] = copies->mean[value->id];
    }
  }
  module_append(copies->module, node);
  if (must_change && is_sum(node) && can_take_mean(node))
    copies->mean[node->id] = take_in_copies(copies, node);
  copies->unequal[node->id] = node_unequal_axes(mesh, node, copies->unequal);
}

static void find_stored(const NodeList *nodes, bool *is_stored) {
  for (int i = nodes->count - 1; i >= 0; i--) {
    const Node *node = nodes->items[i];
    is_stored[node->id] |= node->op == OP_UPDATE || node->op == OP_INITIALIZE;
    for (int j = 0; j < node->operand_count; j++)
      is_stored[node->operands[j]->id] |= is_stored[node->id];
  }
}

void keep_copies_equal(Module *module) {
  enum { MAX_IDS_FOR_A_NODE = 4 }; // its own, an all-reduce, a count and a division
  Arena scratch = {0};
  int ids = MAX_IDS_FOR_A_NODE * module->id_limit;
  Copies copies = {module, ARENA_ARRAY(&scratch, bool, ids), ARENA_ARRAY(&scratch, AxisSet, ids),
                   ARENA_ARRAY(&scratch, Node *, ids)};
  NodeList nodes = module_take_nodes(module);
  find_stored(&nodes, copies.is_stored);
  for (int i = 0; i < nodes.count; i++)
    append_with_equal_copies(&copies, nodes.items[i]);
  arena_free(&scratch);
}

// No sum spans two stages, and each initializes its own copy of a tied parameter. So an initializer
// that would sum across three or more ranks gathers the terms, and each rank adds them up.
void keep_first_sums_local(Module *module) {
  for (int i = 0; i < module->nodes.count && module->options.pp > 1; i++) {
    Node *node = module->nodes.items[i];
    AxisSet partial = node->region == REGION_INIT ? type_axes_placed(node->type, PLACE_PARTIAL) : 0;
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
      if (partial & AXIS_BIT(axis) && mesh_ranks(&module->mesh, partial) > 2)
        node_set_placement(node, axis, (Placement){0});
  }
}
