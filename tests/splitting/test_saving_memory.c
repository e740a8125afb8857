// `chunk` and `checkpoint`.
#include "tests/splitting/models.h"
#include "tests/splitting/support.h"

static int64_t largest_with_batch(const Module *module) {
  int64_t largest = 0;
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    if (node->op == OP_DOT && node_has(node, module->batch) &&
        type_bytes(&module->mesh, node->type) > largest)
      largest = type_bytes(&module->mesh, node->type);
  }
  return largest;
}

static void tiles_give_the_same_numbers(void **state) {
  (void)state;
  const char *defines = SMALL_GPT2 "vocab=301 batch=6";
  static const int layouts[][4] = {{1, 1, 1, 6}, {1, 1, 1, 1}, {2, 3, 1, 2}, {1, 2, 2, 1}};
  for (int i = 0; i < COUNT_OF(layouts); i++) {
    Options options = ranks(layouts[i][0], layouts[i][1], layouts[i][2]);
    options.microbatch = layouts[i][3];
    options.shard[SHARD_TP] = "heads,hidden,vocab,seq";
    options.recompute = i % 2 ? RECOMPUTE_FULL : RECOMPUTE_NONE;
    options.memory = 32000;
    Module *module = lower("gpt2.dsl", defines, options, NULL);
    assert_true(count_nodes(module, OP_CONCAT, REGION_BACKWARD) > 0);
    assert_same_numbers(module, "gpt2.dsl", defines);
    module_free(module);
  }
}

static void only_a_tile_of_the_logits_exists(void **state) {
  (void)state;
  for (int tp = 1; tp <= 2; tp++) {
    Options options = ranks(1, tp, 1);
    options.microbatch = 1;
    Module *module = lower("llama.dsl", "layers=1 vocab=131072 embed=64 hidden=128", options, NULL);
    assert_in_range(largest_with_batch(module), 16 << 20, 32 << 20); // of 1 GiB
    module_free(module);
  }
}

// In units of the residual stream.
static double kept_per_layer(Recompute recompute, int tp) {
  Options options = ranks(1, tp, 1);
  options.microbatch = 1;
  options.recompute = recompute;
  Module *shallow = lower("gpt2.dsl", "layers=4", options, NULL);
  Module *deep = lower("gpt2.dsl", "layers=8", options, NULL);
  int64_t bytes = bytes_kept_for_backward(deep) - bytes_kept_for_backward(shallow);
  module_free(shallow);
  module_free(deep);
  return (double)bytes / 4 / (1024 * 768 * 4);
}

// Two inputs and two outputs of norms, q, k and v, attention's output, and the wide values before
// and after the activation: 2 + 2 + 3 + 1 + 8, and the statistics.
static void a_layer_keeps_sixteen_streams(void **state) {
  (void)state;
  assert_float_equal(kept_per_layer(RECOMPUTE_NONE, 1), 16, 0.1);
  assert_float_equal(kept_per_layer(RECOMPUTE_NONE, 4), 4, 0.1);
}

static void full_recomputation_keeps_only_boundaries(void **state) {
  (void)state;
  assert_true(kept_per_layer(RECOMPUTE_FULL, 1) <= 2);
  Options options = ranks(1, 2, 2);
  options.recompute = RECOMPUTE_FULL;
  Module *module = lower("gpt2.dsl", SMALL_GPT2 "p_drop=0.5", options, NULL);
  assert_int_equal(count_nodes(module, OP_ATTENTION, REGION_BACKWARD), 2);
  assert_same_numbers(module, "gpt2.dsl", SMALL_GPT2 "p_drop=0.5");
  module_free(module);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(tiles_give_the_same_numbers),
      cmocka_unit_test(only_a_tile_of_the_logits_exists),
      cmocka_unit_test(a_layer_keeps_sixteen_streams),
      cmocka_unit_test(full_recomputation_keeps_only_boundaries),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
