// Gives up kept values one by one, those first that cost the least time to make again for each byte
// that this frees. The boundaries of the segments always stay, so no recomputation reaches far.
#include <math.h>

#include "cost/cost.h"
#include "ir/analysis.h"
#include "passes/checkpoint/keep.h"

// The bar for a value's price rises by this factor from round to round.
static const double price_step = 1.25;
// `selective` gives up what takes less than this share of a stage's mean arithmetic for each byte.
static const double cheap_share = 0.5;

typedef enum { VALUE_UNUSED, VALUE_KEPT, VALUE_RECOMPUTED } Status;

typedef struct {
  const Module *module;
  Arena *arena;
  const bool *boundary;
  Status *status;
  int *visited, walk;        // by id: the number of the latest walk that came by
  NodeList recomputed, kept; // what the latest walk would add to each
} Shedder;

// What giving up one value would take, and gain.
typedef struct {
  double seconds, flops, freed;
  bool communicates;
} Offer;

static double bytes_of(const Shedder *shedder, const Node *node) {
  return (double)type_bytes(&shedder->module->mesh, node->type);
}

// A gathered value is larger than what it came from, and an elementwise one is seldom smaller.
static bool is_place_to_stop(const Node *node) {
  return !node_is_elementwise(node) && node->op != OP_ALL_GATHER;
}

// Walks back to what the backward pass has anyway. With `stops_early`, it keeps the nearest costly
// values instead of making those again too.
static Offer make_offer(Shedder *shedder, Node *value, bool stops_early) {
  Offer offer = {.freed = bytes_of(shedder, value)};
  offer.seconds = kernel_seconds(shedder->module, 0, 2 * offer.freed);
  shedder->walk++;
  shedder->recomputed.count = shedder->kept.count = 0;
  LIST_PUSH(shedder->arena, shedder->recomputed, value);
  for (int i = 0; i < shedder->recomputed.count; i++) {
    const Node *node = shedder->recomputed.items[i];
    offer.seconds += repetition_seconds(shedder->module, node);
    offer.flops += node_flops(&shedder->module->mesh, node);
    offer.communicates |= node_class(node) == CLASS_COLLECTIVE;
    for (int j = 0; j < node->operand_count; j++) {
      Node *operand = node->operands[j];
      if (operand->region != REGION_FORWARD || shedder->status[operand->id] != VALUE_UNUSED ||
          shedder->visited[operand->id] == shedder->walk)
        continue;
      shedder->visited[operand->id] = shedder->walk;
      bool stops = shedder->boundary[operand->id] || (stops_early && is_place_to_stop(operand));
      LIST_PUSH(shedder->arena, *(stops ? &shedder->kept : &shedder->recomputed), operand);
      offer.freed -= stops ? bytes_of(shedder, operand) : 0;
    }
  }
  return offer;
}

static void accept_offer(Shedder *shedder) {
  for (int i = 0; i < shedder->recomputed.count; i++)
    shedder->status[shedder->recomputed.items[i]->id] = VALUE_RECOMPUTED;
  for (int i = 0; i < shedder->kept.count; i++)
    shedder->status[shedder->kept.items[i]->id] = VALUE_KEPT;
}

static bool can_give_up(const Shedder *shedder, const Node *node) {
  return shedder->status[node->id] == VALUE_KEPT && !shedder->boundary[node->id];
}

static double kept_bytes(const Shedder *shedder, const NodeList *forward) {
  double bytes = 0;
  for (int i = 0; i < forward->count; i++)
    if (shedder->status[forward->items[i]->id] == VALUE_KEPT)
      bytes += bytes_of(shedder, forward->items[i]);
  return bytes;
}

static void shed_cheap_values(Shedder *shedder, const NodeList *forward) {
  double flops = 0;
  for (int i = 0; i < forward->count; i++)
    flops += node_flops(&shedder->module->mesh, forward->items[i]);
  double cheap = cheap_share * flops / fmax(kept_bytes(shedder, forward), 1);
  for (int i = 0; i < forward->count; i++) {
    Node *node = forward->items[i];
    // Statistics are small, and making them again takes another pass over a large value.
    for (int way = 0; way < 2 && can_give_up(shedder, node) && node_class(node) != CLASS_REDUCE;
         way++) {
      Offer offer = make_offer(shedder, node, way);
      if (offer.freed > 0 && offer.flops <= cheap * offer.freed && !offer.communicates)
        accept_offer(shedder);
    }
  }
}

// Earlier values go first at each price, since the backward pass has freed most by their turn.
static void shed_share(Shedder *shedder, const NodeList *forward, double share) {
  double wanted = share * kept_bytes(shedder, forward);
  for (double bar = 0, next_price = 0; wanted > 0 && isfinite(next_price);
       bar = next_price * price_step) {
    next_price = INFINITY;
    for (int i = 0; i < forward->count && wanted > 0; i++) {
      for (int way = 0; way < 2 && can_give_up(shedder, forward->items[i]); way++) {
        Offer offer = make_offer(shedder, forward->items[i], way);
        double price = offer.freed > 0 ? offer.seconds / offer.freed : INFINITY;
        next_price = fmin(next_price, price);
        if (price <= bar) {
          accept_offer(shedder);
          wanted -= offer.freed;
        }
      }
    }
  }
}

bool *keep_dear_values(const Module *module, Arena *arena) {
  Shedder shedder = {.module = module,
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
      shedder.status[node->operands[j]->id] = VALUE_KEPT;
  }
  for (int stage = 0; stage < options->pp; stage++) {
    if (options->recompute == RECOMPUTE_SELECTIVE)
      shed_cheap_values(&shedder, &forward[stage]);
    else if (options->shed[stage] < SHED_ALL)
      shed_share(&shedder, &forward[stage], (double)options->shed[stage] / SHED_ALL);
  }
  bool *kept = ARENA_ARRAY(arena, bool, module->id_limit);
  for (int i = 0; i < module->nodes.count; i++) {
    bool sheds_all = options->recompute == RECOMPUTE_AUTO &&
                     options->shed[module->nodes.items[i]->stage] == SHED_ALL;
    kept[i] = shedder.boundary[i] || (!sheds_all && shedder.status[i] == VALUE_KEPT);
  }
  return kept;
}
