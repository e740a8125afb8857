#include "tests/splitting/support.h"

#include "cost/estimate.h"
#include "plan/plan.h"
#include "search/fit/fit.h"
#include "tests/splitting/models.h"

typedef struct {
  int64_t peak;
  double work;
} Outcome;

static Outcome outcome_of(Module *module) {
  assert_non_null(module);
  Outcome outcome = {fullest_rank_memory(module).peak, recomputed_share(module)};
  module_free(module);
  return outcome;
}

static Options pipelined(int pp) {
  Options options = ranks(1, 1, pp);
  options.precision = PRECISION_BF16;
  options.microbatch = 4;
  return options;
}

static void auto_fits_with_no_more_work_than_any_fixed_setting(void **state) {
  (void)state;
  enum { BUDGETS = 6 };
  for (int pp = 1; pp <= 2; pp++) {
    Options options = pipelined(pp);
    Module *model = elaborate("gpt.dsl", "layers=4 batch=16", options);
    Outcome fixed[RECOMPUTE_AUTO], last = {0};
    for (options.recompute = 0; options.recompute < RECOMPUTE_AUTO; options.recompute++)
      fixed[options.recompute] = outcome_of(compile_exactly(model, &options, NULL, NULL, stderr));
    Outcome none = fixed[RECOMPUTE_NONE], full = fixed[RECOMPUTE_FULL];
    assert_true(full.peak < fixed[RECOMPUTE_SELECTIVE].peak);
    assert_true(fixed[RECOMPUTE_SELECTIVE].peak < none.peak);
    for (int i = 0; i <= BUDGETS; i++) {
      options.memory = none.peak - (none.peak - full.peak) * i / BUDGETS;
      Outcome found = outcome_of(compile_to_fit(model, &options, stderr));
      assert_true(found.peak <= options.memory);
      assert_true(found.work >= last.work);
      for (int j = 0; j < COUNT_OF(fixed); j++)
        assert_true(fixed[j].peak > options.memory || found.work <= fixed[j].work);
      if (i == BUDGETS / 2)
        assert_true(found.work < 0.6 * full.work);
      last = found;
    }
    module_free(model);
  }
}

static void only_the_stages_that_are_too_full_recompute(void **state) {
  (void)state;
  Options options = pipelined(4);
  Module *model = elaborate("gpt.dsl", "layers=8 batch=32", options);
  Module *plain = compile_exactly(model, &options, NULL, NULL, stderr);
  options.memory = plain->plan->stages[2].arena_bytes;
  options.recompute = RECOMPUTE_AUTO;
  Module *module = compile_to_fit(model, &options, stderr);
  assert_true(plan_fits(module));
  const int *remat_permille = module->options.remat_permille;
  assert_true(remat_permille[0] > remat_permille[1] && remat_permille[1] > 0 &&
              remat_permille[2] == 0 && remat_permille[3] == 0);
  module_free(module);
  module_free(plain);
  module_free(model);
}

static int count_repeated(const Module *module, Op op, const char *dim) {
  int count = 0;
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    count += node->recomputed && node->op == op && node_has(node, module_find_dim(module, dim));
  }
  return count;
}

static void selective_repeats_the_scores_and_no_matmul_with_weights(void **state) {
  (void)state;
  static const char model[] =
      "dim seq = 2048  dim key = seq  dim embed = 2048  dim heads = 32  dim head = 64\n"
      "model spelt_out {\n"
      "  input x: [seq, embed]\n"
      "  let q = linear(x, embed, (heads, head)) as \"q\"\n"
      "  let k = rename(linear(x, embed, (heads, head)) as \"k\", seq, key)\n"
      "  let y = dot(softmax(dot(q, k, head), key), k, key)\n"
      "  loss fit = pow((linear(y, (heads, head), embed) as \"out\") - x, 2)\n"
      "}\n"
      "train { batch = 1 steps = 1 optimizer = sgd() lr = 1 }\n";
  Options options = ranks(1, 1, 1);
  options.recompute = RECOMPUTE_SELECTIVE;
  Module *module = lower(model, "", options, NULL);
  assert_int_equal(count_repeated(module, OP_DOT, "key"), 1);
  assert_int_equal(count_repeated(module, OP_DOT, "seq"), 1);
  module_free(module);
}

static void every_share_keeps_the_numbers(void **state) {
  (void)state;
  static const int shares[][2] = {{150, 400}, {700, 0}, {REMAT_ALL, 950}};
  for (int i = 0; i < COUNT_OF(shares); i++) {
    Options options = ranks(2, 2, 2);
    options.zero = ZERO_PARAMETERS;
    options.recompute = RECOMPUTE_AUTO;
    options.remat_permille = shares[i];
    Module *module = lower("moe.dsl", SMALL_MOE, options, NULL);
    assert_same_numbers(module, "moe.dsl", SMALL_MOE);
    module_free(module);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(auto_fits_with_no_more_work_than_any_fixed_setting),
      cmocka_unit_test(only_the_stages_that_are_too_full_recompute),
      cmocka_unit_test(selective_repeats_the_scores_and_no_matmul_with_weights),
      cmocka_unit_test(every_share_keeps_the_numbers),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
