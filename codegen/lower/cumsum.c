// Lowers cumsum. A long one is a blocked scan (reduce, then scan), in blocks of SCAN_BLOCK entries.
// On the way up, each level gets the sum of each block of the level below. On the way down, each
// block becomes its own running sums, plus the running sum that the level above has for the blocks
// before it. Levels count from where the sums start, which in reverse is the operand's end. With
// blocks of 2:
//
//   operand   1 2 | 3  4 |  5  6
//   level 1     3      7      11    which becomes 3 10 21
//   result    1 3 | 6 10 | 15 21
#include "codegen/lower/indexed.h"

typedef struct {
  KernelNodes *kernel;
  const Node *node;
  Dim *dim;
  Levels levels;
  Array sums[MAX_LEVELS]; // from level 1
} Scan;

// Moves the point to the entries of a level in turn: those of the block that it stands at in the
// level above, or all those of the last level.
static Point loop_along(Lowering *lowering, const Scan *scan, int level, Point point) {
  const int64_t entries = scan->levels.entries[level];
  const bool is_last = level + 1 == scan->levels.count;
  const Index *index = add_loop(lowering, is_last ? entries : SCAN_BLOCK);
  if (!is_last)
    index = index_add(lowering, index, point.at[shape_find(&point.shape, scan->dim)], SCAN_BLOCK);
  if (!is_last && entries % SCAN_BLOCK) {
    lowering->name = "entry";
    Value *number = value_position(lowering, index);
    LIST_PUSH(lowering->arena, lowering->in_body,
              value_guard(lowering, with_integer(lowering, OP_LT, number, entries)));
    index = index_of_value(lowering, with_integer(lowering, OP_MINIMUM, number, entries - 1));
  }
  if (!level && scan->node->attr->reverse)
    index = index_add(lowering, index_constant(lowering, entries - 1), index, -1);
  point_set(&point, scan->dim, index);
  return point;
}

static Value *running_sum(Lowering *lowering, const Scan *scan, int level, const Point *point) {
  Value *x = level ? array_load(lowering, &scan->sums[level], point)
                   : lower_node(lowering, scan->node->operands[0], point);
  lowering->name = "sum";
  return value_reduce(lowering, OP_SUM, x);
}

// A thread for each column, and for each block of the level if it has more than one.
static Point loop_over_scan_blocks(Lowering *lowering, const Scan *scan, int level) {
  Point point = {0};
  if (level + 1 == scan->levels.count)
    point = loop_around(lowering, scan->kernel, scan->node, scan->dim);
  else
    add_loops(lowering, &scan->sums[level + 1].layout, &scan->sums[level + 1].layout.shape, &point);
  end_outer_loops(lowering);
  return point;
}

static void lower_way_up(const Scan *scan, int level) {
  Lowering lowering = lowering_start(scan->kernel, NEST_COLUMN, "cumsum_up");
  const Point scan_block = loop_over_scan_blocks(&lowering, scan, level);
  const Point entry = loop_along(&lowering, scan, level, scan_block);
  Value *sum = running_sum(&lowering, scan, level, &entry);
  LIST_PUSH(lowering.arena, lowering.in_after,
            array_store(&lowering, &scan->sums[level + 1], &scan_block, sum));
  add_launch(scan->kernel, &lowering);
}

static Value *sum_before(Lowering *lowering, const Scan *scan, int level, Point scan_block) {
  lowering->name = "chunk";
  Value *number = value_position(lowering, scan_block.at[shape_find(&scan_block.shape, scan->dim)]);
  Value *before = with_integer(lowering, OP_MAXIMUM, with_integer(lowering, OP_SUB, number, 1), 0);
  point_set(&scan_block, scan->dim, index_of_value(lowering, before));
  Value *sum = array_load(lowering, &scan->sums[level + 1], &scan_block);
  lowering->name = "before";
  return value_select(lowering, with_integer(lowering, OP_NE, number, 0), sum,
                      value_constant(lowering, sum->dtype, 0));
}

static void lower_way_down(const Scan *scan, int level) {
  Lowering lowering = lowering_start(scan->kernel, NEST_COLUMN, level ? "cumsum_down" : "cumsum");
  const Point scan_block = loop_over_scan_blocks(&lowering, scan, level);
  const Point entry = loop_along(&lowering, scan, level, scan_block);
  Value *sum = running_sum(&lowering, scan, level, &entry);
  if (level + 1 < scan->levels.count)
    sum = value_binary(&lowering, OP_ADD, sum, sum_before(&lowering, scan, level, scan_block));
  LIST_PUSH(lowering.arena, lowering.in_body,
            level ? array_store(&lowering, &scan->sums[level], &entry, sum)
                  : store_node(&lowering, scan->node, &entry, sum));
  add_launch(scan->kernel, &lowering);
}

// Has the last launch go along whole columns on the CPU, and the others do nothing there.
static void keep_in_order_on_cpu(Scan scan) {
  NestList *nests = &scan.kernel->nests;
  scan.levels.count = 1;
  lower_way_down(&scan, 0);
  Nest *in_order = nests->items[--nests->count];
  nests->items[nests->count - 1]->on_cpu = in_order;
  for (int i = 0; i + 1 < nests->count; i++)
    nests->items[i]->idle_on_cpu = true;
}

void lower_cumsum(KernelNodes *kernel, const Node *node) {
  const IndexedPlan plan = indexed_plan(&kernel->module->mesh, node);
  Scan scan = {.kernel = kernel, .node = node, .dim = node->attr->dim, .levels = plan.levels};
  const Array like = {.layout = dense(kernel, node)};
  for (int level = 1; level < scan.levels.count; level++)
    scan.sums[level] = level_array(&scan.levels, level, like, scan.dim, node->type->dtype);
  for (int level = 0; level + 1 < scan.levels.count; level++)
    lower_way_up(&scan, level);
  for (int level = scan.levels.count - 1; level >= 0; level--)
    lower_way_down(&scan, level);
  if (plan.in_order_on_cpu)
    keep_in_order_on_cpu(scan);
}
