// Finds runs in which the same operations on the same shapes come round again and again, whatever
// they mean. One copy of the model has a few periods of every run, and each other copy has one
// more period of one run. The difference is what a period costs.
#include "search/shorten.h"

#include "support/table.h"

enum { MIN_PERIODS = 4, SMALLEST_SHARE = 16 };

// Places in the list of activations.
typedef struct {
  int start, period, count;
} Run;

static uint64_t signature(const Node *node) {
  int64_t facts[4 + 2 * MAX_RANK] = {node->op, node->type->format, node->operand_count,
                                     node->attr->attention.window};
  for (int i = 0; i < node->type->shape.rank; i++)
    facts[4 + i] = node->type->shape.dims[i]->id + 1;
  for (int i = 0; i < node->attr->over.rank; i++)
    facts[4 + MAX_RANK + i] = node->attr->over.dims[i]->id + 1;
  return hash_bytes(facts, sizeof facts) | 1;
}

// A signature of zero matches nothing.
static bool repeats(const uint64_t *signatures, int place, int period) {
  return signatures[place] && signatures[place] == signatures[place + period];
}

// The run that has the most to drop. Every run covers a multiple of its period, so only those
// places need a look.
static Run longest_run(const uint64_t *signatures, int length) {
  Run best = {0};
  for (int period = 1; period * MIN_PERIODS <= length; period++) {
    for (int place = 0; place + period < length; place += period) {
      int start = place, end = place;
      while (end + period < length && repeats(signatures, end, period))
        end++;
      while (end > place && start && repeats(signatures, start - 1, period))
        start--;
      int count = (end - start) / period + 1;
      if (count >= MIN_PERIODS && (count - 1) * period > (best.count - 1) * best.period)
        best = (Run){start, period, count};
      place = end / period * period;
    }
  }
  return best;
}

static int find_runs(const NodeList *activations, Run *runs, Arena *scratch) {
  uint64_t *signatures = ARENA_ARRAY(scratch, uint64_t, activations->count);
  for (int i = 0; i < activations->count; i++)
    signatures[i] = signature(activations->items[i]);
  for (int count = 0;; count++) {
    Run run = longest_run(signatures, activations->count);
    if (count == MAX_RUNS || run.count * run.period <= activations->count / SMALLEST_SHARE)
      return count;
    runs[count] = run;
    for (int i = 0; i < run.count * run.period; i++)
      signatures[run.start + i] = 0;
  }
}

static NodeList list_activations(const Module *module, Arena *scratch) {
  NodeList activations = {0};
  for (int i = 0; i < module->nodes.count; i++)
    if (node_has(module->nodes.items[i], module->batch) && module->nodes.items[i]->op != OP_INPUT)
      LIST_PUSH(scratch, activations, module->nodes.items[i]);
  return activations;
}

// By id: what the losses and metrics still depend on.
static bool *find_reported(const Module *module, Arena *scratch) {
  bool *reported = ARENA_ARRAY(scratch, bool, module->id_limit);
  for (int i = module->nodes.count - 1; i >= 0; i--) {
    const Node *node = module->nodes.items[i];
    reported[i] |= node->op == OP_REPORT;
    for (int j = 0; j < node->operand_count && reported[i]; j++)
      reported[node->operands[j]->id] = true;
  }
  return reported;
}

// Drops the parameters that only the dropped periods used, and all that follows from them.
static void drop_orphans(Module *module, const bool *was_reported, Arena *scratch) {
  const bool *reported = find_reported(module, scratch);
  bool *dropped = ARENA_ARRAY(scratch, bool, module->id_limit);
  Table orphans = {.arena = scratch};
  NodeList nodes = module_take_nodes(module);
  for (int i = 0; i < nodes.count; i++) {
    Node *node = nodes.items[i];
    if (node->op == OP_PARAM && was_reported[i] && !reported[i])
      table_put(&orphans, node->attr->label, node);
    const char *owner = node->op == OP_PARAM ? node->attr->label : node->attr->stored.owner;
    dropped[i] = owner && table_get(&orphans, owner);
    for (int j = 0; j < node->operand_count; j++)
      dropped[i] |= dropped[node->operands[j]->id];
    if (!dropped[i])
      module_append(module, node);
  }
  module_finish(module);
}

// Whatever reads a dropped period reads the last one that stays.
static Module *short_copy(const Module *model, const Run *runs, int run_count, int periods,
                          int longer_run) {
  Arena scratch = {0};
  Module *module = module_clone(model);
  const bool *was_reported = find_reported(module, &scratch);
  NodeList activations = list_activations(module, &scratch);
  Node **replacement = ARENA_ARRAY(&scratch, Node *, module->id_limit);
  for (int r = 0; r < run_count; r++) {
    int kept = periods + (r == longer_run), period = runs[r].period;
    Node **run = &activations.items[runs[r].start];
    for (int i = kept * period; i < runs[r].count * period; i++)
      replacement[run[i]->id] = run[(kept - 1) * period + i % period];
  }
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    for (int j = 0; j < node->operand_count; j++)
      if (replacement[node->operands[j]->id])
        node->operands[j] = replacement[node->operands[j]->id];
  }
  drop_orphans(module, was_reported, &scratch);
  arena_free(&scratch);
  Module *compact = module_clone(module);
  module_free(module);
  return compact;
}

ShortModels shorten(const Module *model, int periods) {
  Arena scratch = {0};
  NodeList activations = list_activations(model, &scratch);
  Run runs[MAX_RUNS];
  int run_count = find_runs(&activations, runs, &scratch);
  ShortModels models = {.count = run_count + 1, .weights = {1}};
  for (int i = 0; i <= run_count; i++)
    models.modules[i] = short_copy(model, runs, run_count, periods, i - 1);
  for (int r = 0; r < run_count; r++) {
    models.weights[r + 1] = runs[r].count - periods;
    models.weights[0] -= runs[r].count - periods;
  }
  arena_free(&scratch);
  return models;
}
