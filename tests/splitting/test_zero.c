#include "tests/splitting/support.h"

#include <math.h>

#include "cost/estimate.h"
#include "search/fit/fit.h"
#include "tests/splitting/models.h"

typedef struct {
  double parameters, state;
  MemoryUse use;
  bool fits;
} Footprint;

// A Llama with 32,000 words, whose width is 128 times its number of layers.
static Footprint footprint(int layers, int dp, int zero) {
  Arena arena = {0};
  Options options = ranks(dp, 1, 1);
  options.precision = PRECISION_BF16;
  options.recompute = RECOMPUTE_FULL;
  options.microbatch = 1;
  options.zero = zero;
  const char *sizes = arena_printf(&arena,
                                   "layers=%d vocab=32000 seq=2048 embed=%d hidden=%d kv_heads=%d "
                                   "group=1 freq=64 tied=false batch=%d",
                                   layers, 128 * layers, 344 * layers, layers, 2 * dp);
  Module *model = elaborate("llama.dsl", sizes, options);
  Module *module = compile_exactly(model, &options, NULL, NULL, stderr);
  assert_non_null(module);
  Footprint result = {.use = fullest_rank_memory(module), .fits = plan_fits(module)};
  result.state = (double)(result.use.parameters + result.use.gradients + result.use.optimizer);
  for (int i = 0; i < model->nodes.count; i++)
    if (model->nodes.items[i]->op == OP_PARAM)
      result.parameters += (double)shape_elements(&model->nodes.items[i]->type->shape);
  module_free(module);
  module_free(model);
  arena_free(&arena);
  return result;
}

static void seven_ranks_hold_about_seven_times_the_largest_model_of_one(void **state) {
  (void)state;
  Footprint largest = footprint(27, 1, ZERO_NONE);
  assert_true(largest.fits);
  assert_false(footprint(28, 1, ZERO_NONE).fits);
  Footprint split = footprint(52, 7, ZERO_PARAMETERS);
  assert_true(split.fits);
  assert_true(split.parameters >= 6.8 * largest.parameters);
  double whole = largest.state / largest.parameters * split.parameters;
  assert_true(fabs(split.state / (whole / 7) - 1) <= 0.05);
}

// Table 1 of Rajbhandari et al. 2020, "ZeRO", in GB for 7.5 billion parameters. It counts 2 bytes
// for a gradient, where mlc takes 4.
static void model_state_agrees_with_the_paper(void **state) {
  (void)state;
  static const struct {
    int dp;
    double gigabytes[3];
  } table[] = {{4, {52.5, 41.3, 30}}, {64, {31.4, 16.6, 1.88}}};
  for (int row = 0; row < COUNT_OF(table); row++) {
    for (int zero = ZERO_STATE; zero <= ZERO_PARAMETERS; zero++) {
      Footprint found = footprint(32, table[row].dp, zero);
      double wider = 2.0 / (zero == ZERO_STATE ? 1 : table[row].dp);
      double expected = (table[row].gigabytes[zero - 1] / 7.5 + wider) * found.parameters;
      if (!(fabs(found.state / expected - 1) <= 0.03))
        fail_msg("dp %d, ZeRO %d: %g bytes, and not %g", table[row].dp, zero, found.state,
                 expected);
    }
  }
}

static int count_weight_collectives(const Module *module, Op op, Region region) {
  int count = 0;
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    count += node->op == op && node->region == region && node->type->shape.rank > 1;
  }
  return count;
}

static void each_stage_moves_a_collective_into_the_actions(void **state) {
  (void)state;
  enum { MATRICES = 2 * 7 + 2 };
  for (int zero = ZERO_STATE; zero <= ZERO_PARAMETERS; zero++) {
    Options options = ranks(4, 1, 1);
    options.zero = zero;
    options.microbatch = 1;
    Module *module = lower("llama.dsl", "layers=2 vocab=512 tied=false", options, NULL);
    Region gathers = zero == ZERO_PARAMETERS ? REGION_FORWARD : REGION_PROLOGUE;
    Region scatters = zero == ZERO_STATE ? REGION_EPILOGUE : REGION_BACKWARD;
    assert_int_equal(count_weight_collectives(module, OP_ALL_GATHER, gathers), MATRICES);
    assert_int_equal(count_weight_collectives(module, OP_REDUCE_SCATTER, scatters), MATRICES);
    // The table of embeddings takes no part in its own gradient.
    assert_int_equal(count_weight_collectives(module, OP_ALL_GATHER, REGION_BACKWARD),
                     zero == ZERO_PARAMETERS ? MATRICES - 1 : 0);
    assert_int_equal(count_nodes(module, OP_ALL_GATHER, REGION_EPILOGUE), 0);
    module_free(module);
  }
}

static void tied_weights_and_factored_state_keep_their_numbers(void **state) {
  (void)state;
  static const char sizes[] = SMALL_LLAMA "tied=true optimizer=adafactor()";
  for (int zero = ZERO_STATE; zero <= ZERO_PARAMETERS; zero++) {
    Options options = ranks(3, 1, 2);
    options.zero = zero;
    Module *module = lower("llama.dsl", sizes, options, NULL);
    for (int stage = 0; stage < 2; stage++)
      assert_int_equal(
          find_parameter(module, "model.embed_tokens.weight", stage)->type->on[AXIS_DP].kind,
          PLACE_SPLIT);
    assert_same_numbers(module, "llama.dsl", sizes);
    module_free(module);
  }
}

static Module *in_16_bits(const char *model, const char *sizes, Options options) {
  options.precision = PRECISION_BF16;
  return lower(model, sizes, options, NULL);
}

