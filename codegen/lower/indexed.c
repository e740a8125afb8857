// Lowers the operations that have a kernel to themselves: scatter_add, cumsum, top_k and a
// long stack. The cloned work that feeds them comes along.
#include <math.h>

#include "codegen/lower/lowering.h"

static Strided dense(const KernelNodes *kernel, const Node *node) {
  return strided_of(&kernel->module->mesh, &node->type, NULL);
}

// Loops over the node's dimensions but one.
static Point loop_around(Lowering *lowering, const KernelNodes *kernel, const Node *node,
                         Dim *dim) {
  Strided value = dense(kernel, node);
  Shape others = shape_without(&value.shape, dim);
  Point point = {0};
  add_loops(lowering, &value, &others, &point);
  return point;
}

static Value *integer(Lowering *lowering, int64_t number) {
  return value_constant(lowering, FORMAT_I32, (double)number);
}

static void lower_clear(KernelNodes *kernel, const Node *node) {
  Lowering lowering = lowering_start(kernel, NEST_MAP, "clear");
  const Index *index = add_loop(&lowering, type_elements(&kernel->module->mesh, &node->type));
  end_outer_loops(&lowering);
  LIST_PUSH(kernel->arena, lowering.in_after,
            value_store(&lowering, VALUE_STORE, buffer_parameter(&lowering, node), index,
                        value_constant(&lowering, node->type.format, 0)));
  add_launch(kernel, &lowering);
}

// To add in a fixed order with no atomics, one thread owns each column of the table. Where whole
// rows move together, more threads share the table's rows out in bands: each reads every index, and
// passes over those of other bands.
static int64_t count_bands(const KernelNodes *kernel, const Node *scatter, const Strided *columns) {
  enum { MOST_BANDS = 64, THREADS = 1 << 16, SHORTEST_ROW = 8, FEWEST_INDICES = 64 };
  const Mesh *mesh = &kernel->module->mesh;
  int last = columns->shape.rank - 1;
  if (last < 0 || columns->extents[last] < SHORTEST_ROW ||
      node_has(scatter->operands[1], columns->shape.dims[last]))
    return 1;
  int64_t rows = type_extent(mesh, &scatter->type, scatter->attr.dim);
  int64_t threads = type_elements(mesh, &scatter->type) / rows, bands = 1;
  if (type_elements(mesh, &scatter->operands[0]->type) / threads < FEWEST_INDICES)
    return 1;
  while (bands < MOST_BANDS && bands < rows && bands * threads < THREADS)
    bands *= 2;
  return bands;
}

static void lower_scatter(KernelNodes *kernel, const Node *scatter) {
  const Node *table = kernel->nodes[kernel->count - 1];
  if (table == scatter)
    lower_clear(kernel, scatter);
  Type column_type = table->type;
  column_type.shape = shape_without(&table->type.shape, scatter->attr.dim);
  Strided columns = strided_of(&kernel->module->mesh, &column_type, NULL);
  Strided x = dense(kernel, scatter->operands[0]);
  Shape over = shape_common(&x.shape, &scatter->attr.over);
  int64_t bands = count_bands(kernel, scatter, &columns);

  Lowering lowering = lowering_start(kernel, NEST_COLUMN, "scatter");
  const Index *band = bands > 1 ? add_loop(&lowering, bands) : NULL;
  Point to = {0};
  add_loops(&lowering, &columns, &columns.shape, &to);
  end_outer_loops(&lowering);
  Point from = to;
  add_loops(&lowering, &x, &over, &from);

  Value *found, *index = lower_node(&lowering, scatter->operands[1], &from);
  Value *place = locate_entry(&lowering, scatter, scatter->attr.dim, index, &found);
  if (band) {
    lowering.name = "in_band";
    Value *its_band = value_binary(&lowering, OP_MOD, place, integer(&lowering, bands));
    Value *in_band = value_binary(&lowering, OP_EQ, its_band, value_position(&lowering, band));
    found = value_binary(&lowering, OP_AND, found, in_band);
  }
  point_set(&to, scatter->attr.dim, index_of_value(&lowering, place));
  LIST_PUSH(kernel->arena, lowering.in_body, value_guard(&lowering, found));
  LIST_PUSH(kernel->arena, lowering.in_body,
            store_node(&lowering, table, &to, lower_node(&lowering, scatter->operands[0], &from)));
  add_launch(kernel, &lowering);
}

