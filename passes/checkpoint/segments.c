// Full recomputation, like torch.utils.checkpoint around each layer, with the boundaries found from
// the graph.
//
// A stage's forward pass is cut into segments, and the backward pass runs each of them again. The
// peak is then the boundaries of every microbatch in flight, and the inside of one segment. Segment
// sizes are tried from large to small, for the lowest such peak.
#include <math.h>

#include "ir/analysis.h"
#include "passes/checkpoint/keep.h"
#include "plan/timetable.h"

typedef struct {
  NodeList nodes;
  double *crossing; // at each gap
  double *saved;    // before each gap: the bytes that the backward pass reads
  int in_flight;
} Stage;

// The gap between nodes that the fewest bytes cross, among those that fill at least half of the
// budget.
static int segment_end(const Stage *stage, int start, double budget) {
  int best = 0;
  for (int gap = start + 1; gap < stage->nodes.count; gap++) {
    double bytes = stage->saved[gap] - stage->saved[start];
    if (bytes > budget && best)
      return best;
    if (bytes >= budget / 2 && stage->nodes.items[gap]->op != OP_ATTENTION_LSE &&
        (!best || stage->crossing[gap] <= stage->crossing[best]))
      best = gap;
  }
  return stage->nodes.count;
}

static double peak_bytes(const Stage *stage, double budget) {
  double boundaries = 0, largest = 0;
  for (int start = 0, end; start < stage->nodes.count; start = end) {
    end = segment_end(stage, start, budget);
    boundaries += stage->crossing[end];
    largest = fmax(largest, stage->saved[end] - stage->saved[start]);
  }
  return stage->in_flight * boundaries + largest;
}

static double best_budget(const Stage *stage) {
  double total = stage->saved[stage->nodes.count], best = total, minimum = peak_bytes(stage, total);
  for (int trial = 1; trial <= 32; trial++) {
    double budget = total * pow(0.8, trial), peak = peak_bytes(stage, budget);
    if (peak < minimum) {
      minimum = peak;
      best = budget;
    }
  }
  return best;
}

// `segment` is by id, and zero for the nodes of no segment so far.
static void keep_boundaries(const Stage *stage, int *segment, bool *kept) {
  double budget = best_budget(stage);
  for (int start = 0, end; start < stage->nodes.count; start = end) {
    end = segment_end(stage, start, budget);
    for (int i = start; i < end; i++) {
      const Node *node = stage->nodes.items[i];
      segment[node->id] = end;
      for (int j = 0; j < node->operand_count && node->op != OP_RECEIVE; j++) {
        int id = node->operands[j]->id;
        kept[id] |= segment[id] && segment[id] != end;
      }
    }
  }
}

// Ranking again, in a kernel that rounds differently, could pick other elements.
static bool cannot_be_repeated(const Node *node) {
  return node->op == OP_INPUT || node->op == OP_RECEIVE || node->op == OP_ACCUMULATE ||
         node->op == OP_TOP_K;
}

bool *keep_segment_boundaries(const Module *module, Arena *arena) {
  bool *kept = ARENA_ARRAY(arena, bool, module->id_limit);
  bool *read_backward = ARENA_ARRAY(arena, bool, module->id_limit);
  bool *rematerializable = find_rematerializable(module, arena);
  Stage *stages = ARENA_ARRAY(arena, Stage, module->options.pp);
  for (int i = 0; i < module->nodes.count; i++) {
    Node *node = module->nodes.items[i];
    kept[i] = cannot_be_repeated(node);
    if (node->region == REGION_FORWARD && !rematerializable[i])
      LIST_PUSH(arena, stages[node->stage].nodes, node);
    for (int j = 0; j < node->operand_count; j++)
      read_backward[node->operands[j]->id] |= node->region == REGION_BACKWARD;
  }
  int *segment = ARENA_ARRAY(arena, int, module->id_limit);
  for (int i = 0; i < module->options.pp; i++) {
    Stage *stage = &stages[i];
    stage->in_flight = microbatches_between(module, i, 0, PHASE_FORWARD, PHASE_BACKWARD);
    stage->crossing = bytes_crossing(module, &stage->nodes, arena);
    stage->saved = ARENA_ARRAY(arena, double, stage->nodes.count + 1);
    for (int j = 0; j < stage->nodes.count; j++) {
      const Node *node = stage->nodes.items[j];
      double bytes = read_backward[node->id] ? (double)type_bytes(&module->mesh, node->type) : 0;
      stage->saved[j + 1] = stage->saved[j] + bytes;
    }
    keep_boundaries(stage, segment, kept);
  }
  return kept;
}
