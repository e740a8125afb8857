// Embedding lookups in a table that ZeRO has sharded. A microbatch usually needs far fewer rows
// than the table has. So the ranks gather the indices, each looks them all up in its own share, and
// the rows travel in place of the table. Their gradients come back the same way, and add into the
// share's sum: no rank clears, fills or scatters a gradient of the whole table.
#include "ir/layout.h"
#include "passes/shard/axes.h"
#include "passes/shard/owners.h"

bool rows_travel_lighter(const Module *module, const Node *node, const Dim *dim, AxisSet axes) {
  const Mesh *mesh = &module->mesh;
  const Node *rows = node->op == OP_TAKE ? node : node->operands[0];
  const Node *table = node->op == OP_TAKE ? node->operands[0] : node;
  if (!axes || axes & ~DATA_AXES || !dtype_is_floating(rows->type->dtype) ||
      !node_can_split(node, dim))
    return false;
  Type whole = *table->type;
  whole.dtype = node->type->dtype;
  for (Axis axis = 0; axis < AXIS_COUNT; axis++) {
    if (!(axes & AXIS_BIT(axis)))
      continue;
    if (node->type->on[axis].dim != module->batch)
      return false;
    whole.on[axis] = (Placement){0};
  }
  // A share of the rows gives a term of every rank's result. A share of the columns gives a part of
  // it, which an all-to-all moves once and interleaves once.
  double copies = dim == node->attr->dim ? mesh_ranks(mesh, axes) : 2;
  return (dim == node->attr->dim || !dim->overhang) &&
         copies * (double)type_bytes(mesh, rows->type) < (double)type_bytes(mesh, &whole);
}

// The share that the node reads, or adds to, if all of the table would travel for each microbatch.
static const Node *share_of(const Module *module, const NodeList *users, const Node *node) {
  if (!node_in_body(node))
    return NULL;
  if (node->op == OP_TAKE && module->options.zero == ZERO_PARAMETERS)
    return node_in_body(node->operands[0]) ? NULL : node->operands[0];
  const NodeList *readers = &users[node->id];
  return node->op == OP_SCATTER_ADD && readers->count == 1 && readers->items[0]->op == OP_ACCUMULATE
             ? readers->items[0]
             : NULL;
}

void look_up_in_shares(Module *module, Arena *scratch) {
  const NodeList *users = module_users(module, scratch);
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    const Node *share = share_of(module, users, node);
    for (int j = 0; share && j < share->type->shape.rank; j++) {
      Dim *dim = share->type->shape.dims[j];
      AxisSet axes = type_axes_splitting(share->type, dim);
      if (rows_travel_lighter(module, node, dim, axes))
        split_owned(node, dim, axes);
    }
  }
}
