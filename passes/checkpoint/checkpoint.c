// The `checkpoint` pass: activation checkpointing, or rematerialization. keep.h has the policies
// that choose what to keep.
//
//   forward:  h = dot(x, w); a = gelu(h)     h is kept, a is not
//   backward: a' = gelu(h); dw2 = dot(a', dy)
//
// The backward pass gets its own copy of each forward value that is not kept. A copy stands just
// before its first user, so it lives no longer than it must.
#include <stdlib.h>

#include "passes/checkpoint/keep.h"
#include "passes/passes.h"

typedef struct {
  Module *module;
  Arena *scratch;
  const bool *kept;
  const NodeList *users;
  Node **copy;      // by id
  NodeList missing; // what the node in hand needs, and has no copy yet
} Recomputation;

static void require(Recomputation *state, Node *node) {
  if (node->region != REGION_FORWARD || state->kept[node->id] || state->copy[node->id])
    return;
  state->copy[node->id] = node_copy(state->module, node);
  LIST_PUSH(state->scratch, state->missing, node);
}

static int compare_ids(const void *a, const void *b) {
  return (*(Node *const *)a)->id - (*(Node *const *)b)->id;
}

static void use_copies(const Recomputation *state, Node *node) {
  for (int i = 0; i < node->operand_count; i++)
    if (state->copy[node->operands[i]->id])
      node->operands[i] = state->copy[node->operands[i]->id];
}

static void recompute_for(Recomputation *state, Node *user) {
  NodeList *missing = &state->missing;
  missing->count = 0;
  for (int i = 0; i < user->operand_count; i++)
    require(state, user->operands[i]);
  for (int i = 0; i < missing->count; i++) {
    const Node *node = missing->items[i];
    for (int j = 0; j < node->operand_count; j++)
      require(state, node->operands[j]);
    // The statistics come out of the same kernel, and will be needed soon.
    const NodeList *siblings =
        node->op == OP_ATTENTION ? &state->users[node->operands[0]->id] : NULL;
    for (int j = 0; siblings && j < siblings->count; j++)
      if (siblings->items[j]->op == OP_ATTENTION_LSE &&
          siblings->items[j]->operands[1] == node->operands[1])
        require(state, siblings->items[j]);
  }
  if (missing->count)
    qsort(missing->items, (size_t)missing->count, sizeof(Node *), compare_ids);
  for (int i = 0; i < missing->count; i++) {
    Node *copy = state->copy[missing->items[i]->id];
    copy->region = REGION_BACKWARD;
    copy->recomputed = true;
    use_copies(state, copy);
    module_append(state->module, copy);
  }
  use_copies(state, user);
}

static void recompute_all_but(Module *module, bool *(*choose_kept)(const Module *, Arena *)) {
  Arena scratch = {0};
  Recomputation state = {.module = module,
                         .scratch = &scratch,
                         .kept = choose_kept(module, &scratch),
                         .users = module_users(module, &scratch),
                         .copy = ARENA_ARRAY(&scratch, Node *, module->id_limit)};
  NodeList nodes = module_take_nodes(module);
  for (int i = 0; i < nodes.count; i++) {
    if (nodes.items[i]->region == REGION_BACKWARD)
      recompute_for(&state, nodes.items[i]);
    module_append(module, nodes.items[i]);
  }
  arena_free(&scratch);
  module_finish(module);
}

// The forward pass's own gather of what this one gathers a second time, or NULL.
static Node *first_gather(const NodeList *users, const Node *node) {
  if (node->op != OP_ALL_GATHER || !node->recomputed)
    return NULL;
  const NodeList *siblings = &users[node->operands[0]->id];
  for (int i = 0; i < siblings->count; i++) {
    Node *other = siblings->items[i];
    if (other->op == OP_ALL_GATHER && other->region == REGION_FORWARD &&
        other->attr->axes == node->attr->axes)
      return other;
  }
  return NULL;
}

// Has the backward pass reuse the forward pass's all-gathers. One that is overlapped still slows
// the matmuls beside it.
static void keep_gathered_values(Module *module) {
  Arena scratch = {0};
  const NodeList *users = module_users(module, &scratch);
  for (int id = 0; id < module->nodes.count; id++) {
    Node *node = module->nodes.items[id];
    for (int i = 0; i < node->operand_count; i++) {
      Node *first = first_gather(users, node->operands[i]);
      node->operands[i] = first ? first : node->operands[i];
    }
  }
  arena_free(&scratch);
  module_finish(module);
}

bool keeps_gathered_values(const Options *options) {
  return options->overlap == OVERLAP_PAIRS && options->recompute == RECOMPUTE_NONE &&
         !options->compress && !(options->offload & 1U << OFFLOAD_ACTIVATIONS);
}

bool pass_checkpoint(Module *module, FILE *errors) {
  (void)errors;
  if (module->options.recompute == RECOMPUTE_AUTO && !module->options.remat_permille)
    module->options.recompute = RECOMPUTE_NONE; // the driver asks for more if this does not fit
  if (keeps_gathered_values(&module->options))
    keep_gathered_values(module);
  recompute_all_but(module, keep_costly_values);
  if (module->options.recompute == RECOMPUTE_FULL)
    recompute_all_but(module, keep_segment_boundaries);
  else if (module->options.recompute != RECOMPUTE_NONE)
    recompute_all_but(module, keep_expensive_values);
  return true;
}