static void assert_padding(const Module *module, const char *name, int64_t padded,
                           int64_t overhang) {
  assert_int_equal(module_find_dim(module, name)->padded, padded);
  assert_int_equal(module_find_dim(module, name)->overhang, overhang);
}

static void only_the_shares_are_padded(void **state) {
  (void)state;
  Options options = ranks(7, 1, 1);
  options.zero = ZERO_PARAMETERS;
  Module *module = in_16_bits("llama.dsl", "layers=1", options);
  assert_padding(module, "embed", 576, 5);
  assert_padding(module, "hidden", 1536, 4);
  const Dim *embed = module_find_dim(module, "embed");
  const Node *down = find_parameter(module, "model.layers.0.mlp.down_proj.weight", 0);
  assert_int_equal(type_extent(&module->mesh, down->type, embed), 83);
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    if (node_is_heavy(node) && node_has(node, embed))
      assert_int_equal(type_extent(&module->mesh, node->type, embed), 576);
    assert_false(node->op == OP_SELECT && node->region == REGION_PROLOGUE && node_has(node, embed));
  }
  module_free(module);

  module = in_16_bits("llama.dsl", "layers=1 optimizer=muon()", options);
  assert_padding(module, "embed", 576, 7 * 88 - 576); // for the optimizer's own matmuls
  module_free(module);

  options = ranks(5, 1, 1);
  options.zero = ZERO_STATE;
  module = in_16_bits("gpt2.dsl", "layers=1", options);
  for (int i = 1; i < module->dims.count; i++) {
    const Dim *dim = module->dims.items[i];
    assert_int_equal(dim->padded, dim->size == 50257 ? 50304 : dim->size);
  }
  module_free(module);
}

// The interpreter leaves NaN in the overhang. These optimizers reduce along it.
static void an_overhang_enters_no_sum(void **state) {
  (void)state;
  static const char *const optimizers[] = {"adafactor()", "muon()", "sm3()"};
  for (int zero = ZERO_STATE; zero <= ZERO_PARAMETERS; zero++) {
    Arena arena = {0};
    const char *sizes = arena_printf(&arena, SMALL_LLAMA "optimizer=%s", optimizers[zero - 1]);
    Options options = ranks(3, 1, 1);
    options.cp = zero == ZERO_GRADIENTS ? 2 : 1;
    options.zero = zero;
    Module *module = lower("llama.dsl", sizes, options, NULL);
    assert_padding(module, "embed", 10, 2);
    assert_same_numbers(module, "llama.dsl", sizes);
    module_free(module);
    arena_free(&arena);
  }
}

// A tied table is split by its rows, with an overhang, and one that is only looked up by its
// columns.
static void lookups_in_shares_keep_their_numbers(void **state) {
  (void)state;
  for (int i = 0; i < 4; i++) {
    const bool tied = i % 2;
    const char *sizes = tied ? SMALL_LLAMA "vocab=200 embed=12 batch=5 tied=true"
                             : SMALL_LLAMA "vocab=200 embed=12 batch=5 tied=false";
    Options options = i < 2 ? ranks(3, 1, 1) : ranks(3, 2, 2);
    options.shard[SHARD_TP] = i < 2 ? NULL : "kv_heads,hidden,vocab,seq";
    options.zero = ZERO_PARAMETERS;
    options.microbatch = 1;
    Module *module = lower("llama.dsl", sizes, options, NULL);
    const Dim *shared = module_find_dim(module, tied && i < 2 ? "vocab" : "embed");
    int on_shares = 0;
    for (int id = 0; id < module->nodes.count; id++) {
      const Node *node = module->nodes.items[id];
      on_shares += (node->op == OP_TAKE || node->op == OP_SCATTER_ADD) &&
                   node->type->on[AXIS_DP].dim == shared;
    }
    assert_int_equal(on_shares, 2);
    assert_same_numbers(module, "llama.dsl", sizes);
    module_free(module);
  }
}

static void other_padding_keeps_multiples_of_8(void **state) {
  (void)state;
  Options options = ranks(1, 3, 1);
  options.shard[SHARD_TP] = "heads,hidden,vocab,seq";
  Module *module = in_16_bits("gpt2.dsl", "layers=1 embed=128 heads=8", options);
  assert_padding(module, "hidden", 3L * 176, 0);
  assert_padding(module, "seq", 1032, 0);
  assert_padding(module, "vocab", 3L * 16768, 0);
  assert_padding(module, "heads", 9, 0); // each is aligned already
  module_free(module);

  options.shard[SHARD_TP] = "head";
  module = in_16_bits("gpt2.dsl", "layers=1", options);
  assert_padding(module, "head", 72, 0);
  module_free(module);

  options = ranks(1, 1, 1);
  options.cp = 5;
  module = in_16_bits("gpt2.dsl", "layers=1 trainable=\"*ln_*\"", options);
  assert_padding(module, "seq", 5L * 208, 0);
  assert_padding(module, "vocab", 50304, 0);
  module_free(module);

  options.cp = 1;
  options.ep = 3;
  module = in_16_bits("moe.dsl", "layers=1 experts=8", options);
  assert_padding(module, "experts", 9, 0); // 24 would leave all the real ones to the first rank
  module_free(module);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(seven_ranks_hold_about_seven_times_the_largest_model_of_one),
      cmocka_unit_test(model_state_agrees_with_the_paper),
      cmocka_unit_test(each_stage_moves_a_collective_into_the_actions),
      cmocka_unit_test(tied_weights_and_factored_state_keep_their_numbers),
      cmocka_unit_test(only_the_shares_are_padded),
      cmocka_unit_test(an_overhang_enters_no_sum),
      cmocka_unit_test(lookups_in_shares_keep_their_numbers),
      cmocka_unit_test(other_padding_keeps_multiples_of_8),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
