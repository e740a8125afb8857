#include "tests/step/support.h"

#include "frontend/frontend.h"
#include "passes/passes.h"
#include "plan/module.h"

static Module *elaborate(const char *path, const char *text, const char *define) {
  ModelRequest request = {path, text, &define, define != NULL};
  Module *module = frontend_elaborate(&request, stderr, NULL);
  assert_non_null(module);
  return module;
}

Module *small_model(const char *body, const char *define) {
  Arena arena = {0};
  char *text = arena_printf(&arena,
                            "dim m = 2 dim n = 3 dim p = 4 dim q = 3 dim wide = 12\n"
                            "train { batch = 2 steps = 1 optimizer = sgd() lr = 1 }\n"
                            "model small {\n%s\n}\n",
                            body);
  Module *module = elaborate("small.dsl", text, define);
  arena_free(&arena);
  return module;
}

Module *example_model(const char *name) {
  Arena arena = {0};
  Module *module =
      elaborate(arena_printf(&arena, SOURCE_DIR "/examples/%s.dsl", name), NULL, "layers=2");
  arena_free(&arena);
  return module;
}

void apply(bool (*pass)(Module *, FILE *), Module *module) {
  assert_true(pass(module, stderr));
  assert_true(module_verify(module, stderr));
}

void differentiate(Module *module) {
  apply(pass_simplify, module);
  apply(pass_autodiff, module);
  apply(pass_simplify, module);
}

int count_in_region(const Module *module, Op op, Region region) {
  int count = 0;
  for (int i = 0; i < module->nodes.count; i++)
    count += module->nodes.items[i]->op == op && module->nodes.items[i]->region == region;
  return count;
}
