// What elaboration leaves in the module besides values: names, shapes, state, files and options.
#include <string.h>

#include "support/globs.h"
#include "tests/frontend/support.h"

static void labels_build_stored_names(void **state) {
  Bench *bench = *state;
  const Module *module = accepted(
      bench,
      model_with(bench,
                 "for i in 0..2 { x = outer(scale(x) as \"arg{i}\") as \"{kind}.{i}\" }\n"
                 "x = scale(x) as \"\"",
                 "const kind = \"h\"\n"
                 "fn scale(y) { param gain: [] = 1 return y * gain }\n"
                 "fn outer(y) { param tied as shared \"/all.gain\": [] = 1\n"
                 "              return tied * scale(scale(y) as \"in\") as shared \"/top\" }"));
  const char *names[] = {"w",           "arg0.gain",   "arg1.gain", "all.gain",
                         "h.0.in.gain", "h.1.in.gain", "top.gain",  "gain"};
  assert_int_equal(count_nodes(module, OP_PARAM), COUNT_OF(names));
  assert_int_equal(count_nodes(module, OP_INITIALIZE), COUNT_OF(names));
  for (int i = 0; i < COUNT_OF(names); i++)
    find_node(module, OP_PARAM, names[i]);
}

static void nodes_record_the_outermost_long_loop(void **state) {
  Bench *bench = *state;
  const Module *module = accepted(
      bench, model_with(bench,
                        "for i in 0..2 { for j in 3..8 { x = deep(x) as \"{i}.{j}\" } }\n"
                        "x = scale(x) as \"last\"",
                        "fn deep(y) { for k in 0..6 { y = scale(y) as \"{k}\" } return y }\n"
                        "fn scale(y) { param gain: [] = 1 return y * gain }"));
  const char *labels[] = {"0.3.0.gain", "0.7.5.gain", "1.4.2.gain", "last.gain"};
  const int expected[][2] = {{1, 0}, {1, 4}, {2, 1}, {0, 0}};
  for (int i = 0; i < COUNT_OF(labels); i++) {
    Source source = find_node(module, OP_PARAM, labels[i])->source;
    assert_int_equal(source.loop, expected[i][0]);
    assert_int_equal(source.iteration, expected[i][1]);
  }
}

static void a_frozen_call_copies_only_what_is_trained(void **state) {
  Bench *bench = *state;
  const Module *module =
      accepted(bench, model_with(bench, "x = scale(x) as frozen \"old\" - scale(x)",
                                 "fn scale(y) { param kept: [] = 1 param gain: [] = normal(1)\n"
                                 "              return dropout(y, 0.5) * kept * gain }\n"
                                 "train { trainable = \"*gain\" }"));
  assert_int_equal(count_nodes(module, OP_PARAM), 4);
  assert_int_equal(count_nodes(module, OP_GRADIENT_OF), 1);
  assert_int_equal(count_nodes(module, OP_RANDOM), 5); // two for each normal, and one mask
  assert_near(initial_value(bench, module, "old.gain")->data[0],
              initial_value(bench, module, "gain")->data[0], 0, "the copy");
}

static void the_words_of_exports_are_names_too(void **state) {
  Bench *bench = *state;
  const Module *module = accepted(
      bench, model_with(bench,
                        "let export = config(2) export # it goes on\n = export + frozen\n"
                        "config \"k.{export}\" = parameter(export) export w = export",
                        "const frozen = 1 fn config(config) { config = 2 * config return config }\n"
                        "fn parameter(edited) { return edited / 2 }"));
  assert_int_equal(module->exports.config.count, 1);
  assert_string_equal(module->exports.config.items->key, "k.5");
  assert_string_equal(module->exports.config.items->json, "2.5");
}

static void config_statements_are_no_part_of_what_a_run_records(void **state) {
  Bench *bench = *state;
  const char *stated = "config \"a\" = (1) config \"b\" = a if true { config \"c\" = -2 } x = -x";
  const Module *with = accepted(bench, model_with(bench, stated, ""));
  const Module *without = accepted(bench, model_with(bench, "if true {} x = -x", ""));
  assert_int_equal(with->written.count, without->written.count);
  for (int i = 0; i < with->written.count; i++)
    assert_string_equal(with->written.items[i].tokens, without->written.items[i].tokens);
}

