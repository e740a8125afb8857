// The shape of the backward graph, which the later passes rely on.
#include <limits.h>

#include "passes/passes.h"
#include "tests/step/support.h"

static void backward_nodes_follow_their_forward_nodes_in_reverse(void **state) {
  (void)state;
  Module *module = example_model("moe");
  differentiate(module);
  int previous = INT_MAX;
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    assert_int_not_equal(node->op, OP_STOP_GRADIENT);
    assert_int_equal(node->forward != NULL, node->region == REGION_BACKWARD);
    if (!node->forward)
      continue;
    assert_int_equal(node->forward->region, REGION_FORWARD);
    assert_true(node->forward->id <= previous);
    previous = node->forward->id;
  }
  assert_int_not_equal(previous, INT_MAX);
  module_free(module);
}

static void the_input_gradient_comes_before_the_weight_gradient(void **state) {
  (void)state;
  Module *module = small_model("input x: [n] param gain: [n] = 1 param w: [n, p] = 1\n"
                               "loss l = sin(dot(w, x * gain, n))",
                               NULL);
  differentiate(module);
  int seen = 0;
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    if (node->op == OP_DOT && node->region == REGION_BACKWARD)
      assert_int_equal(node_has(node, module->batch), seen++ == 0);
  }
  assert_int_equal(seen, 2);
  module_free(module);
}

static void frozen_parameters_cost_no_gradient(void **state) {
  (void)state;
  const char *body = "input x: [n] param first: [n, p] = 1 param second: [p, m] = 1\n"
                     "loss l = sin(dot(dot(x, first, n), second, p))";
  static const struct {
    const char *define;
    int matmuls;
  } runs[] = {{NULL, 3}, {"trainable=\"first\"", 2}, {"trainable=\"second\"", 1}};
  for (int i = 0; i < COUNT_OF(runs); i++) {
    Module *module = small_model(body, runs[i].define);
    differentiate(module);
    assert_int_equal(count_in_region(module, OP_DOT, REGION_BACKWARD), runs[i].matmuls);
    module_free(module);
  }
}

static void the_slices_of_a_value_share_one_stack(void **state) {
  (void)state;
  Module *gpt2 = example_model("gpt2"), *llama = example_model("llama");
  differentiate(gpt2);
  differentiate(llama);
  assert_int_equal(count_in_region(gpt2, OP_STACK, REGION_BACKWARD), 2);  // q, k and v together
  assert_int_equal(count_in_region(llama, OP_STACK, REGION_BACKWARD), 4); // q's pairs, and k's
  module_free(gpt2);
  module_free(llama);
}

static void attention_and_its_gradients_stand_together(void **state) {
  (void)state;
  Module *module = example_model("llama");
  differentiate(module);
  assert_int_equal(count_in_region(module, OP_ATTENTION_DV, REGION_BACKWARD), 2);
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    if (node_class(node) != CLASS_ATTENTION || node->op == OP_ATTENTION ||
        node->op == OP_ATTENTION_DQ)
      continue;
    const Node *before = module->nodes.items[i - 1];
    assert_int_equal(before->op, node->op - 1);
    assert_memory_equal(before->operands, node->operands, sizeof(Node *) * node->operand_count);
  }
  module_free(module);
}

static void an_extreme_is_compared_with_the_bits_that_it_came_from(void **state) {
  (void)state;
  Module *module = small_model("input x: [n] param w: [n] = 1 loss l = max(x * w, n)", NULL);
  differentiate(module);
  assert_int_equal(count_in_region(module, OP_EQ, REGION_BACKWARD), 1);
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    if (node->op != OP_EQ)
      continue;
    assert_int_equal(node->operands[0]->op, OP_MATERIALIZE);
    assert_ptr_equal(node->operands[1]->operands[0], node->operands[0]);
  }
  module_free(module);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(backward_nodes_follow_their_forward_nodes_in_reverse),
      cmocka_unit_test(the_input_gradient_comes_before_the_weight_gradient),
      cmocka_unit_test(frozen_parameters_cost_no_gradient),
      cmocka_unit_test(the_slices_of_a_value_share_one_stack),
      cmocka_unit_test(attention_and_its_gradients_stand_together),
      cmocka_unit_test(an_extreme_is_compared_with_the_bits_that_it_came_from),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
