// Launches and bytes moved in the full-size examples, against what their arithmetic needs.
#include "ir/analysis.h"
#include "passes/compile.h"
#include "plan/plan.h"
#include "tests/fuse/harness.h"

// For statistics, gains, biases and tables of angles, none of which is as large as an activation.
static const double small_values = 1.02;

typedef struct {
  int launches, matmuls;
  double bytes; // of generated kernels
} Traffic;

typedef struct {
  Traffic phases[PHASE_KINDS];
  double parameters;
} Step;

static void add_task(Traffic *traffic, const Fused *fused, const Task *task, Arena *arena) {
  const Node *first = task->nodes.items[0];
  traffic->matmuls += first->op == OP_DOT;
  traffic->launches += (first->op == OP_DOT) + fused->set.launches.items[0][first->kernel].count;
  if (first->op == OP_DOT || node_class(first) == CLASS_ATTENTION)
    return;
  AccessList accesses = task_accesses(fused->module, fused->storage, task, arena);
  bool *is_read = ARENA_ARRAY(arena, bool, fused->module->id_limit);
  for (const Access *access = accesses.items; access < accesses.items + accesses.count; access++) {
    if (access->writes || !is_read[access->value->id]) {
      const Node *value =
          access->value->op == OP_UPDATE ? access->value->operands[0] : access->value;
      traffic->bytes += (double)type_bytes(&fused->module->mesh, value->type);
    }
    is_read[access->value->id] = true;
  }
}

static Step measure(const char *model, const char *defines) {
  Options options = default_options();
  options.recompute = RECOMPUTE_NONE;
  options.microbatch = 8;
  Fused fused = fuse_model(model, defines, options);
  assert_true(run_pass(find_pass("schedule", FORM_FUSED), fused.module, stderr));
  fused.set = kernels_generate(fused.module, fused.storage, &fused.arena);
  Step step = {0};
  for (Phase phase = 0; phase < PHASE_KINDS; phase++) {
    const TaskList *tasks = &fused.module->plan->stages[0].phases[phase];
    for (int i = 0; i < tasks->count; i++)
      if (tasks->items[i].kind == TASK_KERNEL)
        add_task(&step.phases[phase], &fused, &tasks->items[i], &fused.arena);
  }
  for (int id = 0; id < fused.module->nodes.count; id++) {
    const Node *node = fused.module->nodes.items[id];
    step.parameters +=
        node->op == OP_PARAM ? (double)type_elements(&fused.module->mesh, node->type) : 0;
    assert_false(node->region == REGION_PROLOGUE && dtype_is_half(node->type->dtype));
  }
  fused_free(&fused);
  return step;
}

typedef struct {
  const char *model;
  Traffic forward, backward; // of one layer
} Bounds;

static void assert_within(Traffic deep, Traffic shallow, int layers, Traffic bound) {
  assert_int_equal(deep.matmuls - shallow.matmuls, layers * bound.matmuls);
  assert_in_range(deep.launches - shallow.launches, 1, layers * (bound.matmuls + bound.launches));
  assert_in_range(deep.bytes - shallow.bytes, 1, layers * bound.bytes * small_values);
}

// A layer's traffic is the difference between two depths.
static void assert_bounds_hold(Bounds bounds) {
  Step shallow = measure(bounds.model, "layers=2 batch=16"),
       deep = measure(bounds.model, "layers=6 batch=16");
  assert_within(deep.phases[PHASE_FORWARD], shallow.phases[PHASE_FORWARD], 4, bounds.forward);
  assert_within(deep.phases[PHASE_BACKWARD], shallow.phases[PHASE_BACKWARD], 4, bounds.backward);

  // The norm reads each gradient. AdamW reads it, the weight and two moments, and writes those
  // three and the 16-bit copy.
  const double bytes_each = 4 + 4 * 4 + 3 * 4 + 2;
  Traffic more = deep.phases[PHASE_EPILOGUE], fewer = shallow.phases[PHASE_EPILOGUE];
  assert_int_equal(more.launches, fewer.launches);
  assert_in_range(more.launches, 1, 8);
  assert_in_range(more.bytes - fewer.bytes, 1,
                  (deep.parameters - shallow.parameters) * bytes_each * small_values);
}

