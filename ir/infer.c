// The dimensions and the kind of number that each operation gives. The builder and the verifier
// share these rules.
#include "ir/ir.h"

static Format kind_of(const Node *node) {
  return format_is_real(node->type->format) ? FORMAT_F32 : node->type->format;
}

static bool operands_are(const Node *node, int first, Format kind) {
  for (int i = first; i < node->operand_count; i++)
    if (kind_of(node->operands[i]) != kind)
      return false;
  return true;
}

static const char *infer_pointwise_format(const Node *node, Format *format) {
  switch (node->op) {
  case OP_CAST: *format = kind_of(node); return NULL;
  case OP_COPY:
  case OP_MATERIALIZE:
  case OP_STOP_GRADIENT: return NULL;
  case OP_AND:
  case OP_OR:
  case OP_NOT: return operands_are(node, 0, FORMAT_BOOL) ? NULL : "its operands must be boolean";
  case OP_SELECT:
    if (*format != FORMAT_BOOL)
      return "its test must be boolean";
    *format = kind_of(node->operands[1]);
    return operands_are(node, 1, *format) ? NULL : "its two sides are different kinds of number";
  case OP_EQ:
  case OP_NE:
  case OP_LT:
  case OP_LE:
  case OP_NEG:
  case OP_ABS:
  case OP_SIGN:
  case OP_ADD:
  case OP_SUB:
  case OP_MUL:
  case OP_FLOOR_DIV:
  case OP_MOD:
  case OP_MAXIMUM:
  case OP_MINIMUM:
    if (*format == FORMAT_BOOL || !operands_are(node, 0, *format))
      return "its operands must be all real or all integer";
    if (node->op == OP_EQ || node->op == OP_NE || node->op == OP_LT || node->op == OP_LE)
      *format = FORMAT_BOOL;
    return NULL;
  default: return operands_are(node, 0, FORMAT_F32) ? NULL : "its operands must be real";
  }
}

static const char *add_new_dim(Shape *shape, Dim *dim) {
  if (!dim || shape_has(shape, dim))
    return "it needs a dimension that its operands lack";
  shape_add(shape, dim);
  return NULL;
}

static const char *drop_dims(Shape *shape, const Shape *dropped) {
  if (!shape->overflowed && !shape_includes(shape, dropped))
    return "an operand lacks a dimension that it works along";
  *shape = shape_minus(shape, dropped);
  return NULL;
}

static const char *infer_rename(const Attributes *attr, Shape *shape) {
  Shape kept = shape_minus(shape, &attr->over);
  if (attr->over.rank != attr->onto.rank || !shape_includes(shape, &attr->over) ||
      shape_common(&kept, &attr->onto).rank)
    return "it must replace dimensions of its operand, one for one, with others";
  for (int i = 0; i < shape->rank; i++) {
    int place = shape_find(&attr->over, shape->dims[i]);
    if (place < 0)
      continue;
    if (attr->onto.dims[place]->size != shape->dims[i]->size)
      return "the old and the new dimension differ in size";
    shape->dims[i] = attr->onto.dims[place];
  }
  return NULL;
}

static const char *infer_flattening(const Node *node, Shape *shape) {
  if (!node->attr->dim || !node->attr->over.rank)
    return "it needs dimensions on both of its sides";
  Shape flat = shape_of(node->attr->dim);
  const Shape *dropped = node->op == OP_FLATTEN ? &node->attr->over : &flat;
  const Shape *added = node->op == OP_FLATTEN ? &flat : &node->attr->over;
  if (!shape_includes(shape, dropped) || shape_common(shape, added).rank)
    return "it must replace dimensions of its operand with others";
  *shape = shape_replace(shape, dropped, added);
  return NULL;
}

