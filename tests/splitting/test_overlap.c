// What the plans of a real model hide behind computation. Every plan here has passed the verifier.
#include "tests/splitting/support.h"

#include <string.h>

#include "cost/estimate.h"
#include "ir/analysis.h"
#include "passes/compile.h"
#include "plan/plan.h"

#include "tests/splitting/models.h"

#define LLAMA                                                                                      \
  "layers=4 vocab=4096 seq=2048 embed=2048 hidden=4096 kv_heads=16 group=1 freq=64 tied=false "    \
  "batch=16"

static Options layout(int dp, int tp, int pp, int zero) {
  Options options = ranks(dp, tp, pp);
  options.precision = PRECISION_BF16;
  options.microbatch = 1;
  options.zero = zero;
  return options;
}

static Module *compile(const char *sizes, Options options) {
  Module *model = elaborate("llama.dsl", sizes, options);
  Module *module = compile_exactly(model, &options, NULL, NULL, stderr);
  assert_non_null(module);
  module_free(model);
  return module;
}

static bool is_collective(const Task *task, Op op, Axis axis) {
  return task->kind == TASK_COLLECTIVE && task->nodes.items[0]->op == op &&
         task->nodes.items[0]->attr->axes == AXIS_BIT(axis);
}

// The matmuls that are listed between a collective and the wait for it.
static int matmuls_beside(const TaskList *tasks, int index) {
  int matmuls = 0;
  uint64_t marks = 0;
  for (const Task *task = tasks->items + index; task < tasks->items + tasks->count; task++) {
    if (task->kind == TASK_RECORD && task->stream == tasks->items[index].stream)
      marks |= UINT64_C(1) << task->event;
    if (task->kind == TASK_WAIT && task->stream == STREAM_COMPUTE && marks >> task->event & 1)
      break;
    matmuls += task->kind == TASK_KERNEL && node_is_heavy(task->nodes.items[0]);
  }
  return matmuls;
}

typedef struct {
  int all, exposed;
} Tally;

static Tally tally(const Module *module, Phase phase, Op op, Axis axis) {
  const TaskList *tasks = &module->plan->stages[0].phases[phase];
  Tally found = {0};
  for (int i = 0; i < tasks->count; i++) {
    if (is_collective(&tasks->items[i], op, axis)) {
      found.all++;
      found.exposed += !matmuls_beside(tasks, i);
    }
  }
  return found;
}

static void zero_1_scatters_in_place_during_the_last_backward_action(void **state) {
  (void)state;
  for (int tp = 1; tp <= 2; tp++) {
    Module *module = compile(LLAMA, layout(4, tp, 1, ZERO_STATE));
    Arena arena = {0};
    const Storage *storage = module_storage(module, &arena);
    const TaskList *tasks = &module->plan->stages[0].phases[PHASE_BACKWARD];
    for (const Task *task = tasks->items; task < tasks->items + tasks->count; task++) {
      if (!is_collective(task, OP_REDUCE_SCATTER, AXIS_DP))
        continue;
      const Node *scatter = task->nodes.items[0];
      assert_int_equal(task->stream, STREAM_BUCKETS);
      assert_int_equal(storage[scatter->id].owner->op, OP_ACCUMULATE);
      assert_int_equal(storage[scatter->id].offset.step[AXIS_DP],
                       type_elements(&module->mesh, scatter->type));
    }
    Tally scatters = tally(module, PHASE_BACKWARD, OP_REDUCE_SCATTER, AXIS_DP);
    assert_true(scatters.all > 16 && scatters.exposed <= 2);
    assert_int_equal(tally(module, PHASE_EPILOGUE, OP_REDUCE_SCATTER, AXIS_DP).all, 0);
    arena_free(&arena);
    module_free(module);
  }
}

// Only the weights of the turn's first matmul have nothing before them.
static void gathers_of_weights_start_ahead_of_their_matmuls(void **state) {
  (void)state;
  for (int zero = ZERO_STATE; zero <= ZERO_PARAMETERS; zero++) {
    Module *module = compile(LLAMA, layout(4, 1, 1, zero));
    assert_int_equal(tally(module, PHASE_PROLOGUE, OP_ALL_GATHER, AXIS_DP).all, 0);
    Tally forward = tally(module, PHASE_FORWARD, OP_ALL_GATHER, AXIS_DP);
    Tally backward = tally(module, PHASE_BACKWARD, OP_ALL_GATHER, AXIS_DP);
    assert_true(forward.all > 16 && forward.exposed <= 4);
    assert_true((backward.all > 16) == (zero == ZERO_PARAMETERS) && backward.exposed <= 1);
    const TaskList *tasks = &module->plan->stages[0].phases[PHASE_FORWARD];
    for (int i = 0; zero < ZERO_PARAMETERS && i < tasks->count; i++)
      if (tasks->items[i].stream != STREAM_COMPUTE || tasks->items[i].kind == TASK_WAIT)
        assert_true(tasks->items[i].first_microbatch_only);
    module_free(module);
  }
}

static void a_scattered_gradient_is_summed_after_the_next_matmul(void **state) {
  (void)state;
  for (int zero = ZERO_GRADIENTS; zero <= ZERO_PARAMETERS; zero++) {
    Module *module = compile(LLAMA, layout(4, 1, 1, zero));
    Tally scatters = tally(module, PHASE_BACKWARD, OP_REDUCE_SCATTER, AXIS_DP);
    assert_true(scatters.all > 16 && scatters.exposed <= 2);
    module_free(module);
  }
}

