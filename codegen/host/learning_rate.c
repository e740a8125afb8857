// Finds where the learning rate runs out, so that the trainer can refuse steps that would learn
// nothing. The schedule is computed here on plain numbers, with NaN for whatever is not one.
#include <math.h>

#include "codegen/host/printer.h"
#include "ir/scalar.h"

// Half a cosine ends a rounding error above 0.
static const double min_rate = 1e-12;

typedef struct {
  NodeList nodes; // what the rate is computed from, with the rate last
  double *values; // by id
} Rate;

static Rate find_rate(const Module *module, Arena *arena) {
  Rate rate = {.values = ARENA_ARRAY(arena, double, module->id_limit)};
  bool *needed = ARENA_ARRAY(arena, bool, module->id_limit);
  for (int i = module->nodes.count - 1; i >= 0; i--) {
    const Node *node = module->nodes.items[i];
    bool reports_rate = node->op == OP_REPORT && node->attr->report == REPORT_LR;
    for (int j = 0; (reports_rate || needed[node->id]) && j < node->operand_count; j++)
      needed[node->operands[j]->id] = true;
  }
  for (int i = 0; i < module->nodes.count; i++)
    if (needed[module->nodes.items[i]->id])
      LIST_PUSH(arena, rate.nodes, module->nodes.items[i]);
  return rate;
}

static double compute(const Node *node, const double *values, int64_t step) {
  if (node->op == OP_CONST || node->op == OP_SCHEDULE_STEP)
    return node->op == OP_CONST ? node->attr->number : (double)step;
  if (node_class(node) != CLASS_POINTWISE)
    return NAN;
  double operands[3] = {0};
  for (int i = 0; i < node->operand_count; i++)
    if (isnan(operands[i] = values[node->operands[i]->id]) && (node->op != OP_SELECT || i == 0))
      return NAN;
  return scalar_apply(node->op, node->type->dtype, operands);
}

static bool has_run_out(const Rate *rate, int64_t step) {
  double value = NAN;
  for (int i = 0; i < rate->nodes.count; i++) {
    const Node *node = rate->nodes.items[i];
    value = rate->values[node->id] = compute(node, rate->values, step);
  }
  return value < min_rate;
}

int64_t schedule_end(HostPrinter *printer) {
  Rate rate = find_rate(printer->module, &printer->arena);
  int64_t last = printer->module->steps, beyond = INT32_MAX;
  if (!has_run_out(&rate, beyond))
    return 0;
  while (beyond - last > 1) {
    int64_t middle = (last + beyond) / 2;
    *(has_run_out(&rate, middle) ? &beyond : &last) = middle;
  }
  return last;
}
