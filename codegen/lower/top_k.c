// Lowers top_k, by the method that plan/storage/indexed.c chooses: counting each element's rank, an
// argmax for each pick, or a sort.
#include <math.h>

#include "codegen/lower/indexed.h"

// One of the elements that top_k picks from.
typedef struct {
  Value *score, *position;
} Candidate;

static Candidate candidate_at(Lowering *lowering, const Node *top_k, Point point,
                              const Index *index) {
  point_set(&point, top_k->attr->over.dims[0], index);
  Value *score = lower_node(lowering, top_k->operands[0], &point);
  return (Candidate){score, value_position(lowering, index)};
}

static Value *is_nan(Lowering *lowering, Value *x) {
  return value_binary(lowering, OP_NE, x, x);
}

// a has the higher score, NaN being highest.
static Value *scores_higher(Lowering *lowering, Candidate a, Candidate b) {
  Value *higher = value_binary(lowering, OP_LT, b.score, a.score);
  if (a.score->dtype != DTYPE_F32)
    return higher;
  Value *b_is_number = value_binary(lowering, OP_EQ, b.score, b.score);
  return value_binary(lowering, OP_OR, higher,
                      value_binary(lowering, OP_AND, is_nan(lowering, a.score), b_is_number));
}

static Value *is_picked_before(Lowering *lowering, Candidate a, Candidate b) {
  lowering->name = "ahead";
  Value *lower = scores_higher(lowering, b, a);
  Value *not_lower = value_pointwise(lowering, OP_NOT, DTYPE_BOOL, 1, &lower);
  Value *earlier = value_binary(lowering, OP_LT, a.position, b.position);
  return value_binary(lowering, OP_OR, scores_higher(lowering, a, b),
                      value_binary(lowering, OP_AND, earlier, not_lower));
}

// Each element counts those that beat it, which is its place among the picks.
static void lower_top_k_by_rank(KernelNodes *kernel, const Node *node) {
  int64_t size = node->attr->over.dims[0]->size;
  Lowering lowering = lowering_start(kernel, NEST_COLUMN, "top_k");
  Point point = loop_around(&lowering, kernel, node, node->attr->dim);
  Candidate own = candidate_at(&lowering, node, point, add_loop(&lowering, size));
  end_outer_loops(&lowering);
  Candidate rival = candidate_at(&lowering, node, point, add_loop(&lowering, size));
  Value *beaten = value_cast(&lowering, is_picked_before(&lowering, rival, own), DTYPE_I32);
  lowering.name = "rank";
  Value *rank = value_reduce(&lowering, OP_SUM, beaten);
  Value *picked = value_binary(&lowering, OP_LT, rank, integer(&lowering, node->attr->dim->size));
  point_set(&point, node->attr->dim, index_of_value(&lowering, rank));
  LIST_PUSH(kernel->arena, lowering.in_after, value_guard(&lowering, picked));
  LIST_PUSH(kernel->arena, lowering.in_after, store_node(&lowering, node, &point, own.position));
  add_launch(kernel, &lowering);
}