// Model files hold these numbers, so they must never change.
static void checksums_count_tokens_and_follow_calls(void **state) {
  Bench *bench = *state;
  const char *texts[] = {"fn f(y) { return g(y) } fn g(y) { return relu(y) } fn h() { return 1 }",
                         "fn g(y) {\n  return relu( y ) # so\n}\nfn f(y) { return g(y) }"};
  for (int i = 0; i < COUNT_OF(texts); i++) {
    ModelRequest request = {.path = "m.dsl", .text = model_with(bench, "", texts[i])};
    assert_string_equal(frontend_checksums(&request, "f", &bench->arena, stderr),
                        "95087b0a efbcb2ee");
  }
}

static void shapes_keep_their_stored_axes(void **state) {
  Bench *bench = *state;
  const Module *module = accepted(bench, model_with(bench,
                                                    "input image: [(c, a), b]\n"
                                                    "param p: [c, (b, a)] = 0\n"
                                                    "param same: [dims(p)] = 0\n"
                                                    "param sorted: [dims(p * x)] = 0\n"
                                                    "param last: [axis(p, -1)] = rank(p)",
                                                    ""));
  Dim *a = module_find_dim(module, "a"), *b = module_find_dim(module, "b");
  Dim *c = module_find_dim(module, "c");
  const struct {
    Op op;
    const char *label;
    Shape shape;
    int8_t axes[MAX_RANK];
  } cases[] = {
      {OP_INPUT, "image", {4, false, {module->batch, c, a, b}}, {1, 2, 1}},
      {OP_PARAM, "p", {3, false, {c, b, a}}, {1, 2}},
      {OP_PARAM, "same", {3, false, {c, b, a}}, {3}},
      {OP_PARAM, "sorted", {3, false, {a, b, c}}, {3}},
      {OP_PARAM, "last", {2, false, {b, a}}, {2}},
  };
  for (int i = 0; i < COUNT_OF(cases); i++) {
    const Node *node = find_node(module, cases[i].op, cases[i].label);
    assert_true(shape_same_order(&node->type->shape, &cases[i].shape));
    assert_memory_equal(node->attr->stored.dims_in_axis, cases[i].axes, MAX_RANK);
  }
  assert_near(initial_value(bench, module, "last")->data[0], 2, 0, "rank");
}

static void nodes_have_the_model_s_names_and_lines(void **state) {
  Bench *bench = *state;
  const Module *module =
      accepted(bench, model_with(bench, "x = layer(x) as \"h.0\"",
                                 "fn layer(y) {\nlet h =\ngelu(y)\nreturn tanh(h) }"));
  const Node *in_prelude = find_node(module, OP_ERF, NULL);
  assert_string_equal(in_prelude->name, "h.0.h");
  assert_string_equal(in_prelude->source.file, "m.dsl");
  assert_int_equal(in_prelude->source.line, 7);
  assert_string_equal(find_node(module, OP_TANH, NULL)->name, "h.0");
  assert_string_equal(module->name, "m");
}

static uint64_t dropout_key(Bench *bench, const char *before) {
  const char *body = arena_printf(&bench->arena, "let unused = %s x = dropout(x, 0.5)", before);
  return find_node(accepted(bench, model_with(bench, body, "")), OP_RANDOM, NULL)->attr->key;
}

static void dropout_is_keyed_by_label_and_count(void **state) {
  Bench *bench = *state;
  assert_int_equal(dropout_key(bench, "dropout(x, 0)"), dropout_key(bench, "dropout(x, 0.1)"));
  assert_int_not_equal(dropout_key(bench, "dropout(x, 0)"), dropout_key(bench, "0"));
  assert_int_equal(dropout_key(bench, "dropout(x, 0.1) as \"other\""), dropout_key(bench, "0"));
  const Module *off = accepted(bench, model_with(bench, "x = dropout(x, 0)", ""));
  assert_int_equal(count_nodes(off, OP_RANDOM), 0);
}

static Module *with_define(Bench *bench, const char *text, const char *define) {
  return attempt(bench, (ModelRequest){.text = text, .defines = &define, .define_count = 1});
}

