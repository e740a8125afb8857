// The search against an exhaustive one, and its estimates against compiled plans.
#include <math.h>

#include "search/bound.h"
#include "search/estimator.h"
#include "search/fit/fit.h"
#include "tests/search/exhaustive.h"
#include "tests/splitting/support.h"

#define PLAIN " optimizer=sgd() lr_schedule=1 clip=0"

// Two kinds of layer that nobody would build, in a run of each.
static const char two_runs[] =
    "const first = 4\n const second = 0\n"
    "dim position = 512\n dim width = 1024\n dim inner = 4 * width\n"
    "fn widen(x) { return linear(tanh(linear(x, width, inner) as \"a\"), inner, width) as \"b\" }\n"
    "model m {\n"
    "  input x: [position, width]\n"
    "  let h = x\n"
    "  for i in 0..first { h = h + widen(h) as \"first.{i}\" }\n"
    "  for i in 0..second { h = h * sigmoid(layer_norm(h, width) as \"second.{i}\") }\n"
    "  loss error = (h - x) * (h - x)\n"
    "}\n"
    "train { batch = 4  steps = 1  optimizer = sgd(momentum = 0.9)  lr = 0.1 }\n";

// Three odd layers, and then two kinds in turn.
static const char alternating[] =
    "dim position = 8\n dim width = 16\n dim inner = 64\n"
    "model m {\n"
    "  input x: [position, width]\n"
    "  let h = x\n"
    "  for i in 0..43 {\n"
    "    if i < 3 { h = h * sigmoid(h) }\n"
    "    if i % 2 == 0 { h = linear(linear(h, width, inner) as \"a.{i}\", inner, width) as "
    "\"b.{i}\" }\n"
    "    h = layer_norm(h, width) as \"norm.{i}\"\n"
    "  }\n"
    "  loss error = (h - x) * (h - x)\n"
    "}\n"
    "train { batch = 4  steps = 1  optimizer = sgd(momentum = 0.9)  lr = 0.1 }\n";

typedef struct {
  const char *model, *defines, *cluster;
  int gpus;
  int64_t megabytes;
  bool may_offload;
} Case;

static void assert_near_exhaustive(Case test) {
  Options options = default_options();
  options.cluster = *cluster_preset(test.cluster);
  options.memory = test.megabytes * 1000000;
  Pins pins = test.may_offload ? 0 : 1U << CHOICE_OFFLOAD;
  Module *model = elaborate(test.model, test.defines, options);
  Search search;
  assert_true(search_plans(&search, model, pins, test.gpus, stderr));
  assert_true(search.plan_count > 0);
  double found = search.candidates.items[0].time.step_seconds;
  assert_true(predict_step(search.winner).step_seconds == found);
  double fastest = fastest_of_all(model, pins, test.gpus);
  if (!(found <= 1.02 * fastest) || isinf(fastest))
    fail_msg("the search found %g s, and the fastest plan takes %g s", found, fastest);
  search_free(&search);
  module_free(model);
}

static void is_near_exhaustive_with_room_to_spare(void **state) {
  (void)state;
  assert_near_exhaustive((Case){two_runs, "", "h100", 4, 80000, false});
  assert_near_exhaustive((Case){"mixer.dsl", "batch=5" PLAIN, "a100", 2, 80000, false});
}

static void is_near_exhaustive_in_tight_memory(void **state) {
  (void)state;
  assert_near_exhaustive(
      (Case){"gpt.dsl", "layers=4 embed=1024 seq=2048 batch=3" PLAIN, "rtx4090", 3, 380, false});
}

// The estimate of the fastest plan is just too large, even with all that it would recompute.
static void is_near_exhaustive_where_recomputation_barely_fits(void **state) {
  (void)state;
  assert_near_exhaustive(
      (Case){"gpt.dsl", "layers=4 embed=512 seq=4096 vocab=32000 batch=6", "h100", 2, 761, false});
}

static void is_near_exhaustive_where_only_offload_fits(void **state) {
  (void)state;
  assert_near_exhaustive((Case){two_runs, "batch=2", "h100", 2, 200, true});
}

static void is_near_exhaustive_with_experts(void **state) {
  (void)state;
  assert_near_exhaustive(
      (Case){"moe.dsl", "layers=1 embed=1024 seq=1024 batch=4" PLAIN, "a100", 2, 80000, false});
}

static double count_elements(const Module *module, Op op) {
  double elements = 0;
  for (int i = 0; i < module->nodes.count; i++)
    if (module->nodes.items[i]->op == op)
      elements += (double)shape_elements(&module->nodes.items[i]->type->shape);
  return elements;
}

static void short_copies_add_up_to_the_model(void **state) {
  (void)state;
  static const struct {
    const char *model, *defines;
    int copies, shrinks_by;
  } cases[] = {{two_runs, "first=12 second=20", 3, 6},
               {two_runs, "first=2", 1, 1},
               {alternating, "", 2, 4},
               {"moe.dsl", "layers=12", 2, 4},
               {"llama.dsl", "layers=30", 2, 10}};
  static const Op counted[] = {OP_PARAM, OP_STATE, OP_DOT, OP_ATTENTION};
  for (int c = 0; c < COUNT_OF(cases); c++) {
    Module *model = elaborate(cases[c].model, cases[c].defines, default_options());
    ShortModels copies = shorten(model, 1);
    assert_int_equal(copies.count, cases[c].copies);
    for (int k = 0; k < COUNT_OF(counted); k++) {
      double elements = 0;
      for (int i = 0; i < copies.count; i++)
        elements += copies.weights[i] * count_elements(copies.modules[i], counted[k]);
      assert_true(elements == count_elements(model, counted[k]));
    }
    for (int i = 0; i < copies.count; i++) {
      assert_true(copies.modules[i]->nodes.count * cases[c].shrinks_by <= model->nodes.count);
      module_free(copies.modules[i]);
    }
    module_free(model);
  }
}

