#include "passes/shard/sample.h"

#include "ir/analysis.h"

// Forward nodes on each side of a new kind: a few layers, so that the cut ends count for little.
enum { REACH = 300 };

static bool is_first_of_its_kind(Table *kinds, Node *node) {
  int key[2 + MAX_RANK] = {node->op, node->source.line};
  for (int i = 0; i < node->type->shape.rank; i++)
    key[2 + i] = node->type->shape.dims[i]->id + 1;
  void **seen = table_slot(kinds, key, sizeof key);
  bool is_first = !*seen;
  *seen = node;
  return is_first;
}

static void sample_forward(const Module *module, bool *sampled, Arena *arena) {
  NodeList forward = {0};
  for (int i = 0; i < module->nodes.count; i++)
    if (module->nodes.items[i]->region == REGION_FORWARD)
      LIST_PUSH(arena, forward, module->nodes.items[i]);
  Table kinds = {.arena = arena};
  for (int i = 0, next = 0; i < forward.count; i++) {
    if (!is_first_of_its_kind(&kinds, forward.items[i]))
      continue;
    for (next = next > i - REACH ? next : i - REACH; next <= i + REACH && next < forward.count;
         next++)
      sampled[forward.items[next]->id] = true;
  }
}

bool *sample_body(const Module *module, Arena *arena) {
  bool *sampled = ARENA_ARRAY(arena, bool, module->id_limit);
  const bool *ambient = find_ambient(module, arena);
  sample_forward(module, sampled, arena);
  // A backward node goes with the forward value that the backward pass read last.
  bool follows_sample = true;
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    for (int j = 0; j < node->operand_count; j++) {
      const Node *operand = node->operands[j];
      if (node->region == REGION_BACKWARD && operand->region == REGION_FORWARD &&
          !ambient[operand->id])
        follows_sample = sampled[operand->id];
      sampled[i] |= !node_in_body(node) && node_in_body(operand) && sampled[operand->id];
    }
    sampled[i] |= node->region == REGION_BACKWARD && follows_sample;
    for (int j = 0; j < node->operand_count && node_in_body(node) && sampled[i]; j++)
      sampled[node->operands[j]->id] |= !node_in_body(node->operands[j]);
  }
  return sampled;
}
