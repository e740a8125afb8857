// Tries Ulysses-style attention under `tp`, for a plan that has memory to spare.
//
// The usual list of dimensions for `tp` splits all weights, as Megatron does. Each attention then
// lies between an all-gather and a reduce-scatter of whole activations, which slow the matmuls
// beside them even when they overlap. With the heads last in the list, as `hidden,seq,heads` for
// `heads,hidden,seq`, the projections split their rows and gather their weights once a step, and
// only all-to-alls of a rank's own part are left. That pays where activations are large and those
// weights are few.
#include <string.h>

#include "cost/estimate.h"
#include "passes/checkpoint/keep.h"
#include "search/fit/fit.h"

static const double worthwhile_gain = 1.02;
// Of the arena: how much it may grow, and how much may be added before what is spared comes off.
static const double max_growth = 1.1, max_added = 0.2;

// NULL unless all attention splits one dimension over all of tp.
static const Dim *attention_split(const Module *module) {
  const Dim *dim = NULL;
  for (int id = 0; id < module->nodes.count; id++) {
    const Node *node = module->nodes.items[id];
    if (node->op != OP_ATTENTION)
      continue;
    if (dim && dim != node->type->on[AXIS_TP].dim)
      return NULL;
    dim = node->type->on[AXIS_TP].dim;
  }
  return module->mesh.size[AXIS_TP_INNER] == 1 ? dim : NULL;
}

// On the average stage, for the whole copies and the whole gradient sums of the weights along
// `dim`.
static double added_bytes(const Module *module, const Dim *dim) {
  const Options *options = &module->options;
  double elements = 0;
  for (int id = 0; id < module->nodes.count; id++) {
    const Node *node = module->nodes.items[id];
    if (node->op == OP_PARAM && node->type->on[AXIS_TP].dim == dim)
      elements += (double)shape_elements(&node->type->shape);
  }
  int bytes = dtype_bytes(precision_dtype(options->precision)) + dtype_bytes(DTYPE_F32);
  return elements * bytes * (options->tp - 1) / options->tp / options->pp;
}

// NULL unless other names follow that one.
static const char *with_last(const char *list, const char *name, Arena *arena) {
  const char *framed = arena_printf(arena, ",%s", list);
  const char *place = strstr(framed, arena_printf(arena, ",%s,", name));
  if (!place)
    return NULL;
  int before = (int)(place - framed);
  return arena_printf(arena, "%.*s%s,%s", before, framed, place + 1 + strlen(name), name) + 1;
}

Module *with_whole_attention_weights(const Module *elaborated, const Module *plan, FILE *errors) {
  const Dim *dim = keeps_gathered_values(&plan->options) ? attention_split(plan) : NULL;
  const double peak = (double)fullest_rank_bytes(plan);
  if (!dim || added_bytes(plan, dim) > max_added * peak)
    return NULL;
  Arena scratch = {0};
  Options options = plan->options;
  options.shard[SHARD_TP] = with_last(options.shard[SHARD_TP], dim->name, &scratch);
  Module *local =
      options.shard[SHARD_TP] ? compile_draft(elaborated, &options, "training", errors) : NULL;
  Module *other = local ? compile_exactly(local, &local->options, NULL, NULL, errors) : NULL;
  module_free(local);
  arena_free(&scratch);
  if (other && plan_fits(other) && (double)fullest_rank_bytes(other) <= max_growth * peak &&
      predict_step(other).step_seconds * worthwhile_gain <= predict_step(plan).step_seconds)
    return other;
  module_free(other);
  return NULL;
}