static void assert_within(double estimate, double truth, double share) {
  if (!(fabs(estimate / truth - 1) <= share))
    fail_msg("estimated %g, and compiled %g", estimate, truth);
}

static void estimates_are_close_to_compiled_plans(void **state) {
  (void)state;
  Options options = default_options();
  options.microbatch = 1;
  Module *model = elaborate("llama.dsl",
                            "layers=12 embed=4096 hidden=14336 kv_heads=8 group=4 "
                            "freq=64 vocab=32000 tied=false batch=256" PLAIN,
                            options);
  Estimator estimator;
  assert_true(estimator_start(&estimator, model, 0, 16, stderr));
  // The second takes its sample from the first, with fewer ranks of dp. The last waits for its
  // links.
  static const struct {
    int dp, tp, pp, zero;
  } meshes[] = {{16, 1, 1, 1}, {4, 1, 4, 1}, {4, 2, 2, 1}, {128, 1, 1, 3}};
  for (int i = 0; i < COUNT_OF(meshes); i++) {
    options.dp = meshes[i].dp;
    options.tp = meshes[i].tp;
    options.pp = meshes[i].pp;
    options.zero = meshes[i].zero;
    assert_true((known_sample(&estimator.sampler, &options, false) != NULL) == (i == 1));
    const Sample *sample = take_sample(&estimator.sampler, &options, false);
    Candidate estimate = estimate_candidate(&estimator, &options, sample, INFINITY);
    options.shard[SHARD_TP] = sample->tp_list;
    Module *module = compile_exactly(estimator.draft, &options, NULL, NULL, stderr);
    assert_within(estimate.time.step_seconds, predict_step(module).step_seconds,
                  options.pp > 1 ? 0.1 : 0.02);
    assert_within((double)estimate.memory.peak, (double)fullest_rank_memory(module).peak, 0.1);
    module_free(module);
  }
  estimator_free(&estimator);
  module_free(model);
}

static void assert_time_is_estimated(const char *source, const char *defines, Options options) {
  Module *model = elaborate(source, defines, options);
  Estimator estimator;
  assert_true(estimator_start(&estimator, model, 0, (int)total_ranks(&options), stderr));
  const Sample *sample = sample_setting(&estimator, &options);
  Candidate estimate = estimate_candidate(&estimator, &options, sample, INFINITY);
  Module *module = compile_exactly(estimator.draft, &options, NULL, NULL, stderr);
  assert_within(estimate.time.step_seconds, predict_step(module).step_seconds, 0.1);
  module_free(module);
  estimator_free(&estimator);
  module_free(model);
}

// On slow links, neither a table that both ends read nor offloaded activations hide.
static void estimates_count_what_a_pipeline_adds(void **state) {
  (void)state;
  Options options = default_options();
  options.cluster = *cluster_preset("rtx4090");
  options.pp = 4;
  options.microbatch = 1;
  assert_time_is_estimated("gpt.dsl", "layers=5 embed=2048 seq=512 vocab=32000 batch=8", options);
  options.cluster = *cluster_preset("h100");
  options.schedule = SCHEDULE_ZERO_BUBBLE;
  options.offload = 1U << OFFLOAD_ACTIVATIONS;
  assert_time_is_estimated("gpt.dsl", "layers=8 embed=8192 seq=2048 batch=32", options);
}

// Bounds come from samples with 2 and 4 replicas, and are held here to a sample with 32.
static void bounds_follow_zero_and_offload(void **state) {
  (void)state;
  Options options = default_options();
  options.microbatch = 1;
  options.recompute = RECOMPUTE_NONE;
  Module *model = elaborate(two_runs, "batch=64", options);
  Estimator estimator;
  assert_true(estimator_start(&estimator, model, 1U << CHOICE_MICROBATCH, 32, stderr));
  options.dp = 32;
  for (options.zero = ZERO_NONE; options.zero <= ZERO_PARAMETERS; options.zero++) {
    for (options.offload = 0; options.offload < 1U << OFFLOAD_COUNT; options.offload++) {
      Sample bound = add_memory_savers(&estimator, &options, scale_reference(&estimator, &options));
      const Sample *own = take_sample(&estimator.sampler, &options, false);
      for (BytesKind kind = 0; kind < BYTES_KINDS; kind++) {
        double excess = bound.bytes[kind] - own->bytes[kind];
        assert_true((kind == BYTES_SAVED ? excess : fabs(excess)) <= 0.01 * own->bytes[kind] + 1);
      }
      // Of the step, which has two microbatches.
      double share = (2 * bound.microbatch_seconds + bound.fixed_seconds) /
                     (2 * own->microbatch_seconds + own->fixed_seconds);
      assert_true(share > 0.3 && share <= 1);
    }
  }
  estimator_free(&estimator);
  module_free(model);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(short_copies_add_up_to_the_model),
      cmocka_unit_test(estimates_are_close_to_compiled_plans),
      cmocka_unit_test(estimates_count_what_a_pipeline_adds),
      cmocka_unit_test(bounds_follow_zero_and_offload),
      cmocka_unit_test(is_near_exhaustive_with_room_to_spare),
      cmocka_unit_test(is_near_exhaustive_in_tight_memory),
      cmocka_unit_test(is_near_exhaustive_where_recomputation_barely_fits),
      cmocka_unit_test(is_near_exhaustive_where_only_offload_fits),
      cmocka_unit_test(is_near_exhaustive_with_experts),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
