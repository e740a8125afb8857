// `compress`: what it shrinks, and what it must leave alone.
#include "tests/splitting/models.h"
#include "tests/splitting/support.h"

static Module *compressed(const char *model, const char *defines, Options options) {
  options.compress = true;
  return lower(model, defines, options, NULL);
}

static int count_dtype(const Module *module, DType dtype) {
  int count = 0;
  for (int i = 0; i < module->nodes.count; i++)
    count += module->nodes.items[i]->type->dtype == dtype;
  return count;
}

static void kept_activations_take_half_the_bytes(void **state) {
  (void)state;
  for (int i = 0; i < 4; i++) {
    Options options = ranks(1, i < 2 ? 1 : 4, 1);
    options.precision = PRECISION_BF16;
    options.microbatch = 1;
    const char *model = i % 2 ? "llama.dsl" : "gpt2.dsl";
    Module *plain = lower(model, "layers=4 vocab=256", options, NULL);
    Module *small = compressed(model, "layers=4 vocab=256", options);
    assert_in_range(100 * bytes_kept_for_backward(small) / bytes_kept_for_backward(plain), 45, 55);
    assert_int_equal(count_nodes(small, OP_ALL_REDUCE, REGION_FORWARD),
                     count_nodes(plain, OP_ALL_REDUCE, REGION_FORWARD));
    module_free(plain);
    module_free(small);
  }
}

// h is a matmul's result, and so is kept. Besides it, only the function's result may be.
static const char two_matmuls[] = "dim a = 4\n"
                                  "dim b = 21\n"
                                  "const kind = 0\n"
                                  "model m {\n"
                                  "  input x: [a]\n"
                                  "  let h = linear(x, a, b, bias = true, std = 0.5) as \"up\"\n"
                                  "  if kind == 0 { h = silu(h) }\n"
                                  "  if kind == 1 { h = relu(h) }\n"
                                  "  if kind == 2 { h = log(h + 9) }\n"
                                  "  if kind == 3 { h = softmax(h, b) }\n"
                                  "  loss l = abs(linear(h, b, a) as \"down\" - x)\n"
                                  "}\n"
                                  "train { batch = 3 steps = 2 optimizer = sgd() lr = 0.1 }\n";

static void masks_take_a_bit_and_delicate_values_stay(void **state) {
  (void)state;
  static const struct {
    const char *defines;
    int bytes, bits;
  } cases[] = {{"kind=0", 2, 0}, {"kind=1 b=22", 1, 1}, {"kind=2", 1, 0}, {"kind=3", 1, 0}};
  for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
    Options options = ranks(1, 1 + i % 2, 1);
    options.shard[SHARD_TP] = "b"; // the only row is split, and padded
    const char *defines = cases[i / 2].defines;
    Module *module = compressed(two_matmuls, defines, options);
    if (options.tp == 1) // masking the padding changes what is kept
      assert_int_equal(count_dtype(module, DTYPE_Q8), cases[i / 2].bytes);
    assert_int_equal(count_dtype(module, DTYPE_BIT), cases[i / 2].bits);
    assert_same_numbers(module, two_matmuls, defines);
    module_free(module);
  }
}

static void attention_gets_statistics_that_suit_its_operands(void **state) {
  (void)state;
  for (int i = 0; i < 2; i++) {
    Options options = ranks(1, 2, 2);
    options.recompute = i ? RECOMPUTE_FULL : RECOMPUTE_NONE;
    Module *module = compressed("gpt2.dsl", SMALL_GPT2, options);
    assert_int_equal(count_nodes(module, OP_ATTENTION_LSE, REGION_BACKWARD), 2);
    assert_same_numbers(module, "gpt2.dsl", SMALL_GPT2);
    module_free(module);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(kept_activations_take_half_the_bytes),
      cmocka_unit_test(masks_take_a_bit_and_delicate_values_stay),
      cmocka_unit_test(attention_gets_statistics_that_suit_its_operands),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