static void weight_gradients_hide_tensor_parallel_collectives(void **state) {
  (void)state;
  Module *module = compile(LLAMA, layout(1, 4, 1, ZERO_NONE));
  Tally gathers = tally(module, PHASE_BACKWARD, OP_ALL_GATHER, AXIS_TP);
  Tally scatters = tally(module, PHASE_BACKWARD, OP_REDUCE_SCATTER, AXIS_TP);
  assert_true(gathers.all >= 16 && gathers.exposed <= 2);
  assert_true(scatters.all >= 8 && scatters.exposed == 0);
  module_free(module);
}

static void no_bucket_holds_up_a_gradient_on_its_way_back(void **state) {
  (void)state;
  for (int chunks = 1; chunks <= 2; chunks++) {
    Options options = layout(2, 2, 2, ZERO_NONE);
    options.chunks = chunks;
    Module *module = compile(SMALL_LLAMA "batch=8", options);
    for (int s = 0; s < 2; s++) {
      const Stage *stage = &module->plan->stages[s];
      int buckets = 0;
      for (Phase phase = 0; phase < stage->phase_count; phase++) {
        for (int i = 0; i < stage->phases[phase].count; i++) {
          const Task *task = &stage->phases[phase].items[i];
          if (task->kind == TASK_COLLECTIVE && task->nodes.count > 1) {
            assert_int_equal(phase, s ? PHASE_EPILOGUE : PHASE_BACKWARD);
            buckets++;
          }
        }
      }
      assert_true(buckets > 0);
    }
    module_free(module);
  }
}

// Has the compute stream wait for each collective of the body as soon as it starts.
static void expose_collectives(Module *module) {
  Stage *stage = &module->plan->stages[0];
  int event = stage->event_count++;
  for (Phase phase = PHASE_FORWARD; phase < PHASE_EPILOGUE; phase++) {
    TaskList all = stage->phases[phase], *tasks = &stage->phases[phase];
    *tasks = (TaskList){0};
    for (const Task *task = all.items; task < all.items + all.count; task++) {
      LIST_PUSH(&module->arena, *tasks, *task);
      if (task->kind == TASK_COLLECTIVE) {
        LIST_PUSH(&module->arena, *tasks, (Task){TASK_RECORD, task->stream, .event = event});
        LIST_PUSH(&module->arena, *tasks, (Task){TASK_WAIT, STREAM_COMPUTE, .event = event});
      }
    }
  }
}

static void the_predicted_step_shows_the_overlap(void **state) {
  (void)state;
  for (int zero = ZERO_STATE; zero <= ZERO_PARAMETERS; zero++) {
    Module *module = compile(LLAMA, layout(8, 1, 1, zero));
    double overlapped = predict_step(module).step_seconds;
    expose_collectives(module);
    assert_true(overlapped < 0.9 * predict_step(module).step_seconds);
    module_free(module);
  }
}

// Turns the first such task of a part into a record that nothing waits for.
static void drop_wait(Stage *stage, Phase phase, bool first_microbatch_only) {
  Task *task = stage->phases[phase].items;
  while (task->kind != TASK_WAIT || task->stream != STREAM_COMPUTE ||
         task->first_microbatch_only != first_microbatch_only)
    task++;
  *task = (Task){.kind = TASK_RECORD, .event = stage->event_count++};
}

static void the_checks_notice_a_gather_or_a_scatter_that_is_not_waited_for(void **state) {
  (void)state;
  for (int scatters = 0; scatters < 2; scatters++) {
    Module *module = compile(SMALL_LLAMA "batch=6", layout(2, 1, 1, ZERO_STATE));
    drop_wait(&module->plan->stages[0], scatters ? PHASE_EPILOGUE : PHASE_FORWARD, !scatters);
    char message[512] = "";
    FILE *errors = fmemopen(message, sizeof message, "w");
    assert_false(plan_check(module, errors));
    fclose(errors);
    assert_non_null(strstr(message, "nothing orders that"));
    module_free(module);
  }
}

static void every_schedule_overlaps_soundly_with_offload_too(void **state) {
  (void)state;
  static const unsigned offloads[] = {0, 1U << OFFLOAD_OPTIMIZER | 1U << OFFLOAD_ACTIVATIONS,
                                      1U << OFFLOAD_PARAMS};
  int variant = 0;
  for (Schedule schedule = 0; schedule < SCHEDULE_COUNT; schedule++) {
    for (int zero = ZERO_STATE; zero <= ZERO_PARAMETERS; zero++) {
      for (int i = 0; i < COUNT_OF(offloads); i++, variant++) {
        Options options = layout(2, 1 + variant % 2, 2, zero);
        options.schedule = schedule;
        options.chunks = schedule == SCHEDULE_INTERLEAVED || variant % 4 == 3 ? 2 : 1;
        options.offload = offloads[i];
        module_free(compile(SMALL_LLAMA "batch=6", options));
      }
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(zero_1_scatters_in_place_during_the_last_backward_action),
      cmocka_unit_test(gathers_of_weights_start_ahead_of_their_matmuls),
      cmocka_unit_test(a_scattered_gradient_is_summed_after_the_next_matmul),
      cmocka_unit_test(weight_gradients_hide_tensor_parallel_collectives),
      cmocka_unit_test(no_bucket_holds_up_a_gradient_on_its_way_back),
      cmocka_unit_test(the_predicted_step_shows_the_overlap),
      cmocka_unit_test(the_checks_notice_a_gather_or_a_scatter_that_is_not_waited_for),
      cmocka_unit_test(every_schedule_overlaps_soundly_with_offload_too),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
