// Lowers scatter_add, as in an embedding's gradient, to a sort and a segmented reduction. So it
// adds in a fixed order, with no atomics.
//
// A stable sort brings equal indices together, as a segment. A segment can be of any length, so the
// sorted list is cut into blocks, and no thread goes beyond one:
//
//   sorted indices   3 5 5 5 | 5 5 5 5 | 5 5 8 9
//   level 1          3         5         5          a sum for the segment that opens each block
//
// Level 1 is a list with segments too, and is cut likewise. On the way up, each level gets these
// sums. On the way down, the first entry of a segment, its head, gets the whole segment's: it adds
// the entries before the next start of a block, and takes the rest from the head above. The heads
// of level 0 add their sums to the table.
#include "codegen/lower/indexed.h"
#include "support/numbers.h"

typedef struct {
  KernelNodes *kernel;
  const Node *node, *table; // the table is the node or its accumulate
  Dim *dim;                 // the table's rows; in an array, its entries
  Strided x;
  Shape over, matched; // of x, in its order: the index's dimensions that are summed, and the rest
  Levels levels;
  Array sorted;
  Array sums[MAX_LEVELS]; // that of level 0 only gives the loops
} Scatter;

static void lower_clear(KernelNodes *kernel, const Node *node) {
  Lowering lowering = lowering_start(kernel, NEST_MAP, "clear");
  const Index *index = add_loop(&lowering, type_elements(&kernel->module->mesh, node->type));
  end_outer_loops(&lowering);
  LIST_PUSH(kernel->arena, lowering.in_after,
            value_store(&lowering, VALUE_STORE, buffer_parameter(&lowering, node), index,
                        value_constant(&lowering, node->type->dtype, 0)));
  add_launch(kernel, &lowering);
}

static Value *find_row(Lowering *lowering, const Scatter *scatter, const Point *from,
                       Value **found) {
  Value *index = lower_node(lowering, scatter->node->operands[1], from);
  return locate_entry(lowering, scatter->node, scatter->dim, index, found);
}

// Adds x's element at `from` to its row of the table.
static void add_element(Lowering *lowering, const Scatter *scatter, Point to, const Point *from,
                        ValueList *list) {
  Value *found, *row = find_row(lowering, scatter, from, &found);
  point_set(&to, scatter->dim, index_of_value(lowering, row));
  Value *x = lower_node(lowering, scatter->node->operands[0], from);
  LIST_PUSH(lowering->arena, *list, value_guard(lowering, found));
  LIST_PUSH(lowering->arena, *list, store_node(lowering, scatter->table, &to, x));
}

// One thread owns each column of the table.
static void lower_in_order(const Scatter *scatter) {
  Lowering lowering = lowering_start(scatter->kernel, NEST_COLUMN, "scatter");
  Point to = loop_around(&lowering, scatter->kernel, scatter->table, scatter->dim), from = to;
  end_outer_loops(&lowering);
  add_loops(&lowering, &scatter->x, &scatter->over, &from);
  add_element(&lowering, scatter, to, &from, &lowering.in_body);
  add_launch(scatter->kernel, &lowering);
}

static void lower_distinct(const Scatter *scatter) {
  Lowering lowering = lowering_start(scatter->kernel, NEST_MAP, "scatter");
  Point from = {0};
  add_loops(&lowering, &scatter->x, &scatter->over, &from);
  const Point to = loop_around(&lowering, scatter->kernel, scatter->table, scatter->dim);
  end_outer_loops(&lowering);
  from = point_join(&from, &to);
  add_element(&lowering, scatter, to, &from, &lowering.in_after);
  add_launch(scatter->kernel, &lowering);
}

// The key of an index is its row on this rank, or -1 if it has none.
static void lower_keys(const Scatter *scatter, const Sort *sort) {
  KernelNodes *kernel = scatter->kernel;
  Array keys = {.name = "keys", .dtype = DTYPE_I32, .offset = sort->offsets[0]};
  array_add_dims(&keys, &scatter->x, &scatter->matched);
  array_add_dims(&keys, &scatter->x, &scatter->over);
  Lowering lowering = lowering_start(kernel, NEST_MAP, "scatter_keys");
  Point point = {0};
  add_loops(&lowering, &keys.layout, &keys.layout.shape, &point);
  end_outer_loops(&lowering);
  Value *found, *row = find_row(&lowering, scatter, &point, &found);
  Value *key = value_select(&lowering, found, row, integer(&lowering, -1));
  LIST_PUSH(kernel->arena, lowering.in_after, array_store(&lowering, &keys, &point, key));
  add_launch(kernel, &lowering);
}

// An entry of a level. One that is out of range stands at the nearest that is not.
typedef struct {
  Point point;
  Value *key, *exists;
} Entry;