static void lower_cumsum(KernelNodes *kernel, const Node *node) {
  Lowering lowering = lowering_start(kernel, NEST_COLUMN, "cumsum");
  Point point = loop_around(&lowering, kernel, node, node->attr.dim);
  end_outer_loops(&lowering);
  int64_t extent = type_extent(&kernel->module->mesh, &node->type, node->attr.dim);
  const Index *index = add_loop(&lowering, extent);
  if (node->attr.reverse)
    index = index_add(&lowering, index_constant(&lowering, extent - 1), index, -1);
  point_set(&point, node->attr.dim, index);
  Value *sum = value_reduce(&lowering, OP_SUM, lower_node(&lowering, node->operands[0], &point));
  LIST_PUSH(kernel->arena, lowering.in_body, store_node(&lowering, node, &point, sum));
  add_launch(kernel, &lowering);
}

// One of the elements that top_k picks from.
typedef struct {
  Value *score, *position;
} Entrant;

static Entrant entrant_at(Lowering *lowering, const Node *top_k, Point point, const Index *index) {
  point_set(&point, top_k->attr.over.dims[0], index);
  Value *score = lower_node(lowering, top_k->operands[0], &point);
  return (Entrant){score, value_position(lowering, index)};
}

static Value *is_number(Lowering *lowering, Value *x) {
  return value_binary(lowering, OP_EQ, x, x);
}

// a has the higher score, NaN being lowest.
static Value *scores_higher(Lowering *lowering, Entrant a, Entrant b) {
  Value *higher = value_binary(lowering, OP_LT, b.score, a.score);
  if (a.score->format != FORMAT_F32)
    return higher;
  Value *b_is_nan = value_binary(lowering, OP_NE, b.score, b.score);
  return value_binary(lowering, OP_OR, higher,
                      value_binary(lowering, OP_AND, is_number(lowering, a.score), b_is_nan));
}

static Value *is_picked_before(Lowering *lowering, Entrant a, Entrant b) {
  lowering->name = "ahead";
  Value *lower = scores_higher(lowering, b, a);
  Value *not_lower = value_pointwise(lowering, OP_NOT, FORMAT_BOOL, 1, &lower);
  Value *earlier = value_binary(lowering, OP_LT, a.position, b.position);
  return value_binary(lowering, OP_OR, scores_higher(lowering, a, b),
                      value_binary(lowering, OP_AND, earlier, not_lower));
}

// Each element counts those that beat it, which is its place among the picks.
static void lower_top_k_by_rank(KernelNodes *kernel, const Node *node) {
  int64_t size = node->attr.over.dims[0]->size;
  Lowering lowering = lowering_start(kernel, NEST_COLUMN, "top_k");
  Point point = loop_around(&lowering, kernel, node, node->attr.dim);
  Entrant own = entrant_at(&lowering, node, point, add_loop(&lowering, size));
  end_outer_loops(&lowering);
  Entrant rival = entrant_at(&lowering, node, point, add_loop(&lowering, size));
  Value *beaten = value_cast(&lowering, is_picked_before(&lowering, rival, own), FORMAT_I32);
  lowering.name = "rank";
  Value *rank = value_reduce(&lowering, OP_SUM, beaten);
  Value *picked = value_binary(&lowering, OP_LT, rank, integer(&lowering, node->attr.dim->size));
  point_set(&point, node->attr.dim, index_of_value(&lowering, rank));
  LIST_PUSH(kernel->arena, lowering.in_after, value_guard(&lowering, picked));
  LIST_PUSH(kernel->arena, lowering.in_after, store_node(&lowering, node, &point, own.position));
  add_launch(kernel, &lowering);
}

