#include <math.h>
#include <string.h>

#include "ir/builder.h"
#include "plan/module.h"
#include "tests/ir_tools/support.h"

// Frees the module, and returns what its text parses to.
static Module *round_trip(Module *module) {
  Arena arena = {0};
  const char *text = printed(module, &arena);
  Module *parsed = parse_valid(text);
  assert_string_equal(printed(parsed, &arena), text);
  module_free(module);
  arena_free(&arena);
  return parsed;
}

static void test_sample_prints_as_written(void **state) {
  (void)state;
  Arena arena = {0};
  Module *module = parse_valid(sample_text);
  assert_string_equal(printed(module, &arena), sample_text);
  assert_ptr_equal(module_find_dim(module, "k")->alias, module_find_dim(module, "k'"));
  assert_int_equal(module->seed, UINT64_MAX);
  assert_int_equal(module->nodes.items[0]->op, OP_CONST);
  module_free(module);
  arena_free(&arena);
}

static void test_user_text_survives(void **state) {
  (void)state;
  static const char *const texts[] = {"",      "12",        "a b",     "a~2",  "%x",
                                      "\"\\",  "x\n%y = ",  "# a:1",   "over", "caf\xc3\xa9\x01",
                                      "a.dsl", "a.dsl:3\r", "\" : f32"};
  for (int i = 0; i < COUNT_OF(texts); i++) {
    const char *text = texts[i];
    Module *module = module_new(text);
    Builder builder = {module, text, {text, 9, 2, 7}, .region = REGION_FORWARD};
    Shape shape = shape_of(module_add_dim(module, text, 3));
    Node *x = build_leaf(&builder, OP_INPUT, DTYPE_F32, &shape, &(Attributes){.label = text});
    build_report(&builder, REPORT_METRIC, text, build_reduce(&builder, OP_SUM, x, &shape));
    module_finish(module);

    module = round_trip(module);
    const Node *report = module->nodes.items[2];
    assert_string_equal(module->name, text);
    assert_string_equal(module->dims.items[1]->name, text);
    assert_string_equal(report->name, text);
    assert_string_equal(report->attr->label, text);
    assert_string_equal(report->source.file, text);
    assert_int_equal(report->source.line, 9);
    assert_int_equal(report->source.loop, 2);
    assert_int_equal(report->source.iteration, 7);
    module_free(module);
  }
}

static void test_constants_keep_their_bits(void **state) {
  (void)state;
  static const struct {
    DType dtype;
    double number;
  } constants[] = {{DTYPE_F32, 0.1},       {DTYPE_F32, -0.0},      {DTYPE_F32, 1e15},
                   {DTYPE_F32, 0x1p62},    {DTYPE_F32, 5e-324},    {DTYPE_F32, 1.0 / 3},
                   {DTYPE_F32, -INFINITY}, {DTYPE_F32, NAN},       {DTYPE_BF16, 2},
                   {DTYPE_I32, INT32_MIN}, {DTYPE_I32, INT32_MAX}, {DTYPE_BOOL, 1}};
  for (int i = 0; i < COUNT_OF(constants); i++) {
    Module *module = module_new("constants");
    Builder builder = {module, "", .region = REGION_FORWARD};
    Node *constant = build_constant(&builder, constants[i].dtype, constants[i].number);
    build_report(&builder, REPORT_LR, NULL, build_cast(&builder, constant, DTYPE_F32));
    module_finish(module);
    module = round_trip(module);
    assert_int_equal(module->nodes.items[0]->type->dtype, constants[i].dtype);
    assert_memory_equal(&module->nodes.items[0]->attr->number, &constants[i].number,
                        sizeof(double));
    module_free(module);
  }
}

static void test_comments_and_crlf_are_ignored(void **state) {
  (void)state;
  Arena arena = {0};
  Module *module = parse_valid("# a note\r\n\r\nmodule m form elaborated # here too\r\n"
                               "%x = neg 1.5 : f32[]  # f.dsl:2\r\n"
                               "%y = neg %x : f32[]  # \"not: a source");
  assert_contains(printed(module, &arena),
                  "  %x = neg 1.5 : f32[]  # f.dsl:2\n  %y = neg %x : f32[]\n");
  module_free(module);
  arena_free(&arena);
}