static const char *infer_move(const Node *node, Format format, Shape *shape) {
  const Attributes *attr = node->attr;
  if (!operands_are(node, 0, format))
    return "its operands are different kinds of number";
  switch (node->op) {
  case OP_BROADCAST:
    if (shape_common(shape, &attr->over).rank)
      return "it adds a dimension that its operand has";
    *shape = shape_union(shape, &attr->over);
    return NULL;
  case OP_SLICE:
    if (!shape_has(shape, attr->dim) || attr->index < 0 || attr->index >= attr->dim->size)
      return "its operand has no such position";
    *shape = shape_without(shape, attr->dim);
    return NULL;
  case OP_STACK:
    if (attr->dim && attr->dim->size != node->operand_count)
      return "it needs one operand for each position";
    return add_new_dim(shape, attr->dim);
  case OP_RENAME: return infer_rename(attr, shape);
  case OP_FLATTEN:
  case OP_UNFLATTEN: return infer_flattening(node, shape);
  default: return shape_has(shape, attr->dim) ? NULL : "its operand lacks that dimension";
  }
}

static const char *infer_dot(const Node *node, Shape *shape) {
  const Shape *over = &node->attr->over;
  if (!operands_are(node, 0, FORMAT_F32))
    return "its operands must be real";
  Shape a = node->operands[0]->type->shape, b = node->operands[1]->type->shape;
  if (drop_dims(&a, over) || drop_dims(&b, over))
    return "both operands must have the dimensions that it sums over";
  *shape = shape_union(&a, &b);
  return NULL;
}

static bool numbers_each(const Node *segments, Dim *along, const Shape *shared) {
  Shape others = shape_without(&segments->type->shape, along);
  return segments->type->format == FORMAT_I32 && node_has(segments, along) &&
         shape_includes(shared, &others);
}

static const char *infer_segments(const Node *node, const Shape *shared) {
  const Attention *attention = &node->attr->attention;
  int first = attention_real_operands(node);
  if (node->operand_count == first ||
      (node->operand_count == first + 2 &&
       numbers_each(node->operands[first], attention->positions, shared) &&
       numbers_each(node->operands[first + 1], attention->keys, shared)))
    return NULL;
  return "its segments must be integers along the positions, and integers along the keys";
}

static const char *infer_attention(const Node *node, Shape *shape) {
  const Attention *attention = &node->attr->attention;
  const Node *q = node->operands[0], *k = node->operands[1], *v = node->operands[2];
  for (int i = 0; i < attention_real_operands(node); i++)
    if (!format_is_real(node->operands[i]->type->format))
      return "its operands must be real";
  if (!node_has(q, attention->positions) || node_has(k, attention->positions) ||
      node_has(v, attention->positions) || node_has(q, attention->keys) ||
      !node_has(k, attention->keys) || !node_has(v, attention->keys))
    return "q alone must run along the positions, and k and v alone along the keys";

  AttentionDims dims = attention_dims(node);
  Shape k_shape = shape_union(&dims.shared, &dims.depth);
  shape_add(&k_shape, attention->keys);
  if (!shape_includes(&q->type->shape, &dims.depth) || !shape_same_set(&k->type->shape, &k_shape) ||
      !shape_includes(&v->type->shape, &dims.shared) || shape_common(&dims.value, &dims.group).rank)
    return "q, k and v do not agree on their shared dimensions and depth";

  Shape rows = shape_minus(&q->type->shape, &dims.depth);
  Shape output = shape_union(&rows, &dims.value);
  if (attention_is_backward(node) && (!shape_same_set(&node->operands[3]->type->shape, &output) ||
                                      !shape_same_set(&node->operands[4]->type->shape, &rows) ||
                                      !shape_same_set(&node->operands[5]->type->shape, &output)))
    return "the output, its statistics or its gradient has the wrong dimensions";
  switch (node->op) {
  case OP_ATTENTION: *shape = output; break;
  case OP_ATTENTION_LSE: *shape = rows; break;
  default: *shape = node->operands[node->op - OP_ATTENTION_DQ]->type->shape; break;
  }
  return infer_segments(node, &dims.shared);
}

