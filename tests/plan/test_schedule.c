// The `schedule` pass, the plan's text form, and the predicted step.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cost/time/time.h"
#include "passes/passes.h"
#include "plan/module.h"
#include "tests/plan/support.h"

static void every_pipeline_is_sound(void **state) {
  (void)state;
  for (Schedule schedule = 0; schedule < SCHEDULE_COUNT; schedule++)
    for (int stages = 1; stages <= 8; stages++)
      for (int microbatches = 1; microbatches <= 17; microbatches++)
        for (int kind = 0; kind < 4; kind++) {
          Toy toy = {stages, microbatches, schedule, .relays = kind % 2,
                     .chunks = kind < 2 ? 1 : 2 + microbatches % 2};
          module_free(planned(toy_module(toy)));
        }
}

static void random_modules_are_sound(void **state) {
  (void)state;
  for (uint64_t seed = 0; seed < 1500; seed++)
    module_free(planned(random_module(seed)));
}

static void assert_plan_has(Toy toy, const char *phase) {
  Module *module = planned(toy_module(toy));
  char *text = module_text(module);
  assert_has(text, phase);
  free(text);
  module_free(module);
}

static void one_f_one_b_alternates_after_its_warm_up(void **state) {
  (void)state;
  assert_plan_has((Toy){4, 100, .schedule = SCHEDULE_1F1B},
                  "    prologue\n"
                  "    for m in 0 to 3: forward m\n"
                  "    for m in 0 to 95: backward m, forward m+4\n"
                  "    for m in 0 to 3: backward m+96\n"
                  "    epilogue\n");
}

static void gpipe_takes_every_forward_action_first(void **state) {
  (void)state;
  assert_plan_has((Toy){2, 5, .schedule = SCHEDULE_GPIPE}, "    for m in 0 to 4: forward m\n"
                                                           "    for m in 0 to 4: backward m\n");
}

static void a_relay_receives_before_it_sends(void **state) {
  (void)state;
  assert_plan_has((Toy){3, 2, .relays = true}, "  forward:\n"
                                               "    receive %x1 from 0\n"
                                               "    record 1 on communication\n"
                                               "    send %up1 to 2\n");
}

static void buckets_start_when_their_last_gradient_is_complete(void **state) {
  (void)state;
  Module *module = planned(toy_module((Toy){1, 4, .layers = 7, .elements = 2500000}));
  const Stage *stage = &module->plan->stages[0];
  const TaskList *backward = &stage->phases[PHASE_BACKWARD];
  const struct {
    const char *last_member, *last_sum;
    int members;
  } buckets[] = {{"r4", "sum4", 3}, {"r1", "sum1", 3}, {"r0", "sum0", 1}};
  for (int i = 0; i < COUNT_OF(buckets); i++) {
    int index = find_task(backward, buckets[i].last_member);
    assert_true(backward->items[index].last_microbatch_only);
    assert_int_equal(backward->items[index].nodes.count, buckets[i].members);
    assert_int_equal(index, find_task(backward, buckets[i].last_sum) + 3); // a record and a wait
  }
  for (int i = 0; i < backward->count; i++)
    assert_false(backward->items[i].kind == TASK_WAIT &&
                 backward->items[i].stream == STREAM_COMPUTE);
  for (int i = 0; i < stage->phases[PHASE_EPILOGUE].count; i++)
    assert_int_not_equal(stage->phases[PHASE_EPILOGUE].items[i].kind, TASK_COLLECTIVE);
  module_free(module);
}

static void a_collective_overlaps_the_work_that_does_not_need_it(void **state) {
  (void)state;
  Module *module = module_parse("module t form fused\n"
                                "dim n = 8\n"
                                "forward:\n"
                                "%x = input \"x\" : f32[n]\n"
                                "kernel 1 {\n%far = neg %x : f32[n]\n}\n"
                                "kernel 2 {\n%near = dot %far, %far over () : f32[n]\n}\n"
                                "%all = all_gather %x across@tp : f32[n]\n"
                                "kernel 3 {\n%free = neg %near : f32[n]\n}\n"
                                "kernel 4 {\n%user = mul %all, %free : f32[n]\n"
                                "%sum = accumulate %user : f32[n]\n}\n",
                                "test", stderr);
  assert_non_null(module);
  char *text = module_text(planned(module));
  assert_has(text, "    kernel %far  # neg\n"
                   "    record 0 on compute\n"
                   "    wait 0 on communication\n"
                   "    collective %all  # all_gather\n"
                   "    record 1 on communication\n"
                   "    kernel %near  # dot\n"
                   "    kernel %free  # neg\n"
                   "    wait 1 on compute\n"
                   "    kernel %user");
  free(text);
  module_free(module);
}

