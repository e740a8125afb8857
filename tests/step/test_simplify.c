// Each case is some IR that ends in %y, and what %y becomes, written as a tree. A value that the
// tree has shown already is a `^`, so a case also says what was merged.
#include <math.h>
#include <stdlib.h>

#include "ir/interpret.h"
#include "passes/passes.h"
#include "plan/module.h"
#include "tests/step/support.h"

typedef struct {
  const char *nodes, *expected;
} Case;

#define MN " : f32[m, n]\n"
#define N " : f32[n]\n"

static Module *parse_case(const char *nodes, Arena *arena) {
  const char *text = arena_printf(arena,
                                  "module t form differentiated\n"
                                  "dim m = 2\ndim n = 3\ndim q = 3\ndim r = 3\n"
                                  "forward:\n"
                                  "%%a = param \"a\"" MN "%%b = param \"b\"" N
                                  "%%out = state \"out\" of \"a\"" MN "%s"
                                  "forward:\n"
                                  "%%update = update %%out, %%y" MN,
                                  nodes);
  Module *module = module_parse(text, "case.ir", stderr);
  assert_non_null(module);
  return module;
}

static void print_tree(const Node *node, bool *shown, FILE *out) {
  if (node->op == OP_CONST) {
    fprintf(out, "%g", node->attr->number);
  } else if (node->op == OP_PARAM) {
    fputs(node->attr->label, out);
  } else if (shown[node->id]) {
    fputc('^', out);
  } else {
    shown[node->id] = true;
    fprintf(out, "%s(", op_table[node->op].name);
    for (int i = 0; i < node->operand_count; i++) {
      fputs(i ? ", " : "", out);
      print_tree(node->operands[i], shown, out);
    }
    fputc(')', out);
  }
}

static void fill_leaf(void *context, const Node *leaf, int step, Tensor *value) {
  (void)context;
  (void)step;
  for (int64_t i = 0; i < value->count; i++)
    value->data[i] = sin((double)(i + 1) * leaf->attr->label[0]);
}

static const Tensor *evaluate(const Module *module, Arena *arena) {
  const ResultList *results =
      interpret(module, &(Experiment){.steps = 1, .supply = fill_leaf}, arena, stderr);
  assert_non_null(results);
  return find_result(&results[1], RESULT_STATE, "a out");
}

static void check_cases(const Case *cases, int count) {
  for (int i = 0; i < count; i++) {
    Arena arena = {0};
    Module *module = parse_case(cases[i].nodes, &arena);
    const Tensor *before = evaluate(module, &arena);
    apply(pass_simplify, module);

    char *tree;
    size_t bytes;
    FILE *out = open_memstream(&tree, &bytes);
    const Node *update = module->nodes.items[module->nodes.count - 1];
    print_tree(update->operands[1], ARENA_ARRAY(&arena, bool, module->id_limit), out);
    fclose(out);
    assert_string_equal(tree, cases[i].expected);
    free(tree);

    const Tensor *after = evaluate(module, &arena);
    for (int64_t j = 0; j < before->count; j++)
      assert_true(fabs(after->data[j] - before->data[j]) < 1e-12);
    module_free(module);
    arena_free(&arena);
  }
}

static void constants_fold(void **state) {
  (void)state;
  static const Case cases[] = {
      {"%c = add 1.0, 2.0 : f32[]\n%d = mul %c, %c : f32[]\n%y = add %a, %d" MN, "add(a, 9)"},
      {"%c = floor_div -7, 2 : i32[]\n%d = cast %c : f32[]\n%y = add %a, %d" MN, "add(a, -4)"},
      {"%c = add 2147483647, 2147483647 : i32[]\n%d = cast %c : f32[]\n%y = add %a, %d" MN,
       "add(a, -2)"},
      {"%t = lt 1.0, 0.0 : bool[]\n%y = select %t, %a, %b" MN, "broadcast(b)"},
  };
  check_cases(cases, COUNT_OF(cases));
}

static void identities_go(void **state) {
  (void)state;
  static const Case cases[] = {
      {"%c = mul 1.0, %a" MN "%d = add %c, 0.0" MN "%e = div %d, 1.0" MN "%y = exp %e" MN,
       "exp(a)"},
      {"%c = neg %a" MN "%d = sub 0.0, %c" MN "%e = cast %d" MN "%y = exp %e" MN, "exp(a)"},
      {"%c = mul %b, -1.0" N "%y = add %a, %c" MN, "sub(a, b)"},
      {"%y = pow %a, 2.0" MN, "mul(a, a)"},
      {"%y = div %a, 4.0" MN, "mul(a, 0.25)"},
      {"%t = lt %b, 0.0 : bool[n]\n%u = not %t : bool[n]\n%y = select %u, %a, %b" MN,
       "select(lt(b, 0), b, a)"},
      {"%t = lt %a, 0.0 : bool[m, n]\n%u = and %t, true : bool[m, n]\n"
       "%i = cast %u : i32[m, n]\n%y = cast %i" MN,
       "cast(lt(a, 0))"},
  };
  check_cases(cases, COUNT_OF(cases));
}

