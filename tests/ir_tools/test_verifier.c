// Each case breaks one rule in a valid module: old text, new text, and the message.
#include "plan/module.h"
#include "tests/ir_tools/support.h"

typedef const char *const Case[3];

static void assert_rejected(Module *module, const char *message) {
  Arena arena = {0};
  Capture errors;
  assert_non_null(module);
  module_verify(module, capture_open(&errors));
  assert_contains(capture_close(&errors, &arena), message);
  module_free(module);
  arena_free(&arena);
}

static void check_cases(const char *valid, const Case *cases, int count) {
  Arena arena = {0};
  module_free(parse_valid(valid));
  for (int i = 0; i < count; i++)
    assert_rejected(module_parse(replaced(valid, cases[i][0], cases[i][1], &arena), "t.ir", stderr),
                    cases[i][2]);
  arena_free(&arena);
}

static void test_operations(void **state) {
  (void)state;
  static const Case cases[] = {
      {"lt %i, 5", "lt %i, 5.0", "%real: its operands must be all floating or all integer"},
      {"lt %i, 5", "lt %i, 5000000000", "a constant must be a scalar that its dtype can hold"},
      {"bool[n@tp]", "i32[n@tp]", "%real: expected bool, found i32"},
      {"bool[n@tp]", "bool[n@tp, k]", "expected the dimensions [n], found [n, k]"},
      {"iota along n", "iota", "%i: it needs a dimension to work along"},
      {"input \"x\"", "input", "%x: it needs a label"},
      {"input \"x\"", "input \"x\" along k", "an input is floating, or integer along a dimension"},
      {"stored (2)", "stored (1)", "its stored axes hold 1 dimensions, and it has 2"},
      {"%w, 0.0 : f32", "%w, 0.0 : bf16", "%h: its operands have different formats"},
      {"send %part : f32", "send %part : bf16", "cannot change the dtype"},
      {"mul %w, 0.5", "mul %w~3, 0.5", "its operand %w~3 has no value"},
      {"mul %w, 0.5", "gradient_of %w", "this form has no 'gradient_of'"},
      {"mul %w, 0.5", "gradient %w \"v\"", "no parameter has its label"},
      {"form local", "form sharded", "%part: this form has no 'reduce_scatter'"},
      {"dp 1 ep 1 cp 1 tp 2 tp_inner", "dp 1 tp 3 tp_inner", "the mesh does not match the options"},
      {"k' for k", "k for k'", "the alias of k' must be a later dimension"},
  };
  check_cases(sample_text, cases, COUNT_OF(cases));
}

static void test_layouts(void **state) {
  (void)state;
  static const Case cases[] = {
      {"send %part", "send %h", "on tp, expected %h to be split along k, found it a partial sum"},
      {"%a = narrow %all", "%a = narrow %got", "expected %got to be replicated, found it split"},
      {" partial sum(n)@tp", "", "%h: on tp, expected %masked to be replicated"},
      {"sum(n)@tp", "max(n)@tp", "no way to split 'dot' gives a result that is a partial max"},
      {"sum(n)@tp", "sum@tp", "no way to split 'dot'"},
      {"reduce_scatter", "all_to_all", "it should turn a split value into one that is split"},
      {"all_gather", "all_reduce", "it should turn a partial value into a replicated one"},
      {"%got across @tp", "%got across @micro@tp", "no collective runs across microbatches"},
      {"padded 6", "padded 7", "it splits n 2 ways, but that is padded to 7"},
      {"i32[n@tp]", "i32[n@dp]", "dp has one rank"},
      {"i32[n@tp]", "i32[n@micro]", "outside a loop everything is replicated on micro"},
      {"accumulate %terms", "accumulate 1.0", "expected 1.0 to be a partial sum"},
      {"%next : f32[n@tp, k]", "%next : f32[n, k@tp]", "must be placed as its target is"},
      {"tanh %b", "tanh %a", "%c: %a has a different window"},
      {"tanh %b : f32[batch@micro, k{1:4}]", "tanh %b : f32[batch@micro, k]", "needs all of k"},
      {"tanh %b", "cumsum %b along k", "'cumsum' cannot work on a window of k"},
      {"%b = narrow %all", "%b = narrow %a", "its window is not inside its operand's"},
      {"concat %a, %c", "concat %c, %a", "expected %c to be the window of k from 0"},
      {"concat %a, %c", "concat %a", "its operands do not fill it"},
      {"i32[n@tp]", "i32[n@tp{2:4}]", "its window is not inside a rank's part"},
  };
  check_cases(sample_text, cases, COUNT_OF(cases));
}

