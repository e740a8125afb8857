#include "passes/analysis.h"

#include "passes/autodiff/delay.h"

bool node_is_elementwise(const Node *node) {
  OpClass op_class = node_class(node);
  return (op_class == CLASS_GENERATOR || op_class == CLASS_POINTWISE || op_class == CLASS_MOVE) &&
         node->op != OP_MATERIALIZE && node->op != OP_GRADIENT;
}

bool *find_ambient(const Module *module, Arena *arena) {
  bool *ambient = ARENA_ARRAY(arena, bool, module->id_limit);
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    bool all = node_is_elementwise(node) || node->op == OP_CONST || node->op == OP_INPUT ||
               node->op == OP_STEP;
    for (int j = 0; j < node->operand_count; j++) {
      const Node *operand = node->operands[j];
      bool is_step_scalar =
          node_in_body(node) && operand->region == REGION_PROLOGUE && operand->type.shape.rank == 0;
      all &= ambient[operand->id] || is_step_scalar;
    }
    ambient[node->id] = all;
  }
  return ambient;
}

double *bytes_crossing(const Module *module, const NodeList *nodes, Arena *arena) {
  Arena scratch = {0};
  int *last_use = ARENA_ARRAY(&scratch, int, module->id_limit);
  for (int i = 0; i < nodes->count; i++)
    for (int j = 0; j < nodes->items[i]->operand_count; j++)
      last_use[nodes->items[i]->operands[j]->id] = i;
  double *crossing = ARENA_ARRAY(arena, double, nodes->count + 1);
  for (int i = 0; i < nodes->count; i++) {
    const Node *node = nodes->items[i];
    if (last_use[node->id] > i) {
      double bytes = (double)type_bytes(&module->mesh, &node->type);
      crossing[i + 1] += bytes;
      crossing[last_use[node->id] + 1] -= bytes;
    }
  }
  for (int i = 1; i <= nodes->count; i++)
    crossing[i] += crossing[i - 1];
  arena_free(&scratch);
  return crossing;
}

const bool *find_weights(const Module *module, Arena *arena) {
  bool *is_weight = ARENA_ARRAY(arena, bool, module->id_limit);
  for (int id = 0; id < module->nodes.count; id++) {
    const Node *node = module->nodes.items[id];
    is_weight[id] = node->op == OP_PARAM || (is_delay_state(node) && node->attr.stored.owner);
    for (int i = 0; (node->region == REGION_DERIVE || node->region == REGION_PROLOGUE) &&
                    i < node->operand_count;
         i++)
      is_weight[id] |= is_weight[node->operands[i]->id];
  }
  return is_weight;
}
