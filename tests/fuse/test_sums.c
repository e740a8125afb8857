// Sums that matmuls make as they write their results, and matmuls that `chunk` leaves whole.
#include <string.h>

#include "tests/fuse/harness.h"

#define LLAMA_8B "embed=4096 hidden=14336 kv_heads=8 group=4 freq=64 vocab=128256 "

static Fused fuse_in_bf16(const char *model, const char *defines) {
  Options options = default_options();
  options.recompute = RECOMPUTE_NONE;
  options.microbatch = 4;
  return fuse_model(model, defines, options);
}

typedef struct {
  int addends, with_bias, on_short_sums;
} Counts;

static Counts count_addends(const Fused *fused, Region region) {
  Counts counts = {0};
  for (int id = 0; id < fused->module->nodes.count; id++) {
    const Node *node = fused->module->nodes.items[id];
    Matmul matmul;
    if (node->op != OP_DOT || node->region != region)
      continue;
    assert_true(kernel_matmul(fused->module, fused->storage, node, &matmul));
    if (!matmul.addend)
      continue;
    assert_null(fused->storage[id].owner);
    counts.addends++;
    counts.with_bias += matmul.bias != NULL;
    counts.on_short_sums += matmul.k <= 24;
  }
  return counts;
}

static void assert_only_logits_have_tiles(const Module *module) {
  for (int id = 0; id < module->nodes.count; id++) {
    const Node *node = module->nodes.items[id];
    assert_false(node->region == REGION_FORWARD && node->type->tile.dim &&
                 !strchr(node->type->tile.dim->name, '\''));
  }
}

// Backward, the first layer's input needs no gradient. Elsewhere the adapters of q, k and v give
// one term together, as do those of gate and up.
static void each_adapter_is_added_by_its_frozen_matmul(void **state) {
  (void)state;
  Fused fused = fuse_in_bf16("fine-tuning/lora", LLAMA_8B "layers=3 seq=2048 batch=16");
  Counts forward = count_addends(&fused, REGION_FORWARD);
  Counts backward = count_addends(&fused, REGION_BACKWARD);
  assert_int_equal(forward.addends, 3 * 7);
  assert_int_equal(backward.addends, 3 * 7 - 3);
  assert_int_equal(forward.on_short_sums + backward.on_short_sums, 0);
  assert_only_logits_have_tiles(fused.module);
  fused_free(&fused);
}

// The first takes the sum of the embeddings, which is cheaper to make again than to store.
static void a_branch_adds_its_bias_and_the_residual_stream(void **state) {
  (void)state;
  Fused fused = fuse_in_bf16("gpt2", "layers=3 batch=8");
  assert_int_equal(count_addends(&fused, REGION_FORWARD).with_bias, 3 * 2 - 1);
  fused_free(&fused);
}

static void a_matmul_that_is_needed_whole_is_not_cut(void **state) {
  (void)state;
  Fused fused = fuse_in_bf16("gated_conv", "layers=2 seq=4096 embed=1024 batch=8");
  assert_only_logits_have_tiles(fused.module);
  fused_free(&fused);
}

// A chain with its short matmul last, a bias before an addend, and an addend that comes late.
static void sums_keep_their_values(void **state) {
  (void)state;
  for (int i = 0; i < 2; i++) {
    Options options = plain_options();
    options.microbatch = 2;
    options.precision = i ? PRECISION_BF16 : PRECISION_FP32;
    Fused fused = fuse_model(
        "dim n = 3 dim a = 130 dim b = 9 dim r = 2 model m { input x: [n, a]"
        " let h = tanh(x) let t = linear(abs(x), a, r) as \"t\""
        " let p = linear(x, a, b) as \"p\" let q = linear(h, a, b) as \"q\""
        " let y = p + q + linear(t, r, b) as \"s\""
        " let z = y + linear(sin(x), a, b, bias = true) as \"z\""
        " loss l = mean(z * z + y, b) } train { batch = 5 steps = 1 optimizer = sgd() lr = 1 }",
        "", options);
    Counts counts = count_addends(&fused, REGION_FORWARD);
    assert_int_equal(counts.addends, 3);
    assert_int_equal(counts.with_bias, 1);
    assert_int_equal(counts.on_short_sums, 0);
    assert_matches_interpreter(&fused, i ? 4e-2 : 2e-5);
    fused_free(&fused);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_adapter_is_added_by_its_frozen_matmul),
      cmocka_unit_test(a_branch_adds_its_bias_and_the_residual_stream),
      cmocka_unit_test(a_matmul_that_is_needed_whole_is_not_cut),
      cmocka_unit_test(sums_keep_their_values),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
