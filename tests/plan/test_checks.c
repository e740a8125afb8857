// Plants faults in sound plans. The checks must find each, and say what it is.
#include <stdlib.h>
#include <string.h>

#include "passes/passes.h"
#include "plan/module.h"
#include "tests/plan/support.h"

static const Toy pipeline = {3, 200, SCHEDULE_1F1B, .layers = 2};

static void assert_fault(Module *module, const char *message) {
  char *text = check_messages(module);
  assert_has(text, message);
  free(text);
  module_free(module);
}

static TaskList *tasks_of(const Module *module, int stage, Phase phase) {
  return &module->plan->stages[stage].phases[phase];
}

static void remove_task(TaskList *tasks, int index) {
  tasks->count--;
  memmove(&tasks->items[index], &tasks->items[index + 1],
          sizeof(Task) * (size_t)(tasks->count - index));
}

static void swap_tasks(TaskList *tasks, const char *a, const char *b) {
  int i = find_task(tasks, a), j = find_task(tasks, b);
  Task task = tasks->items[i];
  tasks->items[i] = tasks->items[j];
  tasks->items[j] = task;
}

static int find_action(const Stage *stage, Phase phase, int microbatch) {
  int i = 0;
  while (stage->timeline.items[i].phase != phase ||
         stage->timeline.items[i].microbatch != microbatch)
    i++;
  return i;
}

static void swap_with_next_action(Stage *stage, Phase phase, int microbatch) {
  Action *action = &stage->timeline.items[find_action(stage, phase, microbatch)], first = action[0];
  action[0] = action[1];
  action[1] = first;
}

static void every_wait_is_needed(void **state) {
  (void)state;
  Module *module = planned(toy_module(pipeline));
  int dropped = 0;
  for (Phase phase = PHASE_FORWARD; phase <= PHASE_BACKWARD; phase++) {
    const TaskList *tasks = tasks_of(module, 1, phase);
    for (int i = 0; i < tasks->count; i++) {
      if (tasks->items[i].kind != TASK_WAIT)
        continue;
      Module *faulty = planned(toy_module(pipeline));
      remove_task(tasks_of(faulty, 1, phase), i);
      assert_fault(faulty, "nothing orders that");
      dropped++;
    }
  }
  assert_int_equal(dropped, 6);
  module_free(module);
}

static void buckets_must_be_awaited(void **state) {
  (void)state;
  Module *module = planned(toy_module((Toy){1, 4, .layers = 2}));
  assert_int_equal(tasks_of(module, 0, PHASE_EPILOGUE)->items[1].kind, TASK_WAIT);
  remove_task(tasks_of(module, 0, PHASE_EPILOGUE), 1);
  assert_fault(module, "epilogue reads %sum1, and nothing orders that");
}

static void a_bucket_cannot_start_before_its_sum_is_complete(void **state) {
  (void)state;
  Module *module = planned(toy_module(pipeline));
  TaskList *backward = tasks_of(module, 0, PHASE_BACKWARD);
  int addition = find_task(backward, "sum0");
  LIST_PUSH(&module->arena, *backward, backward->items[addition]);
  remove_task(backward, addition);
  assert_fault(module, "backward 199 needs %sum0, but its sum is not complete");
}

static void a_bucket_must_be_one_range(void **state) {
  (void)state;
  Module *module = planned(toy_module(pipeline));
  find_buffer(module, "sum0")->offset += BUFFER_ALIGNMENT;
  assert_fault(module, "%sum0 does not follow");
}

static void sums_must_be_zeroed(void **state) {
  (void)state;
  Module *module = planned(toy_module(pipeline));
  tasks_of(module, 0, PHASE_ZERO)->items[0].nodes.count--;
  assert_fault(module, "needs %sum0, but its buffer holds no sum to add to");
}

static void overlapping_buffers_are_found(void **state) {
  (void)state;
  const struct {
    const char *moved, *onto;
    int64_t further;
    const char *message;
  } cases[] = {
      {"dw1", "data", 2 * 4096, "needs %data, but %dw1 has overwritten it"}, // its last slot
      {"dw1", "c1", 1024, "needs %c1, but %dw1 has overwritten it"},
      {"h2", "g2", 0, "forward 0 writes %h2, and nothing orders that after the last use of %g2"},
      {"dx1", "h3", 0, "writes %dx1, and nothing orders that after the last use of %h3"},
      {"loss", "m4", 0, "needs %m4, but %loss has overwritten it"},
  };
  for (int i = 0; i < COUNT_OF(cases); i++) {
    Module *module = planned(toy_module(pipeline));
    find_buffer(module, cases[i].moved)->offset =
        find_buffer(module, cases[i].onto)->offset + cases[i].further;
    assert_fault(module, cases[i].message);
  }
}

static void a_buffer_must_be_inside_the_arena(void **state) {
  (void)state;
  Module *module = planned(toy_module(pipeline));
  module->plan->stages[1].arena_bytes--;
  assert_fault(module, "not inside the arena");
}

static void a_value_in_flight_needs_slots(void **state) {
  (void)state;
  Module *module = planned(toy_module(pipeline));
  find_buffer(module, "h0")->slots--;
  assert_fault(module, "3 microbatches need %h0 at once, and it has slots for 2");
}

static void overlapping_steps_need_double_buffers(void **state) {
  (void)state;
  const Toy toy = {3, 4, .schedule = SCHEDULE_2BW};
  Module *module = planned(toy_module(toy));
  find_buffer(module, "c1")->double_buffered = false;
  assert_fault(module, "needs %c1, but its buffer holds another step's");
  module = planned(toy_module(toy));
  find_buffer(module, "loss")->offset = find_buffer(module, "x2")->offset;
  assert_fault(module, "needs %x2, but %loss has overwritten it");
}