static Entry entry_at(Lowering *lowering, const Scatter *scatter, int level, Point point,
                      Value *number) {
  lowering->name = "entry";
  Value *near = with_integer(lowering, OP_MINIMUM, with_integer(lowering, OP_MAXIMUM, number, 0),
                             scatter->levels.entries[level] - 1);
  const Index *index = index_of_value(lowering, near);
  Entry entry = {.point = point, .exists = value_binary(lowering, OP_EQ, near, number)};
  point_set(&entry.point, scatter->dim, index);
  for (int i = 0; i < level; i++)
    index = index_add(lowering, index_constant(lowering, 0), index, SCAN_BLOCK);
  point_set(&point, scatter->dim, index);
  entry.key = load_entry(lowering, &scatter->sorted, &point, ENTRY_KEY);
  return entry;
}

static Value *is_in_segment(Lowering *lowering, const Entry *entry, Value *key) {
  lowering->name = "same";
  return value_binary(lowering, OP_AND, entry->exists,
                      value_binary(lowering, OP_EQ, entry->key, key));
}

static Value *has_row(Lowering *lowering, const Entry *entry) {
  return value_binary(lowering, OP_LE, integer(lowering, 0), entry->key);
}

static Value *entry_value(Lowering *lowering, const Scatter *scatter, int level,
                          const Entry *entry) {
  if (level)
    return array_load(lowering, &scatter->sums[level], &entry->point);
  Point from = entry->point;
  from.shape = (Shape){0};
  for (int i = 0; i < entry->point.shape.rank; i++)
    if (entry->point.shape.dims[i] != scatter->dim)
      point_set(&from, entry->point.shape.dims[i], entry->point.at[i]);
  Value *rest = load_entry(lowering, &scatter->sorted, &entry->point, ENTRY_POSITION);
  lowering->name = "source";
  for (int i = scatter->over.rank - 1; i >= 0; i--) {
    Dim *dim = scatter->over.dims[i];
    const int64_t extent = scatter->x.extents[shape_find(&scatter->x.shape, dim)];
    Value *along = i ? with_integer(lowering, OP_MOD, rest, extent) : rest;
    point_set(&from, dim, index_of_value(lowering, along));
    rest = with_integer(lowering, OP_FLOOR_DIV, rest, extent);
  }
  return lower_node(lowering, scatter->node->operands[0], &from);
}

// Starts a launch with a thread for each entry of a level and each column, and returns the entry's
// number.
static const Index *loop_over_level(Lowering *lowering, const Scatter *scatter, int level,
                                    Point *point) {
  const Strided *layout = &scatter->sums[level].layout;
  add_loops(lowering, layout, &layout->shape, point);
  end_outer_loops(lowering);
  return point->at[shape_find(&point->shape, scatter->dim)];
}

// The sum of those entries of `level` from `first` on that have its key, and come before `end` if
// that is given.
static Value *sum_segment(Lowering *lowering, const Scatter *scatter, int level, const Entry *own,
                          const Index *first, Value *end) {
  const Index *step = add_loop(lowering, min(SCAN_BLOCK, scatter->levels.entries[level]));
  lowering->name = "entry";
  Value *number = value_position(lowering, index_add(lowering, first, step, 1));
  const Entry entry = entry_at(lowering, scatter, level, own->point, number);
  Value *counts = is_in_segment(lowering, &entry, own->key);
  if (end)
    counts = value_binary(lowering, OP_AND, counts, value_binary(lowering, OP_LT, number, end));
  LIST_PUSH(lowering->arena, lowering->in_body, value_guard(lowering, counts));
  Value *x = entry_value(lowering, scatter, level, &entry);
  lowering->name = "sum";
  return value_reduce(lowering, OP_SUM, x);
}

static void guard_all(Lowering *lowering, Value *test) {
  LIST_PUSH(lowering->arena, lowering->in_body, value_guard(lowering, test));
  LIST_PUSH(lowering->arena, lowering->in_after, value_guard(lowering, test));
}

static void lower_way_up(const Scatter *scatter, int level) {
  Lowering lowering = lowering_start(scatter->kernel, NEST_COLUMN, "scatter_up");
  Point point = {0};
  const Index *number = loop_over_level(&lowering, scatter, level, &point);
  const Entry own = entry_at(&lowering, scatter, level, point, value_position(&lowering, number));
  guard_all(&lowering, has_row(&lowering, &own));
  const Index *first = index_add(&lowering, index_constant(&lowering, 0), number, SCAN_BLOCK);
  Value *sum = sum_segment(&lowering, scatter, level - 1, &own, first, NULL);
  LIST_PUSH(lowering.arena, lowering.in_after,
            array_store(&lowering, &scatter->sums[level], &point, sum));
  add_launch(scatter->kernel, &lowering);
}