// Forward, a norm reads the stream and the branch, and writes their sum and its result. Backward,
// it reads the stream and two gradients and writes one. It sums over the tokens in passing, which
// takes a second launch.
enum { NORMS = 2, NORM_FORWARD = 4, NORM_BACKWARD = 4, SUM_LAUNCHES = 2, ATTENTION_LAUNCHES = 1 };

static void a_gpt2_layer(void **state) {
  (void)state;
  const double stream = 8.0 * 1024 * 768 * 2, hidden = 4 * stream, qkv = 3 * stream;
  assert_bounds_hold((Bounds){
      "gpt2",
      // GELU adds its bias, and the product of q, k and v its own.
      .forward = {NORMS + 1 + ATTENTION_LAUNCHES, 4, NORMS * NORM_FORWARD * stream + 2 * hidden},
      // A branch's bias joins its norm's sums. That of GELU is summed in passing. Attention stacks
      // the gradients of q, k and v as it writes them, so their bias only reads those.
      .backward = {NORMS * SUM_LAUNCHES + 2 * SUM_LAUNCHES + ATTENTION_LAUNCHES, 2 * 4,
                   NORMS * NORM_BACKWARD * stream + 3 * hidden + qkv}});
}

static void a_llama_layer(void **state) {
  (void)state;
  const double column = 8.0 * 2048 * 2, stream = 576 * column, hidden = 1536 * column;
  const double qkv = (9 + 3 + 3) * 64 * column;
  assert_bounds_hold((Bounds){"llama",
                              // One pass each rotates q, rotates k, and copies v; another gates.
                              .forward = {NORMS + 3 + 1 + ATTENTION_LAUNCHES, 4,
                                          NORMS * NORM_FORWARD * stream + 2 * qkv + 3 * hidden},
                              // The gradients of k and v have one shape, and share a launch.
                              .backward = {NORMS * SUM_LAUNCHES + 2 + 1 + ATTENTION_LAUNCHES, 2 * 4,
                                           NORMS * NORM_BACKWARD * stream + 2 * qkv + 5 * hidden}});
}

// The logits come a window at a time. One kernel reads each, and writes its gradient.
static void softmax_loss_and_gradient_take_one_pass(void **state) {
  (void)state;
  for (int i = 0; i < 2; i++) {
    Options options = default_options();
    options.microbatch = 8;
    Fused fused = fuse_model(i ? "llama" : "gpt2", "layers=1 batch=16", options);
    const Module *module = fused.module;
    const Dim *vocab = module_find_dim(module, "vocab");
    int tiles = 0, passes = 0, stored = 0, kernel = 0;
    for (int id = 0; id < module->nodes.count; id++) {
      const Node *node = module->nodes.items[id];
      if (!node_has(node, vocab) || !node_has(node, module->batch))
        continue;
      tiles += node->op == OP_DOT;
      passes += node->op != OP_DOT && node->kernel != kernel;
      stored += node->op != OP_DOT && fused.storage[id].owner;
      kernel = node->kernel;
    }
    assert_true(tiles > 1);
    assert_int_equal(passes, tiles);
    assert_int_equal(stored, tiles);
    fused_free(&fused);
  }
}

static int count_matmuls(const Module *module) {
  int count = 0;
  for (int id = 0; id < module->nodes.count; id++)
    count += module->nodes.items[id]->op == OP_DOT;
  return count;
}

static void matmuls_fuse_under_other_layouts(void **state) {
  (void)state;
  enum { LAYER = 3 * 4, LOGITS = 3, GRADIENTS_APART = 7 - 4 };
  for (int layout = 0; layout < 5; layout++) {
    Options options = default_options();
    options.recompute = RECOMPUTE_NONE;
    options.tp = layout == 0 ? 2 : 1;
    options.cp = layout == 1 ? 2 : 1;
    options.dp = layout > 1 ? 2 : 1;
    options.zero = layout > 1 ? layout - 2 : options.zero;
    options.shard[SHARD_TP] = layout ? NULL : "kv_heads,hidden,vocab,seq";
    Fused fused = fuse_model(
        "llama", "layers=2 vocab=300 seq=32 embed=48 hidden=96 kv_heads=2 freq=4 batch=4", options);
    const bool scatters = options.zero && options.dp * options.cp > 1;
    assert_int_equal(count_matmuls(fused.module),
                     2 * (LAYER + (scatters ? GRADIENTS_APART : 0)) + LOGITS);
    fused_free(&fused);
  }
}