static void only_trained_parameters_get_state(void **state) {
  Bench *bench = *state;
  const char *text = model_with(bench, "param frozen: [a] = 0 param p as \"w.m\": [a] = 0",
                                "train { trainable = \"* !fro?en\" }");
  const Module *module = with_define(bench, text, "optimizer = adamw()");
  assert_int_equal(count_nodes(module, OP_GRADIENT_OF), 2);
  assert_int_equal(count_nodes(module, OP_STATE), 4);
  assert_int_equal(count_nodes(module, OP_UPDATE), 6);
  assert_string_equal(find_node(module, OP_STATE, "w.v")->attr->stored.owner, "w");
  assert_string_equal(find_node(module, OP_STATE, "w.m_")->attr->stored.owner, "w");
}

static void state_may_take_the_old_value_of_other_state(void **state) {
  Bench *bench = *state;
  const char *text = model_with(bench, "",
                                "fn swap(p, g) { state one: [dims(p)] state other: [dims(p)]\n"
                                "  let old = one one = other other = old return p }");
  assert_int_equal(count_nodes(with_define(bench, text, "optimizer=swap()"), OP_COPY), 3);
}

static void globs_select_by_the_last_match(void **state) {
  (void)state;
  assert_true(globs_select("h.*.weight", "h.0.mlp.weight"));
  assert_false(globs_select("h.*.weight", "h.0.weights"));
  assert_false(globs_select("*  !*embed*", "model.embed_tokens"));
  assert_true(globs_select("* !h.* h.1?.*", "h.11.bias"));
  assert_false(globs_select("!bias", "weight"));
  assert_true(globs_select("caf? [a]", "caf\xC3\xA9"));
  assert_true(globs_select("[a]", "[a]"));
  assert_false(globs_select("", "w"));
}

static void defines_replace_expressions(void **state) {
  Bench *bench = *state;
  const char *defines[] = {"c=100", "c = 2 * n", "n=b + 1", "clip=0.5", "seed=7", "batch=a"};
  const Module *module =
      attempt(bench, (ModelRequest){.text = model_with(bench, "", "const n = 1/0"),
                                    .defines = defines,
                                    .define_count = COUNT_OF(defines)});
  assert_non_null(module);
  assert_int_equal(module_find_dim(module, "c")->size, 8);
  assert_int_equal(module->batch->padded, 2);
  assert_int_equal(module->seed, 7);
  assert_true(module->clip == 0.5);
}

static void a_wrong_define_is_told_from_a_wrong_model(void **state) {
  Bench *bench = *state;
  const char *text = model_with(bench, "", "const layers = 2 dim half = c / 2");
  const struct {
    const char *define, *message;
    bool at_fault;
  } cases[] = {
      {"layer=3", "no const, dim or setting named 'layer'", true},
      {"layer=3", "did you mean 'layers'?", true},
      {"layers", "expected '='", true},
      {"", "expected a name", true},
      {"layers=1 const more = 2", "expected the end of the input", true},
      {"trainable=w*", "a string keeps its quotes", true},
      {"c=0", "-D:1:3: error: the size of 'c' must be a positive whole number", true},
      {"optimizer=adam()", "did you mean 'adamw'?", true},
      {"optimizer=sgd(momentum = \"high\")", "must be a number or a tensor", true},
      {"optimizer=sgd", "'optimizer' must be a call", true},
      {"optimizer=relu()", "a parameter and its gradient", true},
      {"lr=-1", "'lr' must be a finite number of at least 0", true},
      {"steps=1e10", "'steps' must be at most 2147483647", true},
      {"c=5", "the size of 'half' must be a positive whole number, but is 2.5", false},
  };
  for (int i = 0; i < COUNT_OF(cases); i++) {
    assert_refused(bench, (ModelRequest){NULL, text, &cases[i].define, 1}, cases[i].message);
    assert_int_equal(bench->define_at_fault, cases[i].at_fault);
  }
}

static ModelRequest file_of(Bench *bench, const char *name, const char *text) {
  return (ModelRequest){.path = write_file(bench, name, text, strlen(text))};
}

