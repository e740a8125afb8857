// Picks the iterations of the model's loops that stand for the rest. Of 96 equal layers, the search
// for a layout sees the first three and the last three. A layer that differs is kept too.
#include "passes/shard/sample.h"

// Iterations on each side of one that is needed, so that the cut ends count for little.
enum { REACH = 2 };

static bool is_first_of_its_kind(Table *kinds, Node *node) {
  // Types are interned, so equal ones have one address.
  uintptr_t key[] = {node->op, (uintptr_t)node->source.line, (uintptr_t)node->type};
  void **seen = table_slot(kinds, key, sizeof key);
  bool is_first = !*seen;
  *seen = node;
  return is_first;
}

// The set of pairs (loop, iteration) that are near a new kind of node, or the end of a loop.
static Table choose_iterations(const Module *module, Arena *arena) {
  Table kinds = {.arena = arena}, chosen = {.arena = arena};
  Source previous = {0};
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    if (node->region != REGION_FORWARD || node_class(node) == CLASS_TRANSFER)
      continue;
    if (is_first_of_its_kind(&kinds, node)) {
      Source near = node->source.loop ? node->source : previous;
      for (int j = near.iteration - REACH; j <= near.iteration + REACH; j++)
        *table_slot(&chosen, (int[]){near.loop, j}, 2 * sizeof(int)) = node;
    }
    previous = node->source.loop ? node->source : previous;
  }
  return chosen;
}

bool *sample_body(const Module *module, Arena *arena) {
  bool *sampled = ARENA_ARRAY(arena, bool, module->id_limit);
  Table chosen = choose_iterations(module, arena);
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    int key[] = {node->source.loop, node->source.iteration};
    sampled[i] = node_in_body(node) && (!key[0] || table_find(&chosen, key, sizeof key));
    for (int j = 0; j < node->operand_count; j++) {
      const Node *operand = node->operands[j];
      if (node_in_body(node) && !node_in_body(operand))
        sampled[operand->id] |= sampled[i];
      if (!node_in_body(node) && node_in_body(operand))
        sampled[i] |= sampled[operand->id];
    }
  }
  return sampled;
}
