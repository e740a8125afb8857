// Casts between booleans and bits. Both buffers are dense in the same order, and element 8 i + j is
// bit j of byte i. A last byte that is not full gets a launch of its own.
#include "codegen/lower/lowering.h"

enum { BITS = 8 };

static Value *bit_value(Lowering *lowering, int bit) {
  return value_constant(lowering, DTYPE_I32, 1 << bit);
}

static void push_store(Lowering *lowering, const Node *node, const Index *index, Value *x) {
  LIST_PUSH(lowering->arena, lowering->in_after,
            value_store(lowering, VALUE_STORE, buffer_parameter(lowering, node), index, x));
}

static void lower_bytes(KernelNodes *kernel, const Node *cast, int64_t first, int64_t count,
                        int bits) {
  bool packs = cast->type->dtype == DTYPE_BIT;
  Lowering lowering = lowering_start(kernel, NEST_MAP, packs ? "pack" : "unpack");
  lowering.nest->wide = (first + count) * BITS > INT32_MAX;
  const Index *place =
      index_add(&lowering, index_constant(&lowering, first), add_loop(&lowering, count), 1);
  end_outer_loops(&lowering);
  Parameter *source = buffer_parameter(&lowering, cast->operands[0]);
  Value *zero = value_constant(&lowering, DTYPE_I32, 0);
  Value *byte = packs ? zero : value_load(&lowering, source, place);
  for (int bit = 0; bit < bits; bit++) {
    const Index *element = index_add(&lowering, index_constant(&lowering, bit), place, BITS);
    if (packs) {
      Value *is_set = value_load(&lowering, source, element);
      byte = value_binary(&lowering, OP_ADD, byte,
                          value_select(&lowering, is_set, bit_value(&lowering, bit), zero));
    } else {
      Value *shifted = value_binary(&lowering, OP_FLOOR_DIV, byte, bit_value(&lowering, bit));
      push_store(&lowering, cast, element,
                 value_binary(&lowering, OP_MOD, shifted, bit_value(&lowering, 1)));
    }
  }
  if (packs)
    push_store(&lowering, cast, place, byte);
  add_launch(kernel, &lowering);
}

void lower_bit_cast(KernelNodes *kernel, const Node *cast) {
  int64_t elements = type_elements(&kernel->module->mesh, cast->type);
  if (elements >= BITS)
    lower_bytes(kernel, cast, 0, elements / BITS, BITS);
  if (elements % BITS)
    lower_bytes(kernel, cast, elements / BITS, 1, (int)(elements % BITS));
}