static void swapped_or_missing_tasks_are_found(void **state) {
  (void)state;
  Module *module = planned(toy_module(pipeline));
  swap_tasks(tasks_of(module, 0, PHASE_BACKWARD), "dw1", "sum1");
  assert_fault(module, "backward 0 needs %dw1");
  module = planned(toy_module(pipeline));
  remove_task(tasks_of(module, 2, PHASE_EPILOGUE),
              find_task(tasks_of(module, 2, PHASE_EPILOGUE), "new_weight"));
  assert_fault(module, "has no task");
}

static void a_fault_deep_in_the_timeline_is_found(void **state) {
  (void)state;
  Module *module = planned(toy_module(pipeline));
  swap_with_next_action(&module->plan->stages[2], PHASE_FORWARD, 117);
  assert_fault(module, "backward 117 comes before its forward action");
  module = planned(toy_module(pipeline));
  module->plan->stages[0]
      .timeline.items[find_action(module->plan->stages, PHASE_FORWARD, 117)]
      .microbatch++;
  assert_fault(module, "forward 118 is out of order");
}

static void neighbours_that_both_send_deadlock(void **state) {
  (void)state;
  Module *module = planned(toy_module((Toy){2, 4, .schedule = SCHEDULE_1F1B}));
  Task end_of_run = {.kind = TASK_RECORD, .stream = STREAM_COMMUNICATION};
  LIST_PUSH(&module->arena, *tasks_of(module, 0, PHASE_FORWARD), end_of_run);
  LIST_PUSH(&module->arena, *tasks_of(module, 1, PHASE_BACKWARD), end_of_run);
  assert_fault(module, "deadlocks, where\n"
                       "  stage 0, in forward 1, sends %up0 to stage 1\n"
                       "  stage 1, in backward 0, sends %down1 to stage 0\n");
}

static void a_relay_needs_a_spare_slot(void **state) {
  (void)state;
  Module *module = planned(toy_module((Toy){3, 4, SCHEDULE_GPIPE, .relays = true}));
  find_buffer(module, "x1")->slots = 1;
  assert_fault(module, "2 microbatches need %x1 at once");
}

static void a_send_must_meet_its_own_receive(void **state) {
  (void)state;
  Module *module = module_parse("module t form fused\noptions pp 2\n"
                                "epilogue:\n"
                                "%a = step : i32[]\n%b = step : i32[]\n"
                                "%send_a = send %a : i32[]\n%send_b = send %b : i32[]\n"
                                "epilogue, stage 1:\n"
                                "%got_b = receive %send_b : i32[]\n"
                                "%got_a = receive %send_a : i32[]\n",
                                "test", stderr);
  assert_non_null(module);
  swap_tasks(tasks_of(planned(module), 1, PHASE_EPILOGUE), "got_a", "got_b");
  assert_fault(module, "a send meets the wrong receive\n"
                       "  stage 0, in epilogue, sends %send_a to stage 1\n"
                       "  stage 1, in epilogue, receives %got_b from stage 0\n");
}

static void a_strided_view_cannot_be_gathered(void **state) {
  (void)state;
  Module *module = module_parse("module t form fused\ndim n = 4\ndim pair = 2\n"
                                "forward:\n"
                                "%x = input \"x\" : f32[n, pair]\n"
                                "%odd = slice %x along pair at 1 : f32[n]\n"
                                "%all = all_gather %odd across @tp : f32[n]\n",
                                "test", stderr);
  assert_non_null(module);
  assert_true(pass_schedule(module, stderr));
  assert_fault(module, "the operand of %all is not dense");
}

// A dump may be edited by hand, so nothing in it may crash the parser or the checks.
static void a_damaged_dump_gets_a_message(void **state) {
  (void)state;
  Module *module = planned(toy_module((Toy){2, 3, .schedule = SCHEDULE_1F1B}));
  char *text = module_text(module);
  FILE *errors = fopen("/dev/null", "w");
  int refused = 0, tried = 0;
  for (char *digit = strstr(text, "\nplan\n"); digit && *digit; digit++) {
    if (*digit < '0' || *digit > '9')
      continue;
    char original = *digit;
    *digit = original == '1' ? '0' : '1';
    Module *parsed = module_parse(text, "dump", errors);
    refused += !parsed || !plan_check(parsed, errors);
    tried++;
    module_free(parsed);
    *digit = original;
  }
  assert_in_range(refused, tried / 2, tried); // the rest are in comments, or harmless
  fclose(errors);
  free(text);
  module_free(module);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_wait_is_needed),
      cmocka_unit_test(buckets_must_be_awaited),
      cmocka_unit_test(a_bucket_cannot_start_before_its_sum_is_complete),
      cmocka_unit_test(a_bucket_must_be_one_range),
      cmocka_unit_test(sums_must_be_zeroed),
      cmocka_unit_test(overlapping_buffers_are_found),
      cmocka_unit_test(a_buffer_must_be_inside_the_arena),
      cmocka_unit_test(a_value_in_flight_needs_slots),
      cmocka_unit_test(overlapping_steps_need_double_buffers),
      cmocka_unit_test(swapped_or_missing_tasks_are_found),
      cmocka_unit_test(a_fault_deep_in_the_timeline_is_found),
      cmocka_unit_test(neighbours_that_both_send_deadlock),
      cmocka_unit_test(a_relay_needs_a_spare_slot),
      cmocka_unit_test(a_send_must_meet_its_own_receive),
      cmocka_unit_test(a_strided_view_cannot_be_gathered),
      cmocka_unit_test(a_damaged_dump_gets_a_message),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
