// Initial values and dropout. A draw is keyed by the seed, a name and a count under that name, so
// adding a layer changes no other layer's numbers.
#include <math.h>
#include <string.h>

#include "frontend/builtin.h"

typedef enum { STREAM_INITIAL = 1, STREAM_DROPOUT } Stream;

// The finaliser of SplitMix64: a bijection in which every bit affects every other.
static uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

static uint64_t random_key(const Elaborator *e, Stream stream, const char *name, int count) {
  uint64_t key = mix(mix(e->module->seed) + stream);
  return mix(mix(key ^ hash_bytes(name, strlen(name))) + (uint64_t)count);
}

// Uniform in [0, 1), one for each element of the parameter that is being initialised.
static Value draw_initial(Elaborator *e, const BuiltinCall *call) {
  if (e->mode != MODE_INITIALIZER)
    FAIL(e, call->span,
         "'%s' can be used only in the initial value of a parameter\n"
         "as in: param w: [embed] = normal(0.02)",
         call->builtin->name);
  Attributes attributes = {.over = e->parameter->type->shape,
                           .key = random_key(e, STREAM_INITIAL, e->drawn_as, e->draws++)};
  return tensor_value(e, build(&e->builder, OP_RANDOM, 0, NULL, &attributes), call->span);
}

// Box and Muller's transform. 1 - u is never 0, so its logarithm is finite.
Value builtin_normal(Elaborator *e, const BuiltinCall *call) {
  Span span = call->span;
  Value radius = apply_binary(e, OP_SUB, float_value(1, span), draw_initial(e, call), span);
  radius = apply_pointwise(e, OP_LOG, &radius, span);
  radius = apply_binary(e, OP_MUL, float_value(-2, span), radius, span);
  radius = apply_pointwise(e, OP_SQRT, &radius, span);
  Value angle = apply_binary(e, OP_MUL, float_value(2 * M_PI, span), draw_initial(e, call), span);
  Value unit = apply_binary(e, OP_MUL, radius, apply_pointwise(e, OP_COS, &angle, span), span);
  return apply_binary(e, OP_MUL, unit, call->arguments[0], span);
}

Value builtin_uniform(Elaborator *e, const BuiltinCall *call) {
  Value low = call->arguments[0], high = call->arguments[1];
  Value width = apply_binary(e, OP_SUB, high, low, call->span);
  Value offset = apply_binary(e, OP_MUL, draw_initial(e, call), width, call->span);
  return apply_binary(e, OP_ADD, low, offset, call->span);
}

static int count_dropout(Elaborator *e) {
  int *count = table_get(&e->dropout_counts, e->frame.prefix);
  if (!count) {
    count = ARENA_NEW(e->arena, int);
    table_put(&e->dropout_counts, e->frame.prefix, count);
  }
  return (*count)++;
}

Value builtin_dropout(Elaborator *e, const BuiltinCall *call) {
  Span span = call->span;
  require_model_mode(e, span, "'dropout'");
  Value x = as_numeric(e, call->arguments[0]);
  double p = as_float(e, call->arguments[1], "'p'");
  if (!(p >= 0 && p < 1))
    FAIL(e, call->arguments[1].span, "'p' must be at least 0 and below 1, but is %g", p);
  if (e->frame.copies)
    return x;
  // Turning one dropout off must not change the masks of the others.
  Attributes attributes = {.over = shape_of(e->module->batch),
                           .key = random_key(e, STREAM_DROPOUT, e->frame.prefix, count_dropout(e))};
  if (p == 0)
    return x;

  Shape dims = declared_order(e, &as_node(e, x, DTYPE_F32)->type->shape);
  for (int i = 0; i < dims.rank; i++)
    shape_add(&attributes.over, dims.dims[i]);
  Value draw = tensor_value(e, build(&e->builder, OP_RANDOM, 1, &e->step, &attributes), span);
  Value kept = apply_binary(e, OP_LE, float_value(p, span), draw, span);
  Node *mode = build_leaf(&e->builder, OP_TRAINS, DTYPE_BOOL, &(Shape){0}, NULL);
  kept.node =
      build_select(&e->builder, mode, kept.node, build_constant(&e->builder, DTYPE_BOOL, 1));
  Value trains = tensor_value(e, mode, span);
  Value gain = apply_pointwise(
      e, OP_SELECT, (Value[]){trains, float_value(1 / (1 - p), span), float_value(1, span)}, span);
  Value scaled = apply_binary(e, OP_MUL, x, gain, span);
  return apply_pointwise(e, OP_SELECT, (Value[]){kept, scaled, float_value(0, span)}, span);
}
