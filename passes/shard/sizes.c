#include "passes/shard/sizes.h"

#include "ir/numbers.h"

// Tensor cores want rows of a multiple of 16 bytes. Below the first size, masks cost more than that
// gains. Down to the second, a dimension that is aligned stays so when a split pads it.
enum { ALIGNED_ELEMENTS = 8, SMALLEST_ALIGNED_DIM = 1024, SMALLEST_DIM_KEPT_ALIGNED = 256 };
// Rows of whole cache lines are better still, where a rank's part is padded anyway and so long that
// this adds little.
enum { LINE_ELEMENTS = 64, SMALLEST_PART_IN_LINES = 4096 };

static int root_of(int *parent, int id) {
  while (parent[id] != id)
    id = parent[id] = parent[parent[id]];
  return id;
}

// By the dimension's id: the id that stands for all the dimensions that renames join it to.
static const int *find_families(const Module *module, Arena *arena) {
  int *family = ARENA_ARRAY(arena, int, module->dims.count);
  for (int i = 0; i < module->dims.count; i++)
    family[i] = i;
  for (int i = 0; i < module->nodes.count; i++) {
    const Attributes *attr = &module->nodes.items[i]->attr;
    for (int j = 0; j < attr->onto.rank; j++) {
      int root = root_of(family, attr->onto.dims[j]->id);
      family[root_of(family, attr->over.dims[j]->id)] = root;
    }
  }
  for (int i = 0; i < module->dims.count; i++)
    family[i] = root_of(family, i);
  return family;
}

// Among how many ranks the node's work is shared along `dim`, which it may reduce.
static int64_t ways_along(const Module *module, const Node *node, const Dim *dim) {
  int64_t ways = 1;
  for (Axis axis = AXIS_DP; axis < AXIS_COUNT; axis++)
    ways *= node->type.on[axis].dim == dim ? module->mesh.size[axis] : 1;
  return ways;
}

// The dimensions of the weights that a 16-bit product reads, or whose gradient it gives. The
// products' rows lie along them.
static Shape dims_of_16_bit_weights(const Module *module, const Node *node) {
  if (node->op != OP_DOT || node->operands[0]->type.format == FORMAT_F32)
    return (Shape){0};
  const Node *tensors[] = {node, node->operands[0], node->operands[1]};
  for (int i = 0; i < COUNT_OF(tensors); i++)
    if (!node_has(tensors[i], module->batch))
      return tensors[i]->type.shape;
  return (Shape){0};
}

int64_t *find_multiples(const Module *module, Arena *arena) {
  const int *family = find_families(module, arena);
  int64_t *multiples = ARENA_ARRAY(arena, int64_t, module->dims.count);
  for (int i = 0; i < module->dims.count; i++)
    multiples[i] = 1;
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    for (Axis axis = AXIS_DP; axis < AXIS_COUNT; axis++) {
      const Dim *dim = node->type.on[axis].dim;
      if (dim)
        multiples[family[dim->id]] =
            least_common_multiple(multiples[family[dim->id]], ways_along(module, node, dim));
    }
    Shape weights = dims_of_16_bit_weights(module, node);
    for (int j = 0; j < weights.rank; j++) {
      const Dim *dim = weights.dims[j];
      int64_t ways = ways_along(module, node, dim), aligned = ways * ALIGNED_ELEMENTS;
      if (dim->size % aligned && dim->size >= ways * SMALLEST_PART_IN_LINES)
        aligned = ways * LINE_ELEMENTS;
      if (dim->size >= (dim->size % aligned ? SMALLEST_ALIGNED_DIM : SMALLEST_DIM_KEPT_ALIGNED))
        multiples[family[dim->id]] = least_common_multiple(multiples[family[dim->id]], aligned);
    }
  }
  for (int i = 0; i < module->dims.count; i++)
    multiples[i] = multiples[family[i]];
  return multiples;
}

void pad_dimensions(Module *module, Arena *scratch) {
  const int64_t *multiples = find_multiples(module, scratch);
  for (int i = 0; i < module->dims.count; i++) {
    Dim *dim = module->dims.items[i];
    if (dim != module->batch)
      dim->padded = divide_up(dim->size, multiples[i]) * multiples[i];
  }
}

void deal_causal_positions(Module *module, Arena *scratch) {
  const int *family = find_families(module, scratch);
  bool *dealt = ARENA_ARRAY(scratch, bool, module->dims.count);
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    const Attention *attention = &node->attr.attention;
    if (attention->causal && node->type.on[AXIS_CP].dim == attention->positions)
      dealt[family[attention->positions->id]] = true;
  }
  for (int i = 0; i < module->dims.count; i++)
    module->dims.items[i]->dealt = dealt[family[i]];
}
