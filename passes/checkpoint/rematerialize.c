// Selective recomputation, for --recompute selective and auto. Starting from all that the backward
// pass reads, it greedily rematerializes values, those first with the lowest price: the time to
// compute one again for each byte that this frees. The segments' boundaries (segments.c) are always
// kept, so no recomputation reaches far.
#include <math.h>

#include "cost/cost.h"
#include "ir/analysis.h"
#include "passes/checkpoint/keep.h"

// The bar for a value's price rises by this factor from round to round.
static const double price_step = 1.25;
// `selective` rematerializes what takes less than this share of a stage's mean arithmetic for each
// byte.
static const double cheap_share = 0.5;

typedef enum { VALUE_UNUSED, VALUE_KEPT, VALUE_RECOMPUTED } Status;

typedef struct {
  const Module *module;
  Arena *arena;
  const bool *boundary;
  Status *status;
  int *visited, walk;        // by id: the number of the latest walk that came by
  NodeList recomputed, kept; // what the latest walk would add to each
} Rematerializer;

// What rematerializing one value would cost, and the bytes that it would free.
typedef struct {
  double seconds, flops, freed;
  bool communicates;
} Offer;

static double bytes_of(const Rematerializer *remat, const Node *node) {
  return (double)type_bytes(&remat->module->mesh, node->type);
}

// A gathered value is larger than what it came from, and an elementwise one is seldom smaller.
static bool is_place_to_stop(const Node *node) {
  return !node_is_elementwise(node) && node->op != OP_ALL_GATHER;
}

// Prices a value by walking back to what the backward pass has anyway. With `stops_early`, it keeps
// the nearest costly values instead of making those again too.
static Offer make_offer(Rematerializer *remat, Node *value, bool stops_early) {
  Offer offer = {.freed = bytes_of(remat, value)};
  offer.seconds = kernel_seconds(remat->module, 0, 2 * offer.freed);
  remat->walk++;
  remat->recomputed.count = remat->kept.count = 0;
  LIST_PUSH(remat->arena, remat->recomputed, value);
  for (int i = 0; i < remat->recomputed.count; i++) {
    const Node *node = remat->recomputed.items[i];
    offer.seconds += repetition_seconds(remat->module, node);
    offer.flops += node_flops(&remat->module->mesh, node);
    offer.communicates |= node_class(node) == CLASS_COLLECTIVE;
    for (int j = 0; j < node->operand_count; j++) {
      Node *operand = node->operands[j];
      if (operand->region != REGION_FORWARD || remat->status[operand->id] != VALUE_UNUSED ||
          remat->visited[operand->id] == remat->walk)
        continue;
      remat->visited[operand->id] = remat->walk;
      bool stops = remat->boundary[operand->id] || (stops_early && is_place_to_stop(operand));
      LIST_PUSH(remat->arena, *(stops ? &remat->kept : &remat->recomputed), operand);
      offer.freed -= stops ? bytes_of(remat, operand) : 0;
    }
  }
  return offer;
}

static void accept_offer(Rematerializer *remat) {
  for (int i = 0; i < remat->recomputed.count; i++)
    remat->status[remat->recomputed.items[i]->id] = VALUE_RECOMPUTED;
  for (int i = 0; i < remat->kept.count; i++)
    remat->status[remat->kept.items[i]->id] = VALUE_KEPT;
}

static bool can_rematerialize(const Rematerializer *remat, const Node *node) {
  return remat->status[node->id] == VALUE_KEPT && !remat->boundary[node->id];
}

static double kept_bytes(const Rematerializer *remat, const NodeList *forward) {
  double bytes = 0;
  for (int i = 0; i < forward->count; i++)
    if (remat->status[forward->items[i]->id] == VALUE_KEPT)
      bytes += bytes_of(remat, forward->items[i]);
  return bytes;
}

static void rematerialize_cheap_values(Rematerializer *remat, const NodeList *forward) {
  double flops = 0;
  for (int i = 0; i < forward->count; i++)
    flops += node_flops(&remat->module->mesh, forward->items[i]);
  double cheap = cheap_share * flops / fmax(kept_bytes(remat, forward), 1);
  for (int i = 0; i < forward->count; i++) {
    Node *node = forward->items[i];
    // Statistics are small, and making them again takes another pass over a large value.
    for (int way = 0; way < 2 && can_rematerialize(remat, node) && node_class(node) != CLASS_REDUCE;
         way++) {
      Offer offer = make_offer(remat, node, way);
      if (offer.freed > 0 && offer.flops <= cheap * offer.freed && !offer.communicates)
        accept_offer(remat);
    }
  }
}

// Earlier values go first at each price, since the backward pass has freed most by the time that it
// needs them.
static void rematerialize_share(Rematerializer *remat, const NodeList *forward, double share) {
  double wanted = share * kept_bytes(remat, forward);
  for (double bar = 0, next_price = 0; wanted > 0 && isfinite(next_price);
       bar = next_price * price_step) {
    next_price = INFINITY;
    for (int i = 0; i < forward->count && wanted > 0; i++) {
      for (int way = 0; way < 2 && can_rematerialize(remat, forward->items[i]); way++) {
        Offer offer = make_offer(remat, forward->items[i], way);
        double price = offer.freed > 0 ? offer.seconds / offer.freed : INFINITY;
        next_price = fmin(next_price, price);
        if (price <= bar) {
          accept_offer(remat);
          wanted -= offer.freed;
        }
      }
    }
  }
}

bool *keep_expensive_values(const Module *module, Arena *arena) {
  Rematerializer remat = {.module = module,
                          .arena = arena,
                          .boundary = keep_segment_boundaries(module, arena),
                          .status = ARENA_ARRAY(arena, Status, module->id_limit),
                          .visited = ARENA_ARRAY(arena, int, module->id_limit)};
  const Options *options = &module->options;
  NodeList *forward = ARENA_ARRAY(arena, NodeList, options->pp);
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    if (node->region == REGION_FORWARD)
      LIST_PUSH(arena, forward[node->stage], node);
    for (int j = 0; j < node->operand_count && node->region == REGION_BACKWARD; j++)
      remat.status[node->operands[j]->id] = VALUE_KEPT;
  }
  for (int stage = 0; stage < options->pp; stage++) {
    if (options->recompute == RECOMPUTE_SELECTIVE)
      rematerialize_cheap_values(&remat, &forward[stage]);
    else if (options->remat_permille[stage] < REMAT_ALL)
      rematerialize_share(&remat, &forward[stage],
                          (double)options->remat_permille[stage] / REMAT_ALL);
  }
  bool *kept = ARENA_ARRAY(arena, bool, module->id_limit);
  for (int i = 0; i < module->nodes.count; i++) {
    bool rematerializes_all = options->recompute == RECOMPUTE_AUTO &&
                              options->remat_permille[module->nodes.items[i]->stage] == REMAT_ALL;
    kept[i] = remat.boundary[i] || (!rematerializes_all && remat.status[i] == VALUE_KEPT);
  }
  return kept;
}