static void test_nested_splits(void **state) {
  (void)state;
  static const char valid[] = "module m form local\noptions dp 2 tp 2\nmesh dp 2 tp 2\n"
                              "dim n = 4\ndim m = 4 padded 6\nprologue:\n"
                              "%i = iota along n : i32[n@dp@tp]\n"
                              "%outer = all_gather %i across @tp : i32[n@dp]\n"
                              "%inner = iota along n : i32[n@tp]\n"
                              "%both = narrow %outer along n : i32[n@dp@tp]\n"
                              "%s = sum %both over n : i32[] partial sum(n)@dp@tp\n"
                              "%t = add %s, 0 : i32[] partial sum@dp@tp\n"
                              "%j = iota along n : i32[n]\n";
  static const Case cases[] = {
      {"@tp : i32[n@dp]", "@dp : i32[n@tp]", "dp cannot change along n while an inner axis"},
      {"narrow %outer", "narrow %inner", "dp cannot change along n while an inner axis"},
      {"add %s, 0", "add %s, 1", "expected 1 to be a partial sum"},
      {"%j = iota along n : i32[n]",
       "%j = iota along n : i32[n]\n%k = rename %j over n onto m : i32[m]", "padded differently"},
  };
  check_cases(valid, cases, COUNT_OF(cases));
}

static void test_regions_and_stages(void **state) {
  (void)state;
  static const Case cases[] = {
      {"mul %w, 0.5", "mul %w~2, 0.5", "%w~2 does not outlive init"},
      {"\nepilogue, stage 1:", "%early = neg %total : f32[]\nepilogue, stage 1:",
       "%total is not complete until its loop has ended"},
      {"\nepilogue, stage 1:", "%t = neg 1.0 : f32[]\nepilogue, stage 1:\n%u = neg %t : f32[]",
       "%t does not outlive its loop"},
      {"epilogue, stage 1:", "backward, stage 1:", "'report' cannot stand in the region backward"},
      {"epilogue, stage 0:", "prologue, stage 0:", "the nodes are not sorted by region"},
      {"epilogue, stage 1:", "epilogue, stage 0:",
       "expected %total on stage 0, found it on stage 1"},
      {"forward, stage 1:", "forward, stage 0:", "in forward, stage 0 cannot send to stage 0"},
      {"receive %sent", "copy %sent", "a send must have one user, a receive"},
      {"%next : f32[n@tp, k]\n", "%next : f32[n@tp, k]\n%late = neg %w : f32[n@tp, k]",
       "%late: it uses %w after the update"},
      {"  %w~2 =", "%v = param \"w\" : f32[n@tp, k]\n%w~2 =", "the same label on the same stage"},
      {"\nprologue", "%again = initialize %w, %w~2 : f32[n@tp, k]\nprologue", "initialized twice"},
  };
  check_cases(sample_text, cases, COUNT_OF(cases));
}

static void test_kernels(void **state) {
  (void)state;
  static const char valid[] = "module m form fused\ndim n = 2\ninit:\n"
                              "%w = param \"w\" : f32[n]\nepilogue:\n"
                              "%first = slice %w along n at 0 : f32[]\n"
                              "kernel 1 {\n%a = add %w, %first : f32[n]\n}\n"
                              "kernel 2 {\n%b = neg %a : f32[n]\n}\n"
                              "kernel 3 {\n%u = update %w, %b : f32[n]\n}\n";
  static const Case cases[] = {
      {"kernel 3", "kernel 1", "the nodes of kernel 1 are not consecutive"},
      {"kernel 2 {\n%b = neg %a : f32[n]\n}", "%b = neg %a : f32[n]", "must be part of a kernel"},
      {"%b = neg", "%s = step : i32[]\n%b = neg", "%s: it cannot be part of a kernel"},
      {"form fused", "form local", "%a: it cannot be part of a kernel"},
      {"epilogue:\n",
       "kernel 1 {\n%i = neg 1 : i32[]\n}\nepilogue:\nkernel 1 {\n%j = neg 1 : i32[]\n}\n",
       "kernel 1 spans two regions or stages"},
      {"%b : f32[n]\n}\n", "%b : f32[n]\n}\n%r = report %first as lr : f32[]",
       "it uses %w after the update %u"},
  };
  check_cases(valid, cases, COUNT_OF(cases));
}

// No text parses to these.
static void test_broken_lists(void **state) {
  (void)state;
  Module *module = parse_valid(sample_text);
  Node *update = module->nodes.items[module->nodes.count - 1], *next = update->operands[1];
  next->operands[0] = next;
  assert_rejected(module, "its operand %next stands after it");

  module = parse_valid(sample_text);
  update = module->nodes.items[module->nodes.count - 1];
  update->operands[1] = node_copy(module, update->operands[1]);
  module->id_limit--;
  assert_rejected(module, "operand 2 of the update '' is not in the list");

  module = parse_valid(sample_text);
  node_set_attributes(module->nodes.items[module->nodes.count - 1], (Attributes){.reverse = true});
  assert_rejected(module, "an attribute that 'update' does not take");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(test_operations),    cmocka_unit_test(test_layouts),
      cmocka_unit_test(test_nested_splits), cmocka_unit_test(test_regions_and_stages),
      cmocka_unit_test(test_kernels),       cmocka_unit_test(test_broken_lists),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
