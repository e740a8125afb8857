// Finds the additions that a product can make as it writes its result.
//
// That pays only where a library or a collective reads the sum, since any generated kernel would
// add in passing. Libraries want the bias in the result's format, so it may need a cast.
#include "ir/builder.h"
#include "passes/analysis.h"
#include "passes/fuse/fuse.h"

static bool is_read_by_task(const NodeList *users, const Node *node) {
  for (int i = 0; i < users[node->id].count; i++) {
    const Node *user = users[node->id].items[i];
    if (!is_generated(user) || (can_be_view(user) && is_read_by_task(users, user)))
      return true;
  }
  return false;
}

// The dimensions that the product's rows run along, if its result is a single matrix.
static bool find_row(const Mesh *mesh, const Node *dot, Shape *row) {
  Strided result = strided_of(mesh, &dot->type, NULL);
  if (!result.shape.rank)
    return false;
  int side = node_has(dot->operands[1], result.shape.dims[result.shape.rank - 1]);
  *row = shape_common(&result.shape, &dot->operands[side]->type.shape);
  return row->rank < result.shape.rank &&
         !shape_common(row, &dot->operands[!side]->type.shape).rank;
}

// Which operand of the node is a bias for the other, whatever its format; -1 if neither is.
static int bias_operand(const Mesh *mesh, const NodeList *users, const Node *add) {
  for (int side = 0; add->op == OP_ADD && side < 2; side++) {
    const Node *bias = add->operands[side], *dot = add->operands[!side];
    Shape row;
    if (dot->op != OP_DOT || users[dot->id].count != 1 || !node_in_body(dot) ||
        dot->region != add->region || dot->chunk != add->chunk ||
        dot->type.format != add->type.format ||
        !shape_same_order(&dot->type.shape, &add->type.shape) || bias->region > REGION_PROLOGUE ||
        !find_row(mesh, dot, &row))
      continue;
    Strided vector = strided_of(mesh, &bias->type, NULL);
    if (shape_same_order(&vector.shape, &row) && is_read_by_task(users, add))
      return side;
  }
  return -1;
}

Node *biased_product(const Mesh *mesh, const NodeList *users, const Node *node) {
  int side = bias_operand(mesh, users, node);
  if (side < 0 || can_be_view(node->operands[side]) ||
      node->operands[side]->type.format != node->type.format)
    return NULL;
  return node->operands[!side];
}

void cast_biases(Module *module, Arena *scratch) {
  const NodeList *users = module_users(module, scratch);
  Node **casts = ARENA_ARRAY(scratch, Node *, module->id_limit);
  for (int i = 0, count = module->nodes.count; i < count; i++) {
    Node *add = module->nodes.items[i];
    int side = bias_operand(&module->mesh, users, add);
    if (side < 0 || add->operands[side]->type.format == add->type.format)
      continue;
    Node *bias = add->operands[side];
    if (!casts[bias->id])
      casts[bias->id] = cast_in_prologue(module, bias, add->type.format);
    add->operands[side] = casts[bias->id];
  }
  module_finish(module);
}