static void assert_round_trip(const Module *module) {
  char *text = module_text(module);
  Module *parsed = module_parse(text, "dump", stderr);
  assert_non_null(parsed);
  assert_true(plan_check(parsed, stderr));
  char *again = module_text(parsed);
  assert_string_equal(text, again);
  free(text);
  free(again);
  module_free(parsed);
}

static void a_plan_parses_back(void **state) {
  (void)state;
  for (uint64_t seed = 0; seed < 100; seed++) {
    Module *module = random_module(seed);
    assert_true(pass_schedule(module, stderr));
    assert_round_trip(module);
    assert_true(pass_memory(module, stderr));
    assert_round_trip(module);
    module_free(module);
  }
}

static void an_endless_step_is_refused(void **state) {
  (void)state;
  Module *module = toy_module((Toy){.stages = 2, .microbatches = 1 << 30});
  char *text;
  size_t bytes;
  FILE *errors = open_memstream(&text, &bytes);
  assert_false(pass_schedule(module, errors));
  fclose(errors);
  assert_has(text, "larger --microbatch");
  free(text);
  module_free(module);
}

// Plays the plan, with its blocking sends, where a turn takes the time given for its kind.
static double idle_share(Toy toy, double forward, double backward, double weights) {
  Module *module = planned(toy_module(toy));
  Arena arena = {0};
  StageTimes *times = ARENA_ARRAY(&arena, StageTimes, toy.stages);
  for (int s = 0; s < toy.stages; s++) {
    const Stage *stage = &module->plan->stages[s];
    times[s].phases = ARENA_ARRAY(&arena, TaskTime *, stage->phase_count);
    double unsplit = stage->phases[PHASE_WEIGHTS].count ? 0 : weights;
    const double costs[PHASE_KINDS] = {[PHASE_FORWARD] = forward,
                                       [PHASE_BACKWARD] = backward + unsplit,
                                       [PHASE_WEIGHTS] = weights};
    for (Phase phase = 0; phase < stage->phase_count; phase++) {
      const TaskList *tasks = &stage->phases[phase];
      times[s].phases[phase] = ARENA_ARRAY(&arena, TaskTime, tasks->count + 1);
      int first_work = 0;
      while (first_work < tasks->count && tasks->items[first_work].kind != TASK_KERNEL)
        first_work++;
      times[s].phases[phase][first_work].seconds = costs[phase_kind(phase)];
    }
  }
  double busy = (forward + backward + weights) * toy.microbatches * module->options.chunks;
  double share = 1 - busy / simulate_step(module, times, NULL, &arena).step_seconds;
  arena_free(&arena);
  module_free(module);
  return share;
}

static void idle_shares_are_those_of_the_papers(void **state) {
  (void)state;
  for (int p = 2; p <= 8; p++) {
    for (int m = p; m <= 3 * p; m += p) {
      double actions = p - 1;
      assert_float_equal(idle_share((Toy){p, m, .schedule = SCHEDULE_1F1B}, 1, 1, 1),
                         actions / (m + actions), 1e-6);
      assert_float_equal(idle_share((Toy){p, m, .schedule = SCHEDULE_ZERO_BUBBLE}, 1, 1, 1),
                         actions / (3 * m + actions), 1e-6);
      // One forward turn at the most, by which the stages differ when they meet for the norm.
      assert_float_equal(idle_share((Toy){p, m, .schedule = SCHEDULE_2BW}, 1, 1, 1),
                         1.0 / (3 * m + 1), 1e-6);
      for (int v = 2; v <= 4; v++) {
        Toy toy = {p, m, SCHEDULE_INTERLEAVED, .chunks = v};
        assert_float_equal(idle_share(toy, 1, 1, v - 2), actions / (v * m + actions), 1e-6);
        toy.schedule = SCHEDULE_GPIPE;
        assert_float_equal(idle_share(toy, 1, 1, 1), actions / (v * m + actions), 1e-6);
        toy.schedule = SCHEDULE_ZERO_BUBBLE;
        // Less than the timetable shows where weight gradients run during a send.
        double idle = idle_share(toy, 1, 1, 1);
        assert_true(idle >= actions / (3 * v * m + actions) - 1e-6);
        assert_true(idle <= 2 * actions / (3 * v * m + 2 * actions) + 1e-6);
      }
    }
  }
}

// In ticks, of which every action takes one.
static double timetable_length(const Module *outline) {
  Arena arena = {0};
  const EntryList *lists = timetable_make(outline, false, &arena);
  int last = 0;
  for (const EntryList *list = lists; list < lists + outline->options.pp; list++)
    last = list->items[list->count - 1].tick > last ? list->items[list->count - 1].tick : last;
  arena_free(&arena);
  return last;
}

