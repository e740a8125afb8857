#include "tests/frontend/support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "plan/module.h"

int bench_open(void **state) {
  *state = calloc(1, sizeof(Bench));
  return !*state;
}

int bench_close(void **state) {
  Bench *bench = *state;
  for (int i = 0; i < bench->modules.count; i++)
    module_free(bench->modules.items[i]);
  for (int i = bench->files.count - 1; i >= 0; i--)
    remove(bench->files.items[i]);
  arena_free(&bench->arena);
  free(bench);
  return 0;
}

const char *model_with(Bench *bench, const char *body, const char *definitions) {
  return arena_printf(&bench->arena,
                      "model m { input ids: [b] of c input x: [a, b] param w: [b, a] = 1\n%s\n"
                      "loss base = x * w }\ndim a = 2 dim b = 3 dim c = 4\n%s\n"
                      "train { batch = 2 steps = 10 optimizer = sgd() lr = 0.5 }\n",
                      body, definitions);
}

const char *repeated(Bench *bench, const char *text, int times) {
  char *copies = arena_alloc(&bench->arena, strlen(text) * (size_t)times + 1), *end = copies;
  for (int i = 0; i < times; i++)
    end = stpcpy(end, text);
  return copies;
}

const char *write_file(Bench *bench, const char *name, const char *bytes, size_t count) {
  if (!bench->folder) {
    bench->folder = mkdtemp(arena_strdup(&bench->arena, P_tmpdir "/mlc-frontend-XXXXXX"));
    assert_non_null(bench->folder);
    LIST_PUSH(&bench->arena, bench->files, bench->folder);
  }
  const char *path = arena_printf(&bench->arena, "%s/%s", bench->folder, name);
  FILE *file = fopen(path, "wb");
  assert_non_null(file);
  assert_int_equal(fwrite(bytes, 1, count, file), count);
  fclose(file);
  LIST_PUSH(&bench->arena, bench->files, path);
  return path;
}

Module *attempt(Bench *bench, ModelRequest request) {
  char *errors = NULL;
  size_t length = 0;
  FILE *stream = open_memstream(&errors, &length);
  request.path = request.path ? request.path : "m.dsl";
  Module *module = frontend_elaborate(&request, stream, &bench->define_at_fault);
  fclose(stream);
  bench->errors = arena_strdup(&bench->arena, errors);
  free(errors);
  LIST_PUSH(&bench->arena, bench->modules, module);
  assert_true(!module || module_verify(module, stderr));
  return module;
}

Module *accepted(Bench *bench, const char *text) {
  Module *module = attempt(bench, (ModelRequest){.text = text});
  assert_string_equal(bench->errors, "");
  return module;
}

void assert_refused(Bench *bench, ModelRequest request, const char *expected) {
  if (attempt(bench, request) || !strstr(bench->errors, expected))
    fail_msg("expected an error with\n%s\nbut got\n%s", expected, bench->errors);
  assert_in_range(strlen(bench->errors), 1, 2000);
}

void assert_text_refused(Bench *bench, const char *text, const char *expected) {
  assert_refused(bench, (ModelRequest){.text = text}, expected);
}

const Node *find_node(const Module *module, Op op, const char *label) {
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    if (node->op == op && (!label || strcmp(node->attr->label, label) == 0))
      return node;
  }
  fail_msg("there is no %s %s", op_table[op].name, label ? label : "");
  abort();
}

int count_nodes(const Module *module, Op op) {
  int count = 0;
  for (int i = 0; i < module->nodes.count; i++)
    count += module->nodes.items[i]->op == op;
  return count;
}

const Tensor *initial_value(Bench *bench, const Module *module, const char *parameter) {
  const ResultList *results = interpret(module, &(Experiment){0}, &bench->arena, stderr);
  const Tensor *value = find_result(results, RESULT_PARAMETER, parameter);
  assert_non_null(value);
  return value;
}

void assert_near(double actual, double expected, double tolerance, const char *what) {
  if (!(fabs(actual - expected) <= tolerance))
    fail_msg("%s: %.17g, not %.17g", what, actual, expected);
}
