// Fuses the cast of the float32 master weights to half precision into the optimizer's kernel. The
// 16-bit copies (the weight cache) then last from step to step, and no step starts by casting them:
//
//   before:  w16 = cast(w); ...; w = adam(w, g)
//   after:   ...; new = adam(w, g); w = new; w16 = cast(new)
//
// A 16-bit value that follows element by element from one parameter moves to REGION_WEIGHT_CACHE,
// and gets an update beside the parameter's: the same expression, of the parameter's new value. The
// two then share a kernel, and the parameter is not read again. Concatenated weights get an update
// for each part.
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
  NodeList *cached; // by the parameter's: the values, or flattened parts, that follow from it
  bool *moves;
  Node *const *adding;
} Cacher;

static Origin find_origin(const Cacher *cacher, Node *node) {
  if (node->op == OP_CONST || node->op == OP_IOTA)
    return (Origin){1, NULL};
  if (node->op == OP_PARAM && cacher->updates[node->id])
    return (Origin){1, node};
  if (node->region != REGION_PROLOGUE || node_class(node) != CLASS_POINTWISE ||
      node->op == OP_MATERIALIZE || can_be_view(node))
    return (Origin){0};
  Origin origin = {1, NULL};
  for (int i = 0; i < node->operand_count; i++) {
    Origin part = cacher->origins[node->operands[i]->id];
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
static bool is_stored(const Cacher *cacher, const Node *node) {
  const NodeList *users = &cacher->users[node->id];
  for (int i = 0; i < users->count; i++) {
    const Node *user = users->items[i];
    if (user->op == OP_ALL_GATHER && user->region == REGION_PROLOGUE)
      continue;
    if (!is_generated(user) || cacher->adding[user->id] ||
        (can_be_view(user) && user->op != OP_NARROW && is_stored(cacher, user)))
      return true;
  }
  return false;
}

static bool is_cached(const Cacher *cacher, const Node *node) {
  if (node->region != REGION_PROLOGUE || !dtype_is_half(node->type->dtype))
    return false;
  if (node->op != OP_CONCAT)
    return cacher->origins[node->id].parameter && is_stored(cacher, node);
  for (int i = 0; i < node->operand_count; i++)
    if (node->operands[i]->op != OP_FLATTEN ||
        !cacher->origins[node->operands[i]->operands[0]->id].parameter)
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

static void choose_cached(Cacher *cacher) {
  const NodeList *nodes = &cacher->module->nodes;
  const bool *needed_late = find_needed_late(cacher->module, cacher->scratch);
  for (int id = 0; id < nodes->count; id++)
    if (nodes->items[id]->op == OP_UPDATE)
      cacher->updates[nodes->items[id]->operands[0]->id] = nodes->items[id];
  for (int id = 0; id < nodes->count; id++) {
    Node *node = nodes->items[id];
    cacher->origins[id] = find_origin(cacher, node);
    if (needed_late[id] || !is_cached(cacher, node))
      continue;
    cacher->moves[id] = true;
    if (node->op != OP_CONCAT)
      LIST_PUSH(cacher->scratch, cacher->cached[cacher->origins[id].parameter->id], node);
    for (int i = 0; node->op == OP_CONCAT && i < node->operand_count; i++) {
      Node *part = node->operands[i];
      cacher->moves[part->id] = true;
      LIST_PUSH(cacher->scratch,
                cacher->cached[cacher->origins[part->operands[0]->id].parameter->id], part);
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

static void append_update(const Cacher *cacher, Node *cached, const Node *parameter_update) {
  Builder builder = builder_at(cacher->module, parameter_update);
  Node *value = cached->op == OP_FLATTEN ? cached->operands[0] : cached, *target = cached;
  builder.name = value->name;
  if (cached->op == OP_FLATTEN)
    target = build_part(&builder, cacher->users[cached->id].items[0], cached->type->tile,
                        &cached->attr->over, value->type);
  value = repeat(cacher->module, value, REGION_EPILOGUE, parameter_update->operands[1]);
  build(&builder, OP_UPDATE, 2, (Node *[]){target, value}, NULL)->type = target->type;
}

void cache_half_weights(Module *module, Arena *scratch) {
  if (module->options.schedule == SCHEDULE_2BW)
    return; // its prologue also chooses between two versions, and may run before the update
  const int count = module->id_limit;
  Cacher cacher = {module,
                   scratch,
                   module_users(module, scratch),
                   ARENA_ARRAY(scratch, Origin, count),
                   ARENA_ARRAY(scratch, Node *, count),
                   ARENA_ARRAY(scratch, NodeList, count),
                   ARENA_ARRAY(scratch, bool, count),
                   NULL};
  cacher.adding = find_adding_matmuls(module, cacher.users, scratch);
  choose_cached(&cacher);
  NodeList nodes = module_take_nodes(module);
  for (int id = 0; id < nodes.count; id++) {
    Node *node = nodes.items[id];
    for (int i = 0; cacher.moves[id] && node->op != OP_CONCAT && i < node->operand_count; i++)
      node->operands[i] = repeat(module, node->operands[i], REGION_WEIGHT_CACHE, NULL);
    node->region = cacher.moves[id] ? REGION_WEIGHT_CACHE : node->region;
    const NodeList *cached =
        node->op == OP_UPDATE ? &cacher.cached[node->operands[0]->id] : &(NodeList){0};
    for (int i = 0; i < cached->count; i++)
      append_update(&cacher, cached->items[i], node);
    module_append(module, node);
  }
  module_finish(module);
}