static void assert_formula_counts_ticks(Schedule schedule, int stages, int chunks,
                                        int microbatches) {
  Module outline = {.options = {.pp = stages, .schedule = schedule, .chunks = chunks},
                    .mesh.size[AXIS_MICRO] = microbatches};
  double period = chunks * (schedule == SCHEDULE_ZERO_BUBBLE ? 3 : 2);
  assert_float_equal(pipeline_seconds(&outline.options, microbatches, period, stages * period),
                     timetable_length(&outline), 1e-6);
}

static void the_formula_for_a_step_agrees_with_the_timetable(void **state) {
  (void)state;
  for (int p = 2; p <= 6; p++) {
    for (int m = 1; m <= 3 * p; m++) {
      assert_formula_counts_ticks(SCHEDULE_1F1B, p, 1, m);
      assert_formula_counts_ticks(SCHEDULE_ZERO_BUBBLE, p, 1, m);
      for (int v = 1; v <= 3; v++)
        assert_formula_counts_ticks(SCHEDULE_GPIPE, p, v, m);
    }
    // Interleaved stages skip the ticks in which all are idle, so the simulation is the measure.
    Options options = {.pp = p, .schedule = SCHEDULE_INTERLEAVED, .chunks = 3};
    assert_float_equal(idle_share((Toy){p, 2 * p, SCHEDULE_INTERLEAVED, .chunks = 3}, 1, 1, 1),
                       1 - 2 * p / pipeline_seconds(&options, 2 * p, 1, p), 1e-6);
  }
}

static void zero_bubble_delays_only_the_weight_gradients(void **state) {
  (void)state;
  Module *module = planned(toy_module((Toy){3, 9, SCHEDULE_ZERO_BUBBLE, .layers = 2}));
  const Stage *stage = &module->plan->stages[2];
  assert_true(find_task(&stage->phases[PHASE_BACKWARD], "d5") <
              find_task(&stage->phases[PHASE_BACKWARD], "d4"));
  assert_true(find_task(&stage->phases[PHASE_WEIGHTS], "dw4") <
              find_task(&stage->phases[PHASE_WEIGHTS], "r4"));
  assert_int_equal(find_buffer(module, "d5")->slots, 3);
  assert_int_equal(find_buffer(module, "h5")->slots, 1); // which no weight gradient reads
  module_free(module);
}

static void a_long_interleaved_timeline_prints_as_a_loop_over_groups(void **state) {
  (void)state;
  Module *module = planned(toy_module((Toy){4, 4002, SCHEDULE_INTERLEAVED, .chunks = 3}));
  char *text = module_text(module);
  assert_has(text, " by 4: ");
  assert_in_range(strlen(text), 0, 50000);
  assert_round_trip(module);
  free(text);
  module_free(module);
}

static StepTime predict(int stages, int microbatches) {
  Module *module = planned(toy_module((Toy){stages, microbatches, SCHEDULE_1F1B, .layers = 400}));
  StepTime time = predict_step(module);
  module_free(module);
  return time;
}

// With equal stages, a pipeline idles for (stages - 1) of (microbatches + stages - 1) turns.
static void the_bubble_shrinks_with_more_microbatches(void **state) {
  (void)state;
  assert_true(predict(1, 8).bubble == 0);
  StepTime few = predict(4, 12), many = predict(4, 57);
  assert_true(fabs(few.bubble - 3.0 / 15) < 0.015);
  assert_true(fabs(many.bubble - 3.0 / 60) < 0.015);
  assert_true(fabs(many.step_seconds / few.step_seconds - 4) < 0.2);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_pipeline_is_sound),
      cmocka_unit_test(random_modules_are_sound),
      cmocka_unit_test(one_f_one_b_alternates_after_its_warm_up),
      cmocka_unit_test(gpipe_takes_every_forward_action_first),
      cmocka_unit_test(a_relay_receives_before_it_sends),
      cmocka_unit_test(buckets_start_when_their_last_gradient_is_complete),
      cmocka_unit_test(a_collective_overlaps_the_work_that_does_not_need_it),
      cmocka_unit_test(a_plan_parses_back),
      cmocka_unit_test(an_endless_step_is_refused),
      cmocka_unit_test(idle_shares_are_those_of_the_papers),
      cmocka_unit_test(the_formula_for_a_step_agrees_with_the_timetable),
      cmocka_unit_test(zero_bubble_delays_only_the_weight_gradients),
      cmocka_unit_test(a_long_interleaved_timeline_prints_as_a_loop_over_groups),
      cmocka_unit_test(the_bubble_shrinks_with_more_microbatches),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
