// Which transfers of a run form a send/receive group.
#include "tests/plan/support.h"

enum { MAX_STAGES = 3, MAX_TRANSFERS = 4 };

// The node of the next send from one stage to another, or of its receive.
static Node *next_node(Module *module, Node **receives, int *taken, bool sends) {
  Node **receive = &receives[(*taken)++];
  if (!*receive) {
    *receive = node_new(module, OP_RECEIVE, 1);
    (*receive)->operands[0] = node_new(module, OP_SEND, 0);
  }
  return sends ? (*receive)->operands[0] : *receive;
}

// A stage is a text: a digit sends to that stage, a, b and c receive from 0, 1 and 2, and a space
// is work. Each expected text has a digit for the group of each transfer.
static void expect_groups(int count, const char *const *texts, const char *const *expected) {
  Module *module = module_new("groups");
  Stage stages[MAX_STAGES];
  Node *receives[MAX_STAGES][MAX_STAGES][MAX_TRANSFERS] = {0};
  module->plan = &(Plan){.stage_count = count, .stages = stages};
  for (int s = 0; s < count; s++) {
    int taken[2][MAX_STAGES] = {0};
    stages[s] = stage_new(module);
    LIST_PUSH(&module->arena, stages[s].timeline, (Action){.phase = PHASE_FORWARD});
    for (const char *c = texts[s]; *c; c++) {
      Task task = {.kind = *c == ' ' ? TASK_KERNEL : *c < 'a' ? TASK_SEND : TASK_RECEIVE};
      if (task_is_transfer(&task)) {
        const bool sends = task.kind == TASK_SEND;
        const int peer = task.peer = *c - (sends ? '0' : 'a');
        Node **link = sends ? receives[s][peer] : receives[peer][s];
        Node *node = next_node(module, link, &taken[sends][peer], sends);
        LIST_PUSH(&module->arena, task.nodes, node);
      }
      LIST_PUSH(&module->arena, stages[s].phases[PHASE_FORWARD], task);
    }
  }
  const GroupList *groups = plan_groups(module, 0, &module->arena);
  for (int s = 0; s < count; s++) {
    char found[2 * MAX_TRANSFERS] = "";
    for (int i = 0; i < groups[s].count; i++)
      found[i] = (char)('0' + groups[s].items[i]);
    assert_string_equal(found, expected[s]);
  }
  module_free(module);
}

static void a_send_and_its_answer_are_in_different_groups(void **state) {
  (void)state;
  expect_groups(2, (const char *[]){" 11bb ", "aa 00"}, (const char *[]){"0011", "0000"});
}

static void neighbours_that_send_to_each_other_share_a_group(void **state) {
  (void)state;
  expect_groups(2, (const char *[]){" 1 1b b ", "a 0a 0"}, (const char *[]){"0000", "0000"});
}

static void groups_are_in_the_order_in_which_their_partners_come(void **state) {
  (void)state;
  expect_groups(3, (const char *[]){"b2", "c 0", "a 1"}, (const char *[]){"20", "00", "00"});
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_send_and_its_answer_are_in_different_groups),
      cmocka_unit_test(neighbours_that_send_to_each_other_share_a_group),
      cmocka_unit_test(groups_are_in_the_order_in_which_their_partners_come),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
