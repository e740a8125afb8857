// ZeRO as a layout. Under every stage a trained parameter and its state are stored split along one
// dimension, and `comm` gathers the copy that matmuls read. The stages differ in when:
//   1: the copy is gathered once a step, and the sum of the gradients is scattered once a step;
//   2: each microbatch's gradient is scattered before it is added up;
//   3: each action also gathers the copy just before its use, and frozen parameters are split too.
// Where the dimension does not divide, only the shares are padded: see Dim.overhang.
#include <assert.h>
#include <stdlib.h>

#include "passes/shard/axes.h"
#include "passes/shard/owners.h"
#include "passes/shard/sizes.h"
#include "support/numbers.h"

// The smallest parameters stay whole while they add less than this to a rank's share. Their
// gradients then travel in one bucket, and not in a collective each.
static const double negligible_share = 0.02;
// A share's padding is stored, and travels in every collective. A little is worth a better order:
// the dimension whose shares pad least is taken, allowing 2% more for the outermost and 1% for the
// longest (see merit_of).
static const double max_growth = 1.25, growth_for_merit = 0.01;

typedef struct {
  Node *parameter;
  int64_t elements; // on a rank, before ZeRO
  AxisSet axes;
  Dim *dim;
  const Node *lookup; // one of them, if the loop reads the parameter with lookups alone
} Split;

typedef LIST(Split) SplitList;

static AxisSet axes_with_copies(const Module *module, const Node *parameter) {
  AxisSet axes = 0;
  for (Axis axis = 0; axis < AXIS_COUNT; axis++)
    if (module->mesh.size[axis] > 1 && parameter->type->on[axis].kind == PLACE_REPLICATED)
      axes |= AXIS_BIT(axis);
  return axes & ZERO_AXES;
}

static int compare_largest_first(const void *left, const void *right) {
  const Split *a = left, *b = right;
  if (a->elements != b->elements)
    return a->elements > b->elements ? -1 : 1;
  return a->parameter->id - b->parameter->id;
}

static const Node *only_lookup(const NodeList *users) {
  const Node *lookup = NULL;
  for (int i = 0; i < users->count; i++) {
    const Node *user = users->items[i];
    if (user->op == OP_TAKE && node_in_body(user))
      lookup = user;
    else if (user->region != REGION_INIT && user->region != REGION_EPILOGUE)
      return NULL;
  }
  return lookup;
}

static SplitList list_candidates(const Module *module, Node *const *owners, Arena *arena) {
  bool *trained = ARENA_ARRAY(arena, bool, module->id_limit);
  for (int i = 0; i < module->nodes.count; i++)
    if (module->nodes.items[i]->op == OP_GRADIENT && owners[i])
      trained[owners[i]->id] = true;
  const NodeList *users = module_users(module, arena);
  SplitList splits = {0};
  double share = 0;
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    if (owners[i] != node || !(trained[i] || module->options.zero == ZERO_PARAMETERS))
      continue;
    Split split = {node, type_elements(&module->mesh, node->type), axes_with_copies(module, node),
                   .lookup = only_lookup(&users[i])};
    share += (double)split.elements / mesh_ranks(&module->mesh, split.axes);
    if (split.axes)
      LIST_PUSH(arena, splits, split);
  }
  if (splits.count)
    qsort(splits.items, (size_t)splits.count, sizeof(Split), compare_largest_first);
  for (double spare = share * negligible_share; splits.count; splits.count--) {
    spare -= (double)splits.items[splits.count - 1].elements;
    if (spare < 0)
      break;
  }
  return splits;
}

// A collective moves the split dimension outermost. The outermost one then needs no packing. The
// longest makes a transposed matrix, which matmuls can still read and add into, as they cannot
// where a dimension has left the middle of a head.
static int merit_of(const Mesh *mesh, const Type *type, int place) {
  bool is_outermost = true, is_longest = true;
  for (int i = 0; i < type->shape.rank; i++) {
    is_outermost &= i >= place || type_extent(mesh, type, type->shape.dims[i]) == 1;
    is_longest &= type->shape.dims[i]->size <= type->shape.dims[place]->size;
  }
  return is_outermost ? 2 : is_longest;
}

// The dimension whose shares pad least, merit aside, and of those the first.
static void choose_dim(const Module *module, Split *split, Demand *const *demands) {
  const Type *type = split->parameter->type;
  int ranks = mesh_ranks(&module->mesh, split->axes);
  assert(ranks > 0);
  double min_cost = max_growth;
  for (int i = type->shape.rank - 1; i >= 0; i--) {
    Dim *dim = type->shape.dims[i];
    const Demand *demand = demands[dim->id];
    int64_t span = round_up(dim->padded, least_common_multiple(demand->share_multiple, ranks));
    double growth = (double)span / (double)dim->padded;
    // A table that is never gathered is best split by its columns, however many ranks there are.
    bool stays = module->options.zero == ZERO_PARAMETERS && split->lookup &&
                 dim != split->lookup->attr->dim && span == dim->padded &&
                 rows_travel_lighter(module, split->lookup, dim, split->axes);
    double cost = growth - growth_for_merit * (stays ? 3 : merit_of(&module->mesh, type, i));
    if (cost <= min_cost && growth <= (demand->splits_activations ? 1 : max_growth) &&
        !dim->striped && !type_axes_splitting(type, dim)) {
      min_cost = cost;
      split->dim = dim;
    }
  }
  if (split->dim) {
    int64_t *multiple = &demands[split->dim->id]->share_multiple;
    *multiple = least_common_multiple(*multiple, ranks);
  }
}

void apply_zero(Module *module, Arena *scratch) {
  if (module->options.zero == ZERO_NONE || mesh_ranks(&module->mesh, ZERO_AXES) == 1)
    return;
  Node **owners = find_owners(module, scratch);
  SplitList splits = list_candidates(module, owners, scratch);
  Demand *const *demands = find_demands(module, scratch);
  const Split **split_of = ARENA_ARRAY(scratch, const Split *, module->id_limit);
  for (int i = 0; i < splits.count; i++) {
    choose_dim(module, &splits.items[i], demands);
    split_of[splits.items[i].parameter->id] = &splits.items[i];
  }
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    const Split *split = owners[i] ? split_of[owners[i]->id] : NULL;
    if (split && split->dim &&
        (node->op != OP_ACCUMULATE || module->options.zero >= ZERO_GRADIENTS))
      split_owned(node, split->dim, split->axes);
  }
  if (module->options.zero >= ZERO_GRADIENTS) {
    pad_dimensions(module, scratch);
    look_up_in_shares(module, scratch);
  }
}