// A table that has just been cleared need not be read.
static Value *store_row(Lowering *lowering, const Scatter *scatter, Point point, Value *row,
                        Value *sum) {
  point_set(&point, scatter->dim, index_of_value(lowering, row));
  if (scatter->table != scatter->node)
    return store_node(lowering, scatter->table, &point, sum);
  return overwrite_node(lowering, scatter->table, &point, sum);
}

static void lower_way_down(const Scatter *scatter, int level) {
  Lowering lowering =
      lowering_start(scatter->kernel, NEST_COLUMN, level ? "scatter_down" : "scatter");
  Point point = {0};
  const Index *first = loop_over_level(&lowering, scatter, level, &point);
  Value *number = value_position(&lowering, first);
  const Entry own = entry_at(&lowering, scatter, level, point, number);
  const Entry before =
      entry_at(&lowering, scatter, level, point, with_integer(&lowering, OP_SUB, number, 1));
  Value *follows = is_in_segment(&lowering, &before, own.key);
  lowering.name = "is_head";
  guard_all(&lowering, value_binary(&lowering, OP_AND, has_row(&lowering, &own),
                                    value_pointwise(&lowering, OP_NOT, DTYPE_BOOL, 1, &follows)));
  Value *sum;
  if (level + 1 == scatter->levels.count) {
    sum = sum_segment(&lowering, scatter, level, &own, first, NULL);
  } else {
    lowering.name = "chunk";
    Value *scan_block =
        with_integer(&lowering, OP_FLOOR_DIV,
                     with_integer(&lowering, OP_ADD, number, SCAN_BLOCK - 1), SCAN_BLOCK);
    sum = sum_segment(&lowering, scatter, level, &own, first,
                      with_integer(&lowering, OP_MUL, scan_block, SCAN_BLOCK));
    const Entry above = entry_at(&lowering, scatter, level + 1, point, scan_block);
    Value *goes_on = is_in_segment(&lowering, &above, own.key);
    Value *rest =
        value_select(&lowering, goes_on, entry_value(&lowering, scatter, level + 1, &above),
                     value_constant(&lowering, sum->dtype, 0));
    sum = value_binary(&lowering, OP_ADD, sum, rest);
  }
  LIST_PUSH(lowering.arena, lowering.in_after,
            level ? array_store(&lowering, &scatter->sums[level], &point, sum)
                  : store_row(&lowering, scatter, point, own.key, sum));
  add_launch(scatter->kernel, &lowering);
}

static void lower_segments(Scatter *scatter, const Sort *sort) {
  lower_keys(scatter, sort);
  Array *sorted = &scatter->sorted;
  *sorted = (Array){.name = "sorted", .dtype = DTYPE_I32};
  sorted->offset = add_sort(scatter->kernel, sort, RISING_I32);
  array_add_dims(sorted, &scatter->x, &scatter->matched);
  array_set_extent(sorted, scatter->dim, sort->length);

  // The dimensions that the index lacks are innermost, so that a row moves together.
  Array sums = *sorted;
  const Strided table = dense(scatter->kernel, scatter->table);
  const Shape row = shape_minus(&table.shape, &sorted->layout.shape);
  array_add_dims(&sums, &table, &row);
  const Levels *levels = &scatter->levels;
  for (int level = 0; level < levels->count; level++)
    scatter->sums[level] =
        level_array(levels, level, sums, scatter->dim, scatter->node->type->dtype);
  for (int level = 1; level < levels->count; level++)
    lower_way_up(scatter, level);
  for (int level = levels->count - 1; level >= 0; level--)
    lower_way_down(scatter, level);
}

void lower_scatter(KernelNodes *kernel, const Node *node) {
  const IndexedPlan plan = indexed_plan(&kernel->module->mesh, node);
  Scatter scatter = {.kernel = kernel,
                     .node = node,
                     .table = kernel->nodes[kernel->count - 1],
                     .dim = node->attr->dim,
                     .x = dense(kernel, node->operands[0]),
                     .levels = plan.levels};
  const Shape indexed = shape_common(&scatter.x.shape, &node->operands[1]->type->shape);
  scatter.over = shape_common(&scatter.x.shape, &node->attr->over);
  scatter.matched = shape_minus(&indexed, &node->attr->over);
  if (scatter.table == node)
    lower_clear(kernel, node);
  if (plan.method == METHOD_IN_ORDER)
    lower_in_order(&scatter);
  else if (plan.method == METHOD_DISTINCT)
    lower_distinct(&scatter);
  else
    lower_segments(&scatter, &plan.sort);
}
