// Lowers a concat. Its loops are those of an operand, or of what that flattens. Neighbouring
// operands with the same loops share a launch, and so the loads and the work that they have in
// common.
#include "codegen/lower/lowering.h"

enum { MAX_PARAMETERS = 24, LONGEST_UNROLLED = 4 };

// What one operand copies.
typedef struct {
  const Node *value;
  Shape along;   // its dimensions that become the concat's
  Strided loops; // in the result's order
} Piece;

static Piece piece_of(const Mesh *mesh, const Node *concat, int operand) {
  const Node *value = concat->operands[operand];
  Shape dim = shape_of(concat->attr->dim);
  Piece piece = {.value = value, .along = dim};
  if (value->op == OP_FLATTEN)
    piece = (Piece){.value = value->operands[0], .along = value->attr->over};
  Type type = *piece.value->type;
  type.shape = shape_replace(&concat->type->shape, &dim, &piece.along);
  piece.loops = strided_of(mesh, &type, NULL);
  return piece;
}

static bool same_loops(const Piece *a, const Piece *b) {
  bool same = shape_same_order(&a->loops.shape, &b->loops.shape);
  for (int i = 0; same && i < a->loops.shape.rank; i++)
    same = a->loops.extents[i] == b->loops.extents[i];
  return same;
}

// The place among the loops of a short one that a stack adds; -1 if there is none. Unrolled, each
// of its positions computes its own operand and no other.
static int find_unrolled(const KernelNodes *kernel, const Strided *loops) {
  for (int i = 0; i < kernel->count; i++) {
    const Node *node = kernel->nodes[i];
    int place = node->op == OP_STACK ? shape_find(&loops->shape, node->attr->dim) : -1;
    if (place >= 0 && loops->extents[place] <= LONGEST_UNROLLED)
      return place;
  }
  return -1;
}

static void store_piece(Lowering *lowering, const Node *concat, const Piece *piece,
                        const Point *from, const Index *start) {
  Point to = *from;
  const Index *within = flat_index(lowering, piece->value->type, &piece->along, from);
  point_set(&to, concat->attr->dim, index_add(lowering, within, start, 1));
  LIST_PUSH(lowering->arena, lowering->in_after,
            store_node(lowering, concat, &to, lower_node(lowering, piece->value, from)));
}

void lower_concat(KernelNodes *kernel, const Node *concat) {
  const Mesh *mesh = &kernel->module->mesh;
  int64_t start = 0;
  for (int next = 0; next < concat->operand_count;) {
    const Piece first = piece_of(mesh, concat, next);
    const int unrolled = find_unrolled(kernel, &first.loops);
    Dim *unrolled_dim = unrolled < 0 ? NULL : first.loops.shape.dims[unrolled];
    Shape looped = shape_without(&first.loops.shape, unrolled_dim);
    Lowering lowering = lowering_start(kernel, NEST_MAP, "concat");
    Point from = {0};
    add_loops(&lowering, &first.loops, &looped, &from);
    end_outer_loops(&lowering);
    for (; next < concat->operand_count && lowering.known_parameters.count < MAX_PARAMETERS;
         next++) {
      const Piece piece = piece_of(mesh, concat, next);
      if (!same_loops(&first, &piece))
        break;
      for (int64_t i = 0; i < (unrolled_dim ? first.loops.extents[unrolled] : 1); i++) {
        if (unrolled_dim)
          point_set(&from, unrolled_dim, index_constant(&lowering, i));
        store_piece(&lowering, concat, &piece, &from, index_constant(&lowering, start));
      }
      start += type_extent(mesh, concat->operands[next]->type, concat->attr->dim);
    }
    add_launch(kernel, &lowering);
  }
}
