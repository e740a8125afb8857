// The `offload` pass, and the checks that cover what it adds to a plan.
#include <stdlib.h>
#include <string.h>

#include "passes/passes.h"
#include "tests/plan/support.h"

enum { EVERYTHING = (1 << OFFLOAD_COUNT) - 1 };

static const Toy pipeline = {3, 6, SCHEDULE_1F1B, .layers = 6};

static Module *offloaded(Module *module, unsigned choices) {
  module->options.offload = choices;
  assert_true(pass_schedule(module, stderr) && pass_offload(module, stderr));
  assert_true(plan_check(module, stderr));
  assert_true(pass_memory(module, stderr) && plan_check(module, stderr));
  return module;
}

static void assert_fault(const Module *module, const char *message) {
  char *text = check_messages(module);
  assert_has(text, message);
  free(text);
}

static void random_plans_are_sound(void **state) {
  (void)state;
  int with_host = 0;
  for (uint64_t seed = 0; seed < 700; seed++) {
    Module *module = random_module(seed);
    if (seed % 3 == 0)
      module->options.memory = 1 << 16; // too little to start every fetch early
    offloaded(module, 1 + seed % EVERYTHING);
    with_host += module->plan->stages[0].host_bytes > 0;
    module_free(module);
  }
  assert_true(with_host > 200);
}

static void copies_part_no_sends_from_their_receives(void **state) {
  (void)state;
  for (Schedule schedule = 0; schedule < SCHEDULE_COUNT; schedule++)
    for (int chunks = 1; chunks <= 2; chunks++)
      for (int stages = 2; stages <= 3; stages++)
        module_free(offloaded(toy_module((Toy){stages, 7, schedule, .layers = 2, .chunks = chunks}),
                              EVERYTHING));
}

// Takes out each of the middle stage's tasks of that kind and stream in turn. Returns their number.
static int drop_each(TaskKind kind, Stream stream, const char *message) {
  Module *module = offloaded(toy_module(pipeline), EVERYTHING);
  int dropped = 0;
  for (Phase phase = 0; phase < PHASE_KINDS; phase++) {
    TaskList *tasks = &module->plan->stages[1].phases[phase];
    for (int i = 0; i < tasks->count; i++) {
      Task task = tasks->items[i];
      if (task.kind != kind || task.stream != stream)
        continue;
      tasks->items[i] = (Task){.kind = TASK_WAIT, .stream = STREAM_FETCH};
      assert_fault(module, message);
      tasks->items[i] = task;
      dropped++;
    }
  }
  module_free(module);
  return dropped;
}

static void every_copy_is_needed(void **state) {
  (void)state;
  assert_true(drop_each(TASK_FETCH, STREAM_FETCH, "error") > pipeline.layers);
  assert_true(drop_each(TASK_STORE, STREAM_STORE, "error") > pipeline.layers);
}

static void a_store_must_wait_for_its_value(void **state) {
  (void)state;
  Module *module = offloaded(toy_module(pipeline), EVERYTHING);
  TaskList *tasks = &module->plan->stages[1].phases[PHASE_BACKWARD];
  int i = 0;
  while (tasks->items[i].kind != TASK_WAIT || tasks->items[i].stream != STREAM_STORE)
    i++;
  tasks->items[i].stream = STREAM_COMPUTE;
  assert_fault(module, "nothing orders that");
  module_free(module);
}

static void a_sum_starts_from_zeros_once(void **state) {
  (void)state;
  Module *module = offloaded(toy_module(pipeline), EVERYTHING);
  Stage *stage = &module->plan->stages[0];
  Task *first =
      &stage->phases[PHASE_BACKWARD].items[find_task(&stage->phases[PHASE_BACKWARD], "sum0")];
  first->starts_sum = false;
  assert_fault(module, "backward 0 needs %sum0");
  first->starts_sum = true;
  stage->phases[PHASE_EPILOGUE]
      .items[find_task(&stage->phases[PHASE_EPILOGUE], "sum0")]
      .starts_sum = true;
  assert_fault(module, "its sum is not complete");
  module_free(module);
}

static void a_collective_cannot_reach_the_host(void **state) {
  (void)state;
  Module *module = offloaded(toy_module(pipeline), EVERYTHING);
  TaskList *tasks = &module->plan->stages[0].phases[PHASE_EPILOGUE];
  tasks->items[find_task(tasks, "r0")].staged.count = 0;
  assert_fault(module, "%sum0 is on the host, where the task of %r0 cannot reach it");
  module_free(module);
}

// Kernels between the fetch of the layer's weight and the forward kernel that uses it.
static int fetch_lead(int64_t memory) {
  Module *module = toy_module(pipeline);
  module->options.memory = memory;
  const TaskList *tasks = &offloaded(module, EVERYTHING)->plan->stages[0].phases[PHASE_FORWARD];
  int kernels = 0;
  for (int i = find_task(tasks, "c5"); i < find_task(tasks, "h5"); i++)
    kernels += tasks->items[i].kind == TASK_KERNEL;
  module_free(module);
  return kernels;
}

static void fetches_start_early_where_memory_allows(void **state) {
  (void)state;
  assert_true(fetch_lead(1 << 30) >= 3);
  assert_int_equal(fetch_lead(1 << 10), 0);
}

static void a_second_run_changes_nothing(void **state) {
  (void)state;
  Module *module = offloaded(toy_module(pipeline), EVERYTHING);
  char *before = module_text(module);
  assert_true(pass_offload(module, stderr));
  char *after = module_text(module);
  assert_string_equal(before, after);
  free(before);
  free(after);
  module_free(module);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(random_plans_are_sound),
      cmocka_unit_test(copies_part_no_sends_from_their_receives),
      cmocka_unit_test(every_copy_is_needed),
      cmocka_unit_test(a_store_must_wait_for_its_value),
      cmocka_unit_test(a_sum_starts_from_zeros_once),
      cmocka_unit_test(a_collective_cannot_reach_the_host),
      cmocka_unit_test(fetches_start_early_where_memory_allows),
      cmocka_unit_test(a_second_run_changes_nothing),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