static void an_importer_s_definitions_win(void **state) {
  Bench *bench = *state;
  file_of(bench, "base.dsl", model_with(bench, "param p: [] = f() + c", "fn f() { return 1 }"));
  file_of(bench, "left.dsl", "import \"base.dsl\" fn f() { return 10 }");
  file_of(bench, "right.dsl", "import \"./base.dsl\" fn f() { return 20 }");
  const Module *module =
      attempt(bench, file_of(bench, "top.dsl",
                             "fn f() { return 30 } dim c = 5 train { steps = 3 }\n"
                             "import \"left.dsl\" import \"right.dsl\""));
  assert_string_equal(bench->errors, "");
  assert_near(initial_value(bench, module, "p")->data[0], 35, 0, "p");
  assert_int_equal(module->steps, 3);
  assert_int_equal(module->batch->size, 2);

  assert_refused(bench, file_of(bench, "both.dsl", "import \"left.dsl\" import \"right.dsl\""),
                 "two imported files define 'f'");
  assert_refused(bench, file_of(bench, "lost.dsl", "import \"absent.dsl\""),
                 "lost.dsl:1:8: error: cannot read");
  file_of(bench, "ping.dsl", "import \"pong.dsl\"");
  assert_refused(bench, file_of(bench, "pong.dsl", "import \"ping.dsl\""), "imports form a cycle");
}

static void files_that_are_not_models(void **state) {
  Bench *bench = *state;
  assert_refused(bench, file_of(bench, "empty.dsl", ""),
                 "empty.dsl:1:1: error: this file is empty");
  assert_refused(bench, (ModelRequest){.path = bench->folder}, "Is a directory");
  assert_refused(bench, (ModelRequest){.path = "absent.dsl"}, "No such file");
  assert_refused(bench, (ModelRequest){.path = write_file(bench, "nul.dsl", "#\n# \0", 5)},
                 "nul.dsl:2:3: error: unexpected NUL byte");
  assert_refused(bench, (ModelRequest){.path = write_file(bench, "wide.dsl", "\xFF\xFE#\0", 4)},
                 "this file is UTF-16");
}

static void other_editors_habits_are_fine(void **state) {
  Bench *bench = *state;
  const char *head = "\xEF\xBB\xBF# caf\xC3\xA9\r\n# caf\xE9\r\tconst n = 1\r\n";
  accepted(bench,
           arena_printf(&bench->arena, "%s%s# no line end", head, model_with(bench, "", "")));
  assert_text_refused(bench, arena_printf(&bench->arena, "%s\tconst \xC3\xA9", head),
                      "m.dsl:4:8: error: unexpected character '\xC3\xA9'\n"
                      "    4 | \tconst \xC3\xA9\n"
                      "      | \t      ^\n");
}

static void the_examples_have_their_published_sizes(void **state) {
  Bench *bench = *state;
  const struct {
    const char *path, *define;
    int64_t parameters;
  } cases[] = {
      {SOURCE_DIR "/examples/gpt2.dsl", "seed=0", 124439808},
      {SOURCE_DIR "/examples/llama.dsl", "seed=0", 134515008},
      {SOURCE_DIR "/examples/gpt2.dsl", "layers=96", 124439808 + 84 * INT64_C(7087872)},
  };
  for (int i = 0; i < COUNT_OF(cases); i++) {
    const Module *module = attempt(bench, (ModelRequest){cases[i].path, NULL, &cases[i].define, 1});
    int64_t parameters = 0;
    for (int j = 0; j < module->nodes.count; j++)
      if (module->nodes.items[j]->op == OP_PARAM)
        parameters += shape_elements(&module->nodes.items[j]->type->shape);
    assert_int_equal(parameters, cases[i].parameters);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      BENCH_TEST(labels_build_stored_names),
      BENCH_TEST(nodes_record_the_outermost_long_loop),
      BENCH_TEST(a_frozen_call_copies_only_what_is_trained),
      BENCH_TEST(the_words_of_exports_are_names_too),
      BENCH_TEST(config_statements_are_no_part_of_what_a_run_records),
      BENCH_TEST(checksums_count_tokens_and_follow_calls),
      BENCH_TEST(shapes_keep_their_stored_axes),
      BENCH_TEST(nodes_have_the_model_s_names_and_lines),
      BENCH_TEST(dropout_is_keyed_by_label_and_count),
      BENCH_TEST(only_trained_parameters_get_state),
      BENCH_TEST(state_may_take_the_old_value_of_other_state),
      cmocka_unit_test(globs_select_by_the_last_match),
      BENCH_TEST(defines_replace_expressions),
      BENCH_TEST(a_wrong_define_is_told_from_a_wrong_model),
      BENCH_TEST(an_importer_s_definitions_win),
      BENCH_TEST(files_that_are_not_models),
      BENCH_TEST(other_editors_habits_are_fine),
      BENCH_TEST(the_examples_have_their_published_sizes),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