static Fused fuse_with_zero(const char *model, int zero) {
  Options options = default_options();
  options.recompute = RECOMPUTE_NONE;
  options.microbatch = 1;
  options.dp = 8;
  options.zero = zero;
  return fuse_model(model, "layers=2 batch=16", options);
}

// Neither model has a multiple of eight heads, so ZeRO splits some matrices by their columns.
static void under_zero_no_action_copies_a_weight_or_its_gradient(void **state) {
  (void)state;
  for (int i = 0; i < 2 * ZERO_PARAMETERS; i++) {
    const int zero = ZERO_STATE + i / 2;
    Fused fused = fuse_with_zero(i % 2 ? "llama" : "gpt2", zero);
    const Module *module = fused.module;
    for (int id = 0; id < module->nodes.count; id++) {
      const Node *node = module->nodes.items[id];
      if (!node_in_body(node) || node_has(node, module->batch) || node->type->shape.rank < 2)
        continue;
      assert_int_not_equal(node->op, OP_COPY);
      const Node *from = node->op == OP_ACCUMULATE ? node->operands[0] : NULL;
      if (from && from->op == OP_DOT)
        assert_int_equal(from->kernel, node->kernel);
      if (from && from->op == OP_REDUCE_SCATTER)
        assert_true(shape_same_order(&from->type->shape, &node->type->shape));
    }
    fused_free(&fused);
  }
}

static void a_tied_table_is_gathered_once_in_16_bits(void **state) {
  (void)state;
  for (int zero = ZERO_STATE; zero <= ZERO_PARAMETERS; zero++) {
    Fused fused = fuse_with_zero("gpt2", zero);
    int gathers = 0;
    for (int id = 0; id < fused.module->nodes.count; id++) {
      const Node *node = fused.module->nodes.items[id];
      if (node->op == OP_ALL_GATHER && node_has(node, module_find_dim(fused.module, "vocab"))) {
        assert_int_equal(node->type->dtype, DTYPE_BF16);
        gathers++;
      }
    }
    // Stage 3 gathers it for the logits and their gradient, and the lookup's rows travel alone.
    assert_int_equal(gathers, 1);
    fused_free(&fused);
  }
}

static void zero_3_moves_the_head_once_and_the_embedding_never(void **state) {
  (void)state;
  Options options = default_options();
  options.recompute = RECOMPUTE_NONE;
  options.microbatch = 1;
  options.dp = 8;
  options.zero = ZERO_PARAMETERS;
  Fused fused = fuse_model("llama",
                           "layers=2 embed=4096 hidden=14336 kv_heads=8 group=4 freq=64 "
                           "vocab=128256 tied=false seq=8192 batch=16",
                           options);
  const Module *module = fused.module;
  const Dim *vocab = module_find_dim(module, "vocab"), *embed = module_find_dim(module, "embed");
  int gathers = 0, scatters = 0, exchanges = 0;
  for (int id = 0; id < module->nodes.count; id++) {
    const Node *node = module->nodes.items[id];
    gathers += node->op == OP_ALL_GATHER && node_has(node, vocab);
    scatters += node->op == OP_REDUCE_SCATTER && node_has(node, vocab);
    exchanges += node->op == OP_ALL_TO_ALL;
    if (node->op == OP_ALL_GATHER && node_has(node, vocab))
      assert_int_equal(node->region, REGION_FORWARD); // where it has matmuls to hide behind
    if (node->op == OP_SCATTER_ADD)
      assert_int_equal(type_elements(&module->mesh, node->type), 128256 * 4096 / 8);
    if (node_has(node, module->batch) && node_has(node, embed)) // nothing is transposed for that
      assert_ptr_equal(node->type->shape.dims[node->type->shape.rank - 1], embed);
  }
  assert_int_equal(gathers, 1);
  assert_int_equal(scatters, 1);
  assert_int_equal(exchanges, 2);
  fused_free(&fused);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_gpt2_layer),
      cmocka_unit_test(a_llama_layer),
      cmocka_unit_test(softmax_loss_and_gradient_take_one_pass),
      cmocka_unit_test(matmuls_fuse_under_other_layouts),
      cmocka_unit_test(under_zero_no_action_copies_a_weight_or_its_gradient),
      cmocka_unit_test(a_tied_table_is_gathered_once_in_16_bits),
      cmocka_unit_test(zero_3_moves_the_head_once_and_the_embedding_never),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