// Finds the best of the elements that the previous pick beats.
static void lower_one_pick(KernelNodes *kernel, const Node *node, int64_t pick) {
  int64_t size = node->attr->over.dims[0]->size;
  Lowering lowering = lowering_start(kernel, NEST_ROW, "top_k");
  Point point = loop_around(&lowering, kernel, node, node->attr->dim), result = point;
  end_outer_loops(&lowering);
  Candidate own = candidate_at(&lowering, node, point, add_loop(&lowering, size));
  const Index *slot = index_of_number(&lowering, (Position){.base = pick}, false);
  Value *remains = value_constant(&lowering, DTYPE_BOOL, true);
  if (pick) {
    point_set(&result, node->attr->dim,
              index_add(&lowering, index_constant(&lowering, -1), slot, 1));
    const Index *previous = index_of_value(&lowering, load_node(&lowering, node, &result));
    remains = is_picked_before(&lowering, candidate_at(&lowering, node, point, previous), own);
  }
  lowering.name = "best";
  DType dtype = own.score->dtype;
  Value *lowest = value_constant(&lowering, dtype, dtype == DTYPE_F32 ? -INFINITY : INT32_MIN);
  Value *best =
      value_reduce(&lowering, OP_MAX, value_select(&lowering, remains, own.score, lowest));

  // The best count from -size and the rest from 0. If a NaN remains, it is the best.
  lowering.name = "first";
  Value *is_best = value_binary(&lowering, OP_EQ, own.score, best);
  if (dtype == DTYPE_F32)
    is_best = value_binary(&lowering, OP_OR, is_best, is_nan(&lowering, own.score));
  Value *early = value_binary(&lowering, OP_SUB, own.position, integer(&lowering, size));
  Value *order = value_select(&lowering, is_best, early, own.position);
  order = value_select(&lowering, remains, order, integer(&lowering, size));
  Value *first = value_binary(&lowering, OP_MOD, value_reduce(&lowering, OP_MIN, order),
                              integer(&lowering, size));
  point_set(&result, node->attr->dim, slot);
  LIST_PUSH(kernel->arena, lowering.in_after, store_node(&lowering, node, &result, first));
  add_launch(kernel, &lowering);
}

// Leaves the scores where the sort takes them from, with each row in one piece.
static Array lower_keys(KernelNodes *kernel, const Node *node, const Sort *sort) {
  const Node *x = node->operands[0];
  const Strided scores = dense(kernel, x);
  const Shape rows = shape_minus(&scores.shape, &node->attr->over);
  Array keys = {.name = "keys",
                .dtype = dtype_is_floating(x->type->dtype) ? DTYPE_F32 : DTYPE_I32,
                .offset = sort->offsets[0]};
  array_add_dims(&keys, &scores, &rows);
  array_set_extent(&keys, node->attr->over.dims[0], sort->length);
  Lowering lowering = lowering_start(kernel, NEST_MAP, "top_k_keys");
  Point point = {0};
  add_loops(&lowering, &keys.layout, &keys.layout.shape, &point);
  end_outer_loops(&lowering);
  LIST_PUSH(kernel->arena, lowering.in_after,
            array_store(&lowering, &keys, &point, lower_node(&lowering, x, &point)));
  add_launch(kernel, &lowering);
  return keys;
}

static void lower_top_k_by_sorting(KernelNodes *kernel, const Node *node, const Sort *sort) {
  const Array keys = lower_keys(kernel, node, sort);
  Array sorted = {.name = "sorted", .dtype = DTYPE_I32};
  sorted.offset = add_sort(kernel, sort, keys.dtype == DTYPE_F32 ? FALLING_F32 : FALLING_I32);
  const Shape rows = shape_minus(&keys.layout.shape, &node->attr->over);
  array_add_dims(&sorted, &keys.layout, &rows);
  array_set_extent(&sorted, node->attr->dim, sort->kept);
  Lowering lowering = lowering_start(kernel, NEST_MAP, "top_k");
  Point point = {0};
  add_loops(&lowering, &sorted.layout, &node->type->shape, &point);
  end_outer_loops(&lowering);
  Value *position = load_entry(&lowering, &sorted, &point, ENTRY_POSITION);
  LIST_PUSH(kernel->arena, lowering.in_after, store_node(&lowering, node, &point, position));
  add_launch(kernel, &lowering);
}

void lower_top_k(KernelNodes *kernel, const Node *node) {
  const IndexedPlan plan = indexed_plan(&kernel->module->mesh, node);
  if (plan.method == METHOD_SORT)
    lower_top_k_by_sorting(kernel, node, &plan.sort);
  else if (plan.method == METHOD_RANKS)
    lower_top_k_by_rank(kernel, node);
  else
    for (int64_t pick = 0; pick < node->attr->dim->size; pick++)
      lower_one_pick(kernel, node, pick);
}
