// Which transfers of a run belong together.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "runtime/step/meetings.h"

enum { MOST_STAGES = 3, MOST_TASKS = 16 };

// A stage is a text: a digit sends to that stage, a, b and c receive from 0, 1 and 2, and a space
// is work. Each expected text has a digit for the meeting of each transfer.
static void expect_meetings(int count, const char *const *texts, const char *const *expected) {
  MlcTask tasks[MOST_STAGES][MOST_TASKS] = {0};
  MlcTurn turns[MOST_STAGES];
  MlcStage stages[MOST_STAGES];
  for (int s = 0; s < count; s++) {
    for (int i = 0; texts[s][i]; i++)
      if (texts[s][i] >= 'a')
        tasks[s][i] = (MlcTask){MLC_TASK_RECEIVE, .index = texts[s][i] - 'a'};
      else if (texts[s][i] != ' ')
        tasks[s][i] = (MlcTask){MLC_TASK_SEND, .index = texts[s][i] - '0'};
    turns[s] = (MlcTurn){.task_count = (int)strlen(texts[s])};
    stages[s] = (MlcStage){.tasks = tasks[s], .turn_count = 1, .turns = &turns[s]};
  }
  MlcProgram program = {.axis_size = {1}, .stage_count = count, .stages = stages};
  for (int s = 0; s < count; s++) {
    int *meetings = meetings_find(&program, s, 0);
    for (int i = 0; expected[s][i]; i++)
      assert_int_equal(meetings[i], expected[s][i] - '0');
    free(meetings);
  }
}

static void a_send_and_its_answer_meet_apart(void **state) {
  (void)state;
  expect_meetings(2, (const char *[]){" 11bb ", "aa 00"}, (const char *[]){"1122", "1122"});
}

static void neighbours_that_send_to_each_other_meet_once(void **state) {
  (void)state;
  expect_meetings(2, (const char *[]){" 1 1b b ", "a 0a 0"}, (const char *[]){"1223", "1223"});
}

static void a_run_meets_in_the_order_in_which_its_partners_come(void **state) {
  (void)state;
  expect_meetings(3, (const char *[]){"b2", "c 0", "a 1"}, (const char *[]){"31", "23", "12"});
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_send_and_its_answer_meet_apart),
      cmocka_unit_test(neighbours_that_send_to_each_other_meet_once),
      cmocka_unit_test(a_run_meets_in_the_order_in_which_its_partners_come),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
