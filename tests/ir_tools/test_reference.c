// Plants faults in what the passes leave, and expects `mlc verify`'s checks to find each one.
#include <string.h>

#include "cli/verify/reference.h"
#include "passes/compile.h"
#include "tests/ir_tools/support.h"

// The key's bias has a true gradient of zero, and the optimizer makes the most of its rounding
// noise. Every reduction in that has an effect.
static const char transformer[] =
    "dim vocab = 7 dim seq = 4 dim embed = 4 dim heads = 2 dim head = 2 dim qkv = 3 dim hidden = "
    "5\n"
    "model m {\n"
    "  input tokens: [seq] of vocab\n"
    "  input targets: [seq] of vocab\n"
    "  param table: [vocab, embed] = normal(1)\n"
    "  let x = take(table, tokens, vocab)\n"
    "  let h = linear(layer_norm(x, embed) as \"ln\", embed, (qkv, heads, head), true, 1) as "
    "\"qkv\"\n"
    "  let y = attention(h[qkv = 0], h[qkv = 1], h[qkv = 2], seq, head, causal = true)\n"
    "  x = x + linear(y, (heads, head), embed, std = 1) as \"out\"\n"
    "  let wide = relu(linear(dropout(x, 0.2), embed, hidden, true, 1) as \"up\")\n"
    "  x = x + linear(wide, hidden, embed, std = 1) as \"down\"\n"
    "  loss next = cross_entropy(dot(x, table, embed), targets, vocab) where targets >= 0\n"
    "}\n"
    "fn normalized(w, g) {\n"
    "  let square = g * g + 1e-30\n"
    "  return w - 0.1 * g * rsqrt(mean(square, axis(w, -1)) + mean(square, dims(w)))\n"
    "}\n"
    "train { batch = 7 steps = 9 optimizer = normalized() lr = 9 clip = 1 }\n";

static Module *compile_through(const Module *elaborated, const char *last) {
  Module *module = module_clone(elaborated);
  for (int i = 0; !i || strcmp(pass_table[i - 1].name, last) != 0; i++)
    assert_true(run_pass(&pass_table[i], module, stderr));
  return module;
}

// What the numbers alone say against the module; "" if they agree.
static const char *objection(const Reference *reference, const Module *module, Arena *arena) {
  Capture errors;
  Agreement agreement;
  bool same = reference_matches(reference, module, "comm", &agreement, capture_open(&errors));
  const char *text = capture_close(&errors, arena);
  assert_int_equal(same, !*text);
  return text;
}

static void bypass(Module *module, int id) {
  Node *dropped = module->nodes.items[id];
  for (int i = id + 1; i < module->nodes.count; i++)
    for (int j = 0; j < module->nodes.items[i]->operand_count; j++)
      if (module->nodes.items[i]->operands[j] == dropped)
        module->nodes.items[i]->operands[j] = dropped->operands[0];
  module_finish(module);
}

static int dropped_id;

static bool drop_collective(Module *module, FILE *errors) {
  (void)errors;
  bypass(module, dropped_id);
  return true;
}

static void test_every_collective_is_missed(void **state) {
  (void)state;
  Options options = default_options();
  options.dp = options.tp = options.pp = 2;
  options.microbatch = 2;
  options.shard[SHARD_TP] = "heads,hidden,vocab,seq";
  Module *elaborated = elaborate_text(transformer, &options);
  Module *local = compile_through(elaborated, "comm");
  Reference reference;
  assert_true(reference_make(&reference, elaborated, stderr));
  Arena arena = {0};
  assert_string_equal(objection(&reference, local, &arena), "");

  const Pass faulty = {"comm", FORM_LOCAL, "", .run = drop_collective};
  int counts[OP_COUNT] = {0};
  for (dropped_id = 0; dropped_id < local->nodes.count; dropped_id++) {
    const Node *node = local->nodes.items[dropped_id];
    if (node_class(node) != CLASS_COLLECTIVE)
      continue;
    counts[node->op]++;
    Module *module = module_clone(local);
    Capture errors;
    assert_false(run_pass(&faulty, module, capture_open(&errors)));
    assert_contains(capture_close(&errors, &arena), "pass 'comm'");
    const char *message = objection(&reference, module, &arena);
    if (!strstr(message, "after the pass 'comm'"))
      fail_msg("node %d, the %s of %s, was not missed", node->id, op_table[node->op].name,
               node->name);
    module_free(module);
  }
  assert_true(counts[OP_ALL_GATHER] && counts[OP_ALL_REDUCE] && counts[OP_REDUCE_SCATTER]);
  arena_free(&arena);
  reference_free(&reference);
  module_free(local);
  module_free(elaborated);
}

