// All-gathers embedding tables in half precision. A lookup with a 16-bit result needs only 16 bits
// of its table. So a table that must be gathered travels in that dtype, and one that a matmul reads
// as well is gathered once for both.
#include "passes/fuse/fuse.h"

// The dtype of the lookups in this gathered table, if nothing else reads it; else float32.
static DType dtype_needed(const NodeList *users, const Node *gather) {
  DType dtype = DTYPE_F32;
  for (int i = 0; i < users[gather->id].count; i++) {
    const Node *user = users[gather->id].items[i];
    if (user->op != OP_TAKE || !dtype_is_half(user->type->dtype))
      return DTYPE_F32;
    dtype = user->type->dtype;
  }
  return dtype;
}

// A user in the prologue that has this operation and dtype; NULL if there is none.
static Node *find_user(const NodeList *users, const Node *value, Op op, DType dtype) {
  for (int i = 0; value && i < users[value->id].count; i++) {
    Node *user = users[value->id].items[i];
    if (user->op == op && user->type->dtype == dtype && user->region == REGION_PROLOGUE)
      return user;
  }
  return NULL;
}

// Whether a select's test is `iota < size`, so that it changes only padding, which no lookup reads.
static bool keeps_every_element(const Node *select) {
  const Node *test = select->operands[0];
  return test->op == OP_LT && test->operands[0]->op == OP_IOTA &&
         node_is_constant(test->operands[1], (double)test->operands[0]->attr->dim->size);
}

// The copy that matmuls read.
static Node *find_copy(const NodeList *users, const Node *table, DType dtype) {
  Node *copy = find_user(users, table, OP_CAST, dtype);
  for (Node *masked; (masked = find_user(users, copy, OP_SELECT, dtype)) &&
                     masked->operands[1] == copy && keeps_every_element(masked);)
    copy = masked;
  return copy;
}

static void gather_in_half(Module *module, const NodeList *users, Node *gather, DType dtype) {
  Node *table = gather->operands[0], *copy = find_copy(users, table, dtype);
  Node *whole = find_user(users, copy, OP_ALL_GATHER, dtype);
  if (whole && type_same_layout(whole->type, gather->type)) {
    for (int i = 0; i < users[gather->id].count; i++)
      users[gather->id].items[i]->operands[0] = whole;
    return;
  }
  bool is_ready = copy && copy->id < gather->id && type_same_layout(copy->type, table->type);
  gather->operands[0] = is_ready ? copy : cast_in_prologue(module, table, dtype);
  node_set_dtype(gather, dtype);
}

void gather_tables_in_half(Module *module, Arena *scratch) {
  const NodeList *users = module_users(module, scratch);
  NodeList nodes = module_take_nodes(module);
  for (int id = 0; id < nodes.count; id++) {
    Node *node = nodes.items[id];
    if (node->op == OP_ALL_GATHER && node->type->dtype == DTYPE_F32 &&
        node->operands[0]->region <= REGION_PROLOGUE && dtype_needed(users, node) != DTYPE_F32)
      gather_in_half(module, users, node, dtype_needed(users, node));
    module_append(module, node);
  }
  module_finish(module);
}
