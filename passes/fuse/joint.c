#include "passes/fuse/joint.h"

#include <inttypes.h>

#include "ir/analysis.h"

// Joining holds every part from the first matmul to the last. An attention counts for all of
// these.
enum { MOST_HEAVY_BETWEEN = 16 };

Joiner joiner_start(Module *module, Arena *scratch) {
  const int count = module->nodes.count;
  Joiner joiner = {module,
                   scratch,
                   count,
                   module_users(module, scratch),
                   ARENA_ARRAY(scratch, int, count),
                   ARENA_ARRAY(scratch, Node *, count)};
  int *so_far = ARENA_ARRAY(scratch, int, module->options.pp);
  for (int id = 0; id < count; id++) {
    const Node *node = module->nodes.items[id];
    joiner.heavy_before[id] = so_far[node->stage];
    so_far[node->stage] +=
        node_class(node) == CLASS_ATTENTION ? MOST_HEAVY_BETWEEN : node_is_heavy(node);
  }
  return joiner;
}

static Node *append_after_operands(const Joiner *joiner, bool *appended, Node *node) {
  while (node->id < joiner->old_count && joiner->replacements[node->id])
    node = joiner->replacements[node->id];
  if (appended[node->id])
    return node;
  appended[node->id] = true;
  for (int i = 0; i < node->operand_count; i++)
    node->operands[i] = append_after_operands(joiner, appended, node->operands[i]);
  module_append(joiner->module, node);
  return node;
}

void joiner_finish(Joiner *joiner) {
  if (joiner->module->nodes.count == joiner->old_count)
    return;
  bool *appended = ARENA_ARRAY(joiner->scratch, bool, joiner->module->id_limit);
  NodeList nodes = module_take_nodes(joiner->module);
  for (int id = 0; id < joiner->old_count; id++)
    append_after_operands(joiner, appended, nodes.items[id]);
  module_finish(joiner->module);
}

bool parts_fit(const Node *a, const Shape *a_own, const Node *b, const Shape *b_own) {
  Dim flat = {0};
  Type one = type_flattened(a->type, a_own, &flat), other = type_flattened(b->type, b_own, &flat);
  for (Axis axis = 0; axis < AXIS_COUNT; axis++)
    if (!placement_equal(one.on[axis], other.on[axis]))
      return false;
  return one.dtype == other.dtype && shape_same_set(&one.shape, &other.shape) &&
         !a->type->window.dim && !b->type->window.dim;
}

bool are_near(const Joiner *joiner, const Node *a, const Node *b) {
  int between = joiner->heavy_before[a->id] - joiner->heavy_before[b->id];
  return a->region == b->region && a->stage == b->stage && a->chunk == b->chunk &&
         a->recomputed == b->recomputed && between > -MOST_HEAVY_BETWEEN &&
         between < MOST_HEAVY_BETWEEN;
}

bool all_fit(const Joiner *joiner, const Seams *seams, Node *const *nodes) {
  for (int i = 0; i < seams->count; i++)
    if (!nodes[i] || !are_near(joiner, nodes[0], nodes[i]) ||
        !parts_fit(nodes[0], &seams->own[0], nodes[i], &seams->own[i]))
      return false;
  return true;
}

void seams_measure(Module *module, Seams *seams, Node *const *parts) {
  int64_t length = 0;
  AxisSet axes = 0;
  for (int i = 0; i < seams->count; i++) {
    seams->windows[i] = (Window){.start = length, .length = 1};
    for (int j = 0; j < seams->own[i].rank; j++) {
      seams->windows[i].length *= type_extent(&module->mesh, parts[i]->type, seams->own[i].dims[j]);
      axes |= type_axes_splitting(parts[i]->type, seams->own[i].dims[j]);
    }
    length += seams->windows[i].length;
  }
  // No model can write such a name.
  int64_t size = length * mesh_ranks(&module->mesh, axes);
  const char *name = arena_printf(&module->arena, "joined%" PRId64 "'", size);
  seams->dim = module_find_dim(module, name);
  if (!seams->dim || seams->dim->padded != size || seams->dim->size != size || seams->dim->dealt)
    seams->dim = module_add_dim(module, name, size);
  for (int i = 0; i < seams->count; i++)
    seams->windows[i].dim = seams->dim;
}

void joint_concatenate(Joiner *joiner, Joint *joint, const Node *place) {
  const Seams *seams = joint->seams;
  Node *flat[MOST_PARTS];
  Builder builder = builder_at(joiner->module, place);
  for (int i = 0; i < seams->count; i++) {
    flat[i] = build(&builder, OP_FLATTEN, 1, &joint->parts[i],
                    &(Attributes){.over = seams->own[i], .dim = seams->dim});
    Type passed = type_passed_on(joint->parts[i]->type);
    node_set_type(flat[i], type_flattened(&passed, &seams->own[i], seams->dim));
    node_set_window(flat[i], seams->windows[i]);
  }
  joint->whole = build(&builder, OP_CONCAT, seams->count, flat, &(Attributes){.dim = seams->dim});
  joint->whole->type = flat[0]->type;
  node_set_window(joint->whole, (Window){0});
}

Node *build_joined(Joiner *joiner, const Seams *seams, Node *const *parts, Node *const *operands) {
  Node *joined = node_copy(joiner->module, parts[0]);
  Shape flat = shape_of(seams->dim);
  for (int i = 0; i < joined->operand_count; i++)
    joined->operands[i] = operands[i];
  node_set_type(joined, type_flattened(joined->type, &seams->own[0], seams->dim));
  Attributes attr = *joined->attr;
  attr.over = shape_replace(&attr.over, &seams->own[0], &flat);
  node_set_attributes(joined, attr);
  module_append(joiner->module, joined);
  return joined;
}

Node *build_part(Builder *builder, Node *joined, Window window, const Shape *over,
                 const Type *like) {
  Node *narrow = build(builder, OP_NARROW, 1, &joined, &(Attributes){.dim = window.dim});
  node_set_type(narrow, type_passed_on(joined->type));
  node_set_window(narrow, window);
  Node *part =
      build(builder, OP_UNFLATTEN, 1, &narrow, &(Attributes){.over = *over, .dim = window.dim});
  node_set_type(part, type_passed_on(like));
  node_set_shape(part, unflattened_order(part, &joined->type->shape));
  return part;
}
