// The `memory` pass, its packer, and memory by kind.
#include "cost/estimate.h"
#include "passes/memory/memory.h"
#include "tests/plan/support.h"

static MemoryUse memory_of(Toy toy) {
  Module *module = planned(toy_module(toy));
  MemoryUse use = fullest_rank_memory(module);
  module_free(module);
  return use;
}

static void one_f_one_b_does_not_grow_with_the_microbatches(void **state) {
  (void)state;
  int64_t few = memory_of((Toy){4, 4, SCHEDULE_1F1B, .layers = 3}).peak;
  assert_int_equal(memory_of((Toy){4, 64, SCHEDULE_1F1B, .layers = 3}).peak, few);
  assert_int_equal(memory_of((Toy){4, 20000, SCHEDULE_1F1B, .layers = 3}).peak, few);
  // Each further microbatch in flight keeps the input of three layers.
  assert_int_equal(memory_of((Toy){4, 64, SCHEDULE_GPIPE, .layers = 3}).peak -
                       memory_of((Toy){4, 63, SCHEDULE_GPIPE, .layers = 3}).peak,
                   4 * 4096); // and the last stage its output
}

static void the_other_schedules_do_not_grow_either(void **state) {
  (void)state;
  for (Schedule schedule = SCHEDULE_INTERLEAVED; schedule < SCHEDULE_COUNT; schedule++) {
    Toy toy = {4, 12, schedule, .layers = 3, .chunks = schedule == SCHEDULE_INTERLEAVED ? 2 : 1};
    int64_t few = memory_of(toy).peak;
    toy.microbatches = 64;
    assert_int_equal(memory_of(toy).peak, few);
  }
}

static void kinds_add_up_to_the_peak(void **state) {
  (void)state;
  MemoryUse use = memory_of((Toy){1, 4, SCHEDULE_1F1B, .layers = 10});
  assert_int_equal(use.parameters, 10 * (4096 + 2048)); // with the 16-bit copies
  assert_int_equal(use.gradients, 11 * 4096);           // with the loss's sum
  assert_int_equal(use.optimizer, 10 * 4096);
  // Ten inputs wait for the backward pass, beside two values on their way.
  assert_int_equal(use.activations, 12 * 4096);
  assert_int_equal(use.peak, use.parameters + use.gradients + use.optimizer + use.activations +
                                 use.workspace);
}

static void a_huge_plan_saturates(void **state) {
  (void)state;
  MemoryUse use = memory_of((Toy){2, 64, SCHEDULE_GPIPE, .layers = 4, .elements = 1LL << 60});
  assert_true(use.peak == INT64_MAX && use.activations >= 0);
}

static bool live_together(const Lifetime *a, const Lifetime *b) {
  return a->first <= b->last && b->first <= a->last;
}

static void packing_is_disjoint_and_tight(void **state) {
  (void)state;
  enum { COUNT = 300, MOMENTS = 400 };
  for (uint64_t seed = 0; seed < 40; seed++) {
    uint64_t dice = seed;
    Lifetime lifetimes[COUNT];
    int64_t live[MOMENTS] = {0}, fullest = 0;
    for (int i = 0; i < COUNT; i++) {
      int length = random_below(&dice, i % 5 ? 8 : MOMENTS);
      int first = random_below(&dice, MOMENTS - length);
      lifetimes[i] = (Lifetime){first, first + length, .bytes = 256 << random_below(&dice, 5)};
      for (int moment = first; moment <= first + length; moment++) {
        live[moment] += lifetimes[i].bytes;
        fullest = live[moment] > fullest ? live[moment] : fullest;
      }
    }
    int64_t total = pack_lifetimes(lifetimes, COUNT, MOMENTS);
    assert_in_range(total, fullest, fullest + fullest / 10);
    for (const Lifetime *a = lifetimes; a < lifetimes + COUNT; a++) {
      assert_in_range(a->offset, 0, total - a->bytes);
      for (const Lifetime *b = lifetimes; b < a; b++)
        assert_true(!live_together(a, b) || a->offset + a->bytes <= b->offset ||
                    b->offset + b->bytes <= a->offset);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(one_f_one_b_does_not_grow_with_the_microbatches),
      cmocka_unit_test(the_other_schedules_do_not_grow_either),
      cmocka_unit_test(kinds_add_up_to_the_peak),
      cmocka_unit_test(a_huge_plan_saturates),
      cmocka_unit_test(packing_is_disjoint_and_tight),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