// Finds the best of the elements that the previous pick beats.
static void lower_one_pick(KernelNodes *kernel, const Node *node, int64_t pick) {
  int64_t size = node->attr.over.dims[0]->size;
  Lowering lowering = lowering_start(kernel, NEST_ROW, "top_k");
  Point point = loop_around(&lowering, kernel, node, node->attr.dim), result = point;
  end_outer_loops(&lowering);
  Entrant own = entrant_at(&lowering, node, point, add_loop(&lowering, size));
  const Index *slot = index_of_number(&lowering, (Position){.base = pick}, false);
  Value *remains = value_constant(&lowering, FORMAT_BOOL, true);
  if (pick) {
    point_set(&result, node->attr.dim,
              index_add(&lowering, index_constant(&lowering, -1), slot, 1));
    const Index *previous = index_of_value(&lowering, load_node(&lowering, node, &result));
    remains = is_picked_before(&lowering, entrant_at(&lowering, node, point, previous), own);
  }
  lowering.name = "best";
  Format format = own.score->format;
  Value *lowest = value_constant(&lowering, format, format == FORMAT_F32 ? -INFINITY : INT32_MIN);
  Value *score = value_select(&lowering, is_number(&lowering, own.score), own.score, lowest);
  Value *best = value_reduce(&lowering, OP_MAX, value_select(&lowering, remains, score, lowest));

  // The best count from -size and the rest from 0. If nothing equals the best, only NaNs remain.
  lowering.name = "first";
  Value *is_best = value_binary(&lowering, OP_EQ, own.score, best);
  Value *early = value_binary(&lowering, OP_SUB, own.position, integer(&lowering, size));
  Value *order = value_select(&lowering, is_best, early, own.position);
  order = value_select(&lowering, remains, order, integer(&lowering, size));
  Value *first = value_binary(&lowering, OP_MOD, value_reduce(&lowering, OP_MIN, order),
                              integer(&lowering, size));
  point_set(&result, node->attr.dim, slot);
  LIST_PUSH(kernel->arena, lowering.in_after, store_node(&lowering, node, &result, first));
  add_launch(kernel, &lowering);
}

// Ranking takes time in the square of the size, and picking takes a launch for each pick.
static void lower_top_k(KernelNodes *kernel, const Node *node) {
  enum { RANKED_PER_PICK = 64 };
  int64_t picks = node->attr.dim->size;
  if (node->attr.over.dims[0]->size <= RANKED_PER_PICK * picks)
    lower_top_k_by_rank(kernel, node);
  else
    for (int64_t pick = 0; pick < picks; pick++)
      lower_one_pick(kernel, node, pick);
}

// Each launch takes a run of the operands, so that none has too many parameters.
static void lower_long_stack(KernelNodes *kernel, const Node *node) {
  enum { MOST_PARAMETERS = 16, MOST_OPERANDS = 32 };
  for (int next = 0; next < node->operand_count;) {
    Lowering lowering = lowering_start(kernel, NEST_MAP, "stack");
    Point from = loop_around(&lowering, kernel, node, node->attr.dim), to = from;
    end_outer_loops(&lowering);
    const Index *start = index_of_number(&lowering, (Position){.base = next}, true);
    for (int i = 0; i < MOST_OPERANDS && next < node->operand_count &&
                    lowering.known_parameters.count < MOST_PARAMETERS;
         i++) {
      Value *x = lower_node(&lowering, node->operands[next++], &from);
      point_set(&to, node->attr.dim, index_add(&lowering, index_constant(&lowering, i), start, 1));
      LIST_PUSH(kernel->arena, lowering.in_after, store_node(&lowering, node, &to, x));
    }
    add_launch(kernel, &lowering);
  }
}

bool lower_indexed(KernelNodes *kernel) {
  const Node *node = kernel->nodes[kernel->count - 1];
  if (node->op == OP_ACCUMULATE && node->operands[0]->kernel == node->kernel &&
      node->operands[0]->op == OP_SCATTER_ADD)
    node = node->operands[0];
  if (!is_alone_in_kernel(node))
    return false;
  switch (node->op) {
  case OP_SCATTER_ADD: lower_scatter(kernel, node); break;
  case OP_CUMSUM: lower_cumsum(kernel, node); break;
  case OP_TOP_K: lower_top_k(kernel, node); break;
  case OP_CAST: lower_bit_cast(kernel, node); break;
  case OP_CONCAT: lower_concat(kernel, node); break;
  default: lower_long_stack(kernel, node); break;
  }
  return true;
}