static void what_could_change_a_value_stays(void **state) {
  (void)state;
  static const Case cases[] = {
      {"%y = mul %a, 0.0" MN, "mul(a, 0)"},
      {"%y = sub %a, %a" MN, "sub(a, a)"},
      {"%y = div %a, 49.0" MN, "div(a, 49)"},
      {"%i = cast %a : i32[m, n]\n%y = cast %i" MN, "cast(cast(a))"},
      {"%c = mul %a, 1.0" MN "%y = add %c, 0.0" MN, "copy(a)"}, // `a` may be updated first
  };
  check_cases(cases, COUNT_OF(cases));
}

static void broadcasts_sink(void **state) {
  (void)state;
  static const Case cases[] = {
      {"%c = broadcast %b over m" MN "%y = mul %a, %c" MN, "mul(a, b)"},
      {"%c = broadcast %b over m" MN "%y = exp %c" MN, "broadcast(exp(b))"},
      {"%c = broadcast %b over m" MN "%s = sum %c over (m, n) : f32[]\n%y = add %a, %s" MN,
       "add(a, mul(sum(b), 2))"},
      {"%c = broadcast %b over m" MN "%s = max %c over m" N "%y = add %a, %s" MN, "add(a, b)"},
      {"%c = broadcast %b over m" MN "%s = slice %c along m at 1" N "%y = add %a, %s" MN,
       "add(a, b)"},
  };
  check_cases(cases, COUNT_OF(cases));
}

static void moves_cancel(void **state) {
  (void)state;
  static const Case cases[] = {
      {"%c = rename %b over n onto q : f32[q]\n%d = rename %c over q onto r : f32[r]\n"
       "%e = rename %d over r onto n" N "%y = add %a, %e" MN,
       "add(a, b)"},
      {"%c = exp %b" N "%s = stack %b, %c along m" MN "%d = slice %s along m at 1" N
       "%y = add %a, %d" MN,
       "add(a, exp(b))"},
      {"%c = exp %b" N "%s = stack %b, 0.0 along m" MN "%t = stack 0.0, %c along m" MN
       "%y = add %s, %t" MN,
       "stack(b, exp(b))"},
      {"%s = stack %b, 0.0 along m" MN "%t = stack %b, %b along m" MN "%y = add %s, %t" MN,
       "add(stack(b, 0), stack(b, b))"},
  };
  check_cases(cases, COUNT_OF(cases));
}

static void equal_values_merge(void **state) {
  (void)state;
  static const Case cases[] = {
      {"%c = mul %a, %b" MN "%d = mul %b, %a" MN "%y = add %c, %d" MN, "add(mul(a, b), ^)"},
      {"%c = sum %a over (m, n) : f32[]\n%d = sum %a over (n, m) : f32[]\n"
       "%e = add %c, %d : f32[]\n%y = mul %a, %e" MN,
       "mul(a, add(sum(a), ^))"},
  };
  check_cases(cases, COUNT_OF(cases));
}

static void deliberate_twins_stay_apart(void **state) {
  (void)state;
  static const Case cases[] = {
      {"%c = sub %a, %b" MN "%d = sub %b, %a" MN "%y = add %c, %d" MN, "add(sub(a, b), sub(b, a))"},
      {"%c = random over (m, n) key 0x1" MN "%d = random over (m, n) key 0x2" MN
       "%y = add %c, %d" MN,
       "add(random(), random())"},
      {"%c = exp %a" MN "%d = exp %a : f32[m, n] recomputed\n%y = add %c, %d" MN,
       "add(exp(a), exp(a))"},
      {"%c = exp %a" MN "backward:\n%d = exp %a : f32[m, n] for %c\n"
       "%y = add %c, %d : f32[m, n] for %c\n",
       "add(exp(a), exp(a))"},
      {"%c = materialize %a" MN "%d = materialize %a" MN "%y = add %c, %d" MN,
       "add(materialize(a), materialize(a))"},
      {"%c = broadcast 0.0 over (m, n)" MN "%y = gradient %c \"a\"" MN, "gradient(broadcast(0))"},
  };
  check_cases(cases, COUNT_OF(cases));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(constants_fold),
      cmocka_unit_test(identities_go),
      cmocka_unit_test(what_could_change_a_value_stays),
      cmocka_unit_test(broadcasts_sink),
      cmocka_unit_test(moves_cancel),
      cmocka_unit_test(equal_values_merge),
      cmocka_unit_test(deliberate_twins_stay_apart),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