static void test_dump_names_its_pass(void **state) {
  (void)state;
  Arena arena = {0};
  Module *module = parse_valid(sample_text);
  Capture out;
  module_dump(module, "comm", capture_open(&out));
  assert_string_equal(dump_pass_name(capture_close(&out, &arena), &arena), "comm");
  assert_null(dump_pass_name(sample_text, &arena));
  module_free(module);
  arena_free(&arena);
}

static void test_errors_have_a_position(void **state) {
  (void)state;
  static const char *const cases[][3] = {
      {"form local", "form locl", "1:20: error: expected one of: elaborated"},
      {"tp 2 pp", "tp 99999 pp", "3:17: error: expected a whole number from 1 to 65536"},
      {"padded 6", "padded 4", "7:18: error: expected a whole number from 5"},
      {"dim k' =", "dim k =", "9:5: error: this dimension is declared twice"},
      {"\"w\"", "\"w", "13:14: error: this string never ends"},
      {"\"w\"", "\"w\\x00\"", "13:16: error: an escape is"},
      {"%w~2 =", "%w =", "14:3: error: %w is defined twice"},
      {"(n, k)", "(n, n)", "14:26: error: this dimension is listed twice"},
      {"along n", "along m", "18:19: error: there is no dimension \"m\""},
      {"lt %i", "less %i", "19:11: error: there is no operation 'less'"},
      {"lt %i, 5", "lt %i", "19:11: error: 'lt' cannot have 1 operand"},
      {"lt %i", "lt %kept", "19:14: error: %kept is not defined before this"},
      {"bool[n@tp]", "bool[n@tp] x", "19:33: error: expected the end of the line"},
      {"f32[batch@micro, n@tp]", "f32[batch@tp, n@tp]", "23:36: error: this type uses the axis tp"},
      {"forward, stage 1", "forward, stage 2", "29:16: error: expected a whole number from 0 to 1"},
      {"{1:4}", "{1:5}", "33:51: error: expected a whole number from 2 to 4"},
      {"for %h", "for %nothing", "43:42: error: %nothing is not defined"},
      {"epilogue, stage 1:", "kernel 1 {", "42:1: error: expected '}'"},
      {"epilogue, stage 1:", "epilog:", "39:1: error: expected a node, a kernel or a heading"},
  };
  Arena arena = {0};
  for (int i = 0; i < COUNT_OF(cases); i++) {
    Capture errors;
    const char *text = replaced(sample_text, cases[i][0], cases[i][1], &arena);
    assert_null(module_parse(text, "t.ir", capture_open(&errors)));
    assert_contains(capture_close(&errors, &arena), arena_printf(&arena, "t.ir:%s", cases[i][2]));
  }
  arena_free(&arena);
}

// Either it is valid and survives a round trip, or there is a message.
static void try_damaged(const char *text) {
  Arena arena = {0};
  Capture errors;
  Module *module = module_parse(text, "t.ir", capture_open(&errors));
  bool valid = module && module_verify(module, errors.file);
  assert_int_equal(valid, !strstr(capture_close(&errors, &arena), "error: "));
  module_free(valid ? round_trip(module) : module);
  arena_free(&arena);
}

static void test_damage_never_crashes(void **state) {
  (void)state;
  static const char intruders[] = "\"\\%\n#-9{@(,\xff";
  Arena arena = {0};
  for (int i = 0; sample_text[i]; i++) {
    try_damaged(arena_strndup(&arena, sample_text, (size_t)i));
    try_damaged(arena_printf(&arena, "%.*s%s", i, sample_text, sample_text + i + 1));
    char *text = arena_strdup(&arena, sample_text);
    text[i] = intruders[i % (int)strlen(intruders)];
    try_damaged(text);
    arena_free(&arena);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(test_sample_prints_as_written),
      cmocka_unit_test(test_user_text_survives),
      cmocka_unit_test(test_constants_keep_their_bits),
      cmocka_unit_test(test_comments_and_crlf_are_ignored),
      cmocka_unit_test(test_dump_names_its_pass),
      cmocka_unit_test(test_errors_have_a_position),
      cmocka_unit_test(test_damage_never_crashes),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