static const char *small_model(const char *loss, Arena *arena) {
  return arena_printf(arena,
                      "dim n = 4 dim pick = 2\n"
                      "model m {\n"
                      "  input x: [n]\n"
                      "  param w: [n] = uniform(-1, 1)\n"
                      "  param b: [n] = 0\n"
                      "  loss fit = %s\n"
                      "}\n"
                      "train { batch = 3 steps = 9 optimizer = sgd(momentum = 0.5) lr = 0.125 }\n",
                      loss);
}

static Module *edited(const Module *module, const char *old, const char *replacement) {
  Arena arena = {0};
  Module *result = parse_valid(replaced(printed(module, &arena), old, replacement, &arena));
  arena_free(&arena);
  return result;
}

static void test_first_difference_is_named(void **state) {
  (void)state;
  static const char *const cases[][3] = {
      {", 3.0", ", 3.0000001", "the report 'loss fit' in step 1 differs"},
      {", 3.0", ", nan", "found nan"},
      {"= stop_gradient", "= copy", "the gradient of 'w' in step 1 differs"},
      {" 0.5", " 0.5000001", "the parameter 'w' in step 2 differs"},
  };
  Arena arena = {0};
  Options options = default_options();
  Module *elaborated =
      elaborate_text(small_model("(w * x + b) * stop_gradient(w) * 3", &arena), &options);
  Reference reference;
  assert_true(reference_make(&reference, elaborated, stderr));
  for (int i = 0; i < COUNT_OF(cases); i++) {
    Module *module = edited(elaborated, cases[i][0], cases[i][1]);
    assert_contains(objection(&reference, module, &arena), cases[i][2]);
    module_free(module);
  }
  reference_free(&reference);
  module_free(elaborated);
  arena_free(&arena);
}

// With `old` replaced in the backward pass, unless it is NULL.
static const char *check_slopes(const char *loss, const char *old, const char *replacement,
                                SlopeVerdict expected, Arena *arena) {
  Options options = default_options();
  Module *elaborated = elaborate_text(small_model(loss, arena), &options);
  Reference reference;
  assert_true(reference_make(&reference, elaborated, stderr));
  if (old) {
    Module *faulty = edited(reference.program, old, replacement);
    module_free(reference.program);
    reference.program = faulty;
  }
  Capture errors;
  assert_int_equal(reference_check_slopes(&reference, capture_open(&errors)), expected);
  reference_free(&reference);
  module_free(elaborated);
  return capture_close(&errors, arena);
}

static void test_slopes_allow_for_kinks_and_jumps(void **state) {
  (void)state;
  static const char *const losses[] = {
      "w * stop_gradient(w * x + b)",
      "abs(b) + maximum(b, 0) + max(b, n) + relu(b) + w * x",
      "floor(1000000 * w) * x * b + sign(b) * w",
      "take(w * x, top_k(b * x, n, pick), n)",
  };
  Arena arena = {0};
  for (int i = 0; i < COUNT_OF(losses); i++)
    check_slopes(losses[i], NULL, NULL, SLOPE_AGREES, &arena);
  arena_free(&arena);
}

static void test_slopes_find_a_wrong_rule(void **state) {
  (void)state;
  Arena arena = {0};
  assert_contains(check_slopes("w * x + sin(b + x)", "= cos", "= tanh", SLOPE_DIFFERS, &arena),
                  "after the pass 'autodiff', the gradient of 'b' differs");
  arena_free(&arena);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(test_every_collective_is_missed),
      cmocka_unit_test(test_first_difference_is_named),
      cmocka_unit_test(test_slopes_allow_for_kinks_and_jumps),
      cmocka_unit_test(test_slopes_find_a_wrong_rule),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
