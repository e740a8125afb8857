// Takes the weights' casts out of the prologue.
//
// A 16-bit value that follows element by element from one parameter moves to REGION_WEIGHT_CACHE,
// and gets an update beside the parameter's: the same expression, of the parameter's new value. The
// two then share a kernel, and the parameter is not read again. Joined weights get an update for
// each part.
#include "ir/builder.h"
#include "passes/fuse/fuse.h"

enum { LONGEST_EXPRESSION = 32 };

// What a value follows from, element by element.
typedef struct {
  int nodes;       // in its expression; 0 if it has none
  Node *parameter; // NULL if it needs only positions
} Origin;

typedef struct {
  Module *module;
  Arena *scratch;
  const NodeList *users;
  // By id:
  Origin *origins;
  Node **updates;
  NodeList *carried; // by the parameter's: the values, or flattened parts, that follow from it
  bool *moves;
  Node *const *adding;
} Carrier;

static Origin find_origin(const Carrier *carrier, Node *node) {
  if (node->op == OP_CONST || node->op == OP_IOTA)
    return (Origin){1, NULL};
  if (node->op == OP_PARAM && carrier->updates[node->id])
    return (Origin){1, node};
  if (node->region != REGION_PROLOGUE || node_class(node) != CLASS_POINTWISE ||
      node->op == OP_MATERIALIZE || can_be_view(node))
    return (Origin){0};
  Origin origin = {1, NULL};
  for (int i = 0; i < node->operand_count; i++) {
    Origin part = carrier->origins[node->operands[i]->id];
    if (!part.nodes || (part.parameter && origin.parameter && part.parameter != origin.parameter))
      return (Origin){0};
    origin.nodes += part.nodes;
    origin.parameter = part.parameter ? part.parameter : origin.parameter;
  }
  // A transposition would slow the whole of the optimizer's kernel.
  bool in_order =
      !origin.parameter || shape_same_order(&node->type->shape, &origin.parameter->type->shape);
  return in_order && origin.nodes <= LONGEST_EXPRESSION ? origin : (Origin){0};
}

// Whether a task reads the value as it is. What the prologue gathers is needed only until then, and
// would take more memory if it lasted.
static bool is_stored(const Carrier *carrier, const Node *node) {
  const NodeList *users = &carrier->users[node->id];
  for (int i = 0; i < users->count; i++) {
    const Node *user = users->items[i];
    if (user->op == OP_ALL_GATHER && user->region == REGION_PROLOGUE)
      continue;
    if (!is_generated(user) || carrier->adding[user->id] ||
        (can_be_view(user) && user->op != OP_NARROW && is_stored(carrier, user)))
      return true;
  }
  return false;
}

static bool is_carried(const Carrier *carrier, const Node *node) {
  if (node->region != REGION_PROLOGUE || !dtype_is_half(node->type->dtype))
    return false;
  if (node->op != OP_CONCAT)
    return carrier->origins[node->id].parameter && is_stored(carrier, node);
  for (int i = 0; i < node->operand_count; i++)
    if (node->operands[i]->op != OP_FLATTEN ||
        !carrier->origins[node->operands[i]->operands[0]->id].parameter)
      return false;
  return true;
}

// The epilogue may still need the old value when the update comes.
static bool *find_needed_late(const Module *module, Arena *scratch) {
  bool *needed = ARENA_ARRAY(scratch, bool, module->id_limit);
  for (int id = module->nodes.count - 1; id >= 0; id--) {
    const Node *node = module->nodes.items[id];
    if (node->region == REGION_EPILOGUE || (node->region == REGION_PROLOGUE && needed[id]))
      for (int i = 0; i < node->operand_count; i++)
        needed[node->operands[i]->id] = true;
  }
  return needed;
}

static void choose_carried(Carrier *carrier) {
  const NodeList *nodes = &carrier->module->nodes;
  const bool *needed_late = find_needed_late(carrier->module, carrier->scratch);
  for (int id = 0; id < nodes->count; id++)
    if (nodes->items[id]->op == OP_UPDATE)
      carrier->updates[nodes->items[id]->operands[0]->id] = nodes->items[id];
  for (int id = 0; id < nodes->count; id++) {
    Node *node = nodes->items[id];
    carrier->origins[id] = find_origin(carrier, node);
    if (needed_late[id] || !is_carried(carrier, node))
      continue;
    carrier->moves[id] = true;
    if (node->op != OP_CONCAT)
      LIST_PUSH(carrier->scratch, carrier->carried[carrier->origins[id].parameter->id], node);
    for (int i = 0; node->op == OP_CONCAT && i < node->operand_count; i++) {
      Node *part = node->operands[i];
      carrier->moves[part->id] = true;
      LIST_PUSH(carrier->scratch,
                carrier->carried[carrier->origins[part->operands[0]->id].parameter->id], part);
    }
  }
}

// Appends a copy of the expression. It reads `new_value` for the parameter, unless that is NULL.
static Node *repeat(Module *module, Node *node, Region region, Node *new_value) {
  if (node_class(node) == CLASS_LEAF)
    return node->op == OP_PARAM && new_value ? new_value : node;
  Node *copy = node_copy(module, node);
  copy->region = region;
  for (int i = 0; i < node->operand_count; i++)
    copy->operands[i] = repeat(module, node->operands[i], region, new_value);
  module_append(module, copy);
  return copy;
}

static void append_update(const Carrier *carrier, Node *carried, const Node *parameter_update) {
  Builder builder = builder_at(carrier->module, parameter_update);
  Node *value = carried->op == OP_FLATTEN ? carried->operands[0] : carried, *target = carried;
  builder.name = value->name;
  if (carried->op == OP_FLATTEN)
    target = build_part(&builder, carrier->users[carried->id].items[0], carried->type->window,
                        &carried->attr->over, value->type);
  value = repeat(carrier->module, value, REGION_EPILOGUE, parameter_update->operands[1]);
  build(&builder, OP_UPDATE, 2, (Node *[]){target, value}, NULL)->type = target->type;
}

void carry_copies(Module *module, Arena *scratch) {
  if (module->options.schedule == SCHEDULE_2BW)
    return; // its prologue also chooses between two versions, and may run before the update
  const int count = module->id_limit;
  Carrier carrier = {module,
                     scratch,
                     module_users(module, scratch),
                     ARENA_ARRAY(scratch, Origin, count),
                     ARENA_ARRAY(scratch, Node *, count),
                     ARENA_ARRAY(scratch, NodeList, count),
                     ARENA_ARRAY(scratch, bool, count),
                     NULL};
  carrier.adding = find_adding_matmuls(module, carrier.users, scratch);
  choose_carried(&carrier);
  NodeList nodes = module_take_nodes(module);
  for (int id = 0; id < nodes.count; id++) {
    Node *node = nodes.items[id];
    for (int i = 0; carrier.moves[id] && node->op != OP_CONCAT && i < node->operand_count; i++)
      node->operands[i] = repeat(module, node->operands[i], REGION_WEIGHT_CACHE, NULL);
    node->region = carrier.moves[id] ? REGION_WEIGHT_CACHE : node->region;
    const NodeList *carried =
        node->op == OP_UPDATE ? &carrier.carried[node->operands[0]->id] : &(NodeList){0};
    for (int i = 0; i < carried->count; i++)
      append_update(&carrier, carried->items[i], node);
    module_append(module, node);
  }
  module_finish(module);
}
