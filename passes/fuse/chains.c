// Reorders a sum of matmuls so that those with a short k, such as a LoRA adapter's, come first:
//
//   (x w1 + x w2) + t b    becomes    (t b + x w1) + x w2
//
// Each matmul then adds the sum so far (see sums.c). A short one waits for memory, so it is better
// off with nothing to read, while a long one hides the reading. Small terms also reach the sum
// before that is rounded. Other terms keep their place: a residual stream would swallow them.
#include "cost/work.h"
#include "passes/fuse/concatenation.h"

enum { MAX_TERMS = 8, SHORTEST_LONG_SUM = 128 };

typedef struct {
  int term_count, add_count;
  Node *terms[MAX_TERMS], *adds[MAX_TERMS]; // the last addition gives the total
} Sum;

// False unless all terms are matmuls, which nothing else reads.
static bool collect_terms(const Merger *merger, Node *node, const Node *total, Sum *sum) {
  const Shape none = {0};
  if ((node->op != OP_DOT && node->op != OP_ADD) || sum->term_count == MAX_TERMS ||
      (node != total && merger->users[node->id].count != 1) || !are_near(merger, node, total) ||
      !parts_fit(node, &none, total, &none))
    return false;
  if (node->op == OP_DOT) {
    sum->terms[sum->term_count++] = node;
    return true;
  }
  if (!collect_terms(merger, node->operands[0], total, sum) ||
      !collect_terms(merger, node->operands[1], total, sum))
    return false;
  sum->adds[sum->add_count++] = node;
  return true;
}

static bool is_short(const Module *module, const Node *dot) {
  return matmul_size(&module->mesh, dot).k < SHORTEST_LONG_SUM;
}

// A matmul that waited for another could no longer hide a collective between the two.
static bool spans_communication(const Module *module, const Sum *sum, const Node *total) {
  int first = total->id;
  for (int i = 0; i < sum->term_count; i++)
    first = sum->terms[i]->id < first ? sum->terms[i]->id : first;
  for (int id = first; id < total->id; id++) {
    OpClass op_class = node_class(module->nodes.items[id]);
    if (op_class == CLASS_COLLECTIVE || op_class == CLASS_TRANSFER)
      return true;
  }
  return false;
}

// Returns whether there are terms of both kinds.
static bool sort_terms(const Module *module, Sum *sum) {
  const Sum old = *sum;
  int count = 0, short_count = 0;
  for (int wants_short = 1; wants_short >= 0; wants_short--) {
    short_count = count;
    for (int i = 0; i < old.term_count; i++)
      if (is_short(module, old.terms[i]) == wants_short)
        sum->terms[count++] = old.terms[i];
  }
  return short_count && short_count < count;
}

// All of the sum moves to the place of its total.
static void append_chain(Module *module, const Sum *sum) {
  module_append(module, sum->terms[0]);
  for (int i = 0; i < sum->add_count; i++) {
    sum->adds[i]->operands[0] = i ? sum->adds[i - 1] : sum->terms[0];
    sum->adds[i]->operands[1] = sum->terms[i + 1];
    module_append(module, sum->terms[i + 1]);
    module_append(module, sum->adds[i]);
  }
}

void chain_sums(Module *module, Arena *scratch) {
  const Merger merger = merger_start(module, scratch);
  const Sum **sums =
      ARENA_ARRAY(scratch, const Sum *, merger.old_count); // by the id of each node in one
  bool any = false;
  for (int id = merger.old_count - 1; id >= 0; id--) {
    Node *total = module->nodes.items[id];
    Sum sum = {0};
    if (total->op != OP_ADD || !node_in_body(total) || sums[id] ||
        !collect_terms(&merger, total, total, &sum) || sum.term_count < 3 ||
        !sort_terms(module, &sum) || spans_communication(module, &sum, total))
      continue;
    Sum *kept = ARENA_NEW(scratch, Sum);
    *kept = sum;
    for (int i = 0; i < sum.term_count; i++)
      sums[sum.terms[i]->id] = sums[sum.adds[i < sum.add_count ? i : 0]->id] = kept;
    any = true;
  }
  if (!any)
    return;
  NodeList nodes = module_take_nodes(module);
  for (int id = 0; id < nodes.count; id++) {
    if (!sums[id])
      module_append(module, nodes.items[id]);
    else if (nodes.items[id] == sums[id]->adds[sums[id]->add_count - 1])
      append_chain(module, sums[id]);
  }
  module_finish(module);
}