static const char *infer_indexed(const Node *node, Format *format, Shape *shape) {
  const Attributes *attr = node->attr;
  const Node *x = node->operands[0], *index = node->operands[node->operand_count - 1];
  if (!operands_are(node, 1, FORMAT_I32))
    return "its index must be integer";
  if (node->op != OP_TAKE && *format == FORMAT_BOOL)
    return "its operand must not be boolean";
  const char *problem = NULL;
  switch (node->op) {
  case OP_TAKE: {
    if (!node_has(x, attr->dim) || node_has(index, attr->dim))
      return "the table alone must have the dimension that it reads along";
    Shape others = shape_without(&x->type->shape, attr->dim);
    *shape = shape_union(&index->type->shape, &others);
    return NULL;
  }
  case OP_CUMSUM: return node_has(x, attr->dim) ? NULL : "its operand lacks that dimension";
  case OP_SCATTER_ADD:
    if (!x->type->shape.overflowed && !shape_includes(&x->type->shape, &index->type->shape))
      problem = "its index has a dimension that its values lack";
    break;
  default:
    *format = FORMAT_I32;
    if (attr->over.rank != 1 || (attr->dim && attr->dim->size > attr->over.dims[0]->size))
      problem = "it must pick along one dimension, and no more than there are";
    break;
  }
  if (!problem && shape_has(&attr->over, attr->dim))
    problem = "it needs a dimension that its operands lack";
  problem = problem ? problem : drop_dims(shape, &attr->over);
  return problem ? problem : add_new_dim(shape, attr->dim);
}

static const char *infer_sink(const Node *node, Format format, const Shape *shape) {
  if (!operands_are(node, 0, FORMAT_F32) || format != FORMAT_F32)
    return "its operands must be real";
  if (node->op == OP_REPORT)
    return shape->rank ? "it takes a scalar" : NULL;
  const Node *target = node->operands[0];
  if (!node_lasts(target) && !(node->op == OP_UPDATE && node_is_derived(target)))
    return "its target must be a parameter or state";
  if (!shape_same_set(&target->type->shape, &node->operands[1]->type->shape))
    return "the value and its target have different dimensions";
  return NULL;
}

static const char *infer_generator(const Node *node, Format *format, Shape *shape) {
  if (node->op == OP_IOTA) {
    *format = FORMAT_I32;
    return add_new_dim(shape, node->attr->dim);
  }
  if (shape->rank || !operands_are(node, 0, FORMAT_I32))
    return "its step must be an integer scalar";
  *format = FORMAT_F32;
  *shape = node->attr->over;
  return NULL;
}

const char *infer_type(const Node *node, Format *format, Shape *shape) {
  const OpInfo *info = &op_table[node->op];
  if (node->operand_count < info->min_operands || node->operand_count > info->max_operands)
    return "it has the wrong number of operands";
  *format = kind_of(node->operand_count ? node->operands[0] : node);
  *shape = (Shape){0};
  // The widest operand first, so that its order carries over.
  for (int i = 0; i < node->operand_count; i++)
    if (node->operands[i]->type->shape.rank > shape->rank)
      *shape = node->operands[i]->type->shape;
  for (int i = 0; i < node->operand_count; i++)
    *shape = shape_union(shape, &node->operands[i]->type->shape);

  switch (info->op_class) {
  case CLASS_LEAF: *shape = node->type->shape; return NULL;
  case CLASS_GENERATOR: return infer_generator(node, format, shape);
  case CLASS_POINTWISE: return infer_pointwise_format(node, format);
  case CLASS_MOVE: return infer_move(node, *format, shape);
  case CLASS_REDUCE:
    return *format == FORMAT_BOOL ? "its operand must not be boolean"
                                  : drop_dims(shape, &node->attr->over);
  case CLASS_DOT: return infer_dot(node, shape);
  case CLASS_ATTENTION: return infer_attention(node, shape);
  case CLASS_INDEXED: return infer_indexed(node, format, shape);
  case CLASS_ACCUMULATE:
    if (node->operand_count == 2 &&
        (node->operands[1]->op != OP_ACCUMULATE ||
         !shape_same_set(&node->operands[0]->type->shape, &node->operands[1]->type->shape)))
      return "it can only join an accumulate with the same dimensions";
    return NULL;
  case CLASS_COLLECTIVE:
  case CLASS_TRANSFER: return NULL;
  case CLASS_SINK: return infer_sink(node, *format, shape);
  }
  return NULL;
}
