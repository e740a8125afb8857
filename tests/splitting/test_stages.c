// `microbatch` and `pipeline`.
#include "tests/splitting/models.h"
#include "tests/splitting/support.h"

// One matmul, a skip from the first stage to the last, and a penalty that has no batch.
static const char skipping_model[] =
    "dim d = 3\n"
    "model m {\n"
    "  input x: [d]\n"
    "  param gain: [d] = uniform(1, 2)\n"
    "  param idle: [d] = 1\n"
    "  let first = x * gain\n"
    "  let y = first\n"
    "  for i in 0..4 {\n"
    "    y = rename(tanh(linear(y, d, twin(d), std = 1) as \"l{i}\"),"
    " twin(d), d)\n"
    "  }\n"
    "  loss fit = (y + first) * (y + first) where x > 0\n"
    "  loss penalty = gain * gain\n"
    "}\n"
    "train { batch = 7 steps = 2 optimizer = sgd(momentum = 0.5) lr = 0.1 clip = 0.1 }\n";

static void a_batch_that_does_not_divide_is_padded(void **state) {
  (void)state;
  Options options = ranks(3, 1, 1);
  options.microbatch = 2;
  Module *module = lower(skipping_model, "", options, NULL);
  assert_int_equal(module->mesh.size[AXIS_MICRO], 2);
  assert_int_equal(module->batch->padded, 12);
  assert_int_equal(count_nodes(module, OP_ACCUMULATE, REGION_COUNT), 1);
  assert_same_numbers(module, skipping_model, "");
  module_free(module);
}

static void a_value_crosses_any_number_of_stages(void **state) {
  (void)state;
  for (int pp = 2; pp <= 64; pp *= 2) {
    Options options = ranks(1, 1, pp);
    options.microbatch = 3;
    Module *module = lower(skipping_model, "", options, NULL);
    assert_same_numbers(module, skipping_model, "");
    module_free(module);
  }
}

static void a_tied_table_lives_on_both_ends_and_is_optimized_on_one(void **state) {
  (void)state;
  const char *defines = SMALL_GPT2 "layers=5 optimizer=sgd(momentum=0.9)";
  Module *module = lower("gpt2.dsl", defines, ranks(1, 1, 3), NULL);
  assert_non_null(find_parameter(module, "wte.weight", 0));
  assert_null(find_parameter(module, "wte.weight", 1));
  assert_non_null(find_parameter(module, "wte.weight", 2));
  assert_int_equal(count_nodes(module, OP_STATE, REGION_INIT),
                   count_nodes(module, OP_PARAM, REGION_INIT) - 1);
  assert_same_numbers(module, "gpt2.dsl", defines);
  module_free(module);
}

static void the_stage_with_the_logits_gets_fewer_layers(void **state) {
  (void)state;
  Options options = ranks(1, 1, 2);
  options.microbatch = 8;
  Module *module = lower("gpt2.dsl", "", options, "pipeline");
  int layers[2] = {0};
  for (int i = 0; i < module->nodes.count; i++)
    layers[module->nodes.items[i]->stage] += module->nodes.items[i]->op == OP_ATTENTION;
  assert_in_range(layers[0], 8, 9);
  assert_int_equal(layers[0] + layers[1], 12);
  module_free(module);
}

static void a_pipeline_gets_microbatches_enough_to_fill_it(void **state) {
  (void)state;
  Module *module = lower("gpt2.dsl", "", ranks(1, 1, 4), "microbatch");
  assert_true(module->mesh.size[AXIS_MICRO] >= 16);
  assert_int_equal(module->batch->padded, 512);
  module_free(module);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_batch_that_does_not_divide_is_padded),
      cmocka_unit_test(a_value_crosses_any_number_of_stages),
      cmocka_unit_test(a_tied_table_lives_on_both_ends_and_is_optimized_on_one),
      cmocka_unit_test(the_stage_with_the_logits_gets_fewer_layers),
      cmocka_unit_test(a_pipeline_gets_microbatches_enough_to_fill_it),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
