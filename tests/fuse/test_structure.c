// What `fuse` groups, stores and copies, and what the kernels' text must be like.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "codegen/names.h"
#include "runtime/mlc_program.h"
#include "tests/fuse/harness.h"

#define SMALL_GPT2 "vocab=300 context=32 embed=64 heads=4 batch=4"
#define SMALL_LLAMA "layers=2 vocab=300 seq=32 embed=48 hidden=96 kv_heads=2 freq=4 batch=4"

static int count_nodes(const Fused *fused, Op op, int kernel) {
  int count = 0;
  for (int id = 0; id < fused->module->nodes.count; id++) {
    const Node *node = fused->module->nodes.items[id];
    count += node->op == op && (!kernel || node->kernel == kernel);
  }
  return count;
}

static const Node *first_node(const Fused *fused, Op op, Region region) {
  for (int id = 0; id < fused->module->nodes.count; id++) {
    const Node *node = fused->module->nodes.items[id];
    if (node->op == op && node->region == region)
      return node;
  }
  fail_msg("no %s in %s", op_table[op].name, region_names[region]);
  abort();
}

// The buffers of a region that hold `elements` each.
static int count_stored(const Fused *fused, Region region, int64_t elements) {
  int count = 0;
  for (int id = 0; id < fused->module->nodes.count; id++) {
    const Node *node = fused->module->nodes.items[id];
    count += fused->storage[id].owner == node && node->kernel && node->region == region &&
             type_elements(&fused->module->mesh, node->type) == elements;
  }
  return count;
}

static void transformers_need_no_copies(void **state) {
  (void)state;
  for (int i = 0; i < 4; i++) {
    Options options = plain_options();
    options.tp = 1 + i / 2;
    options.microbatch = 2;
    options.shard[SHARD_TP] = i < 2    ? NULL
                              : i == 2 ? "heads,hidden,vocab,seq"
                                       : "kv_heads,hidden,vocab,seq";
    Fused fused = i % 2 ? fuse_model("llama", SMALL_LLAMA, options)
                        : fuse_model("gpt2", SMALL_GPT2 " layers=2", options);
    assert_int_equal(count_nodes(&fused, OP_COPY, 0), 0);
    assert_int_equal(count_nodes(&fused, OP_ALL_GATHER, 0) > 0, options.tp > 1);
    fused_free(&fused);
  }
}

static void weight_gradients_and_attention_fuse(void **state) {
  (void)state;
  Fused fused = fuse_model("gpt2", SMALL_GPT2 " layers=1", plain_options());
  int into_sums = 0, accumulating = 0;
  for (int id = 0; id < fused.module->nodes.count; id++) {
    Matmul matmul;
    if (fused.module->nodes.items[id]->op != OP_DOT)
      continue;
    assert_true(kernel_matmul(fused.module, fused.storage, fused.module->nodes.items[id], &matmul));
    into_sums += matmul.c.node->op == OP_ACCUMULATE;
    accumulating += matmul.accumulate;
  }
  assert_int_equal(into_sums, 5);
  assert_int_equal(accumulating, 1); // with one microbatch, only the tied table has two terms
  const Node *scatter = first_node(&fused, OP_SCATTER_ADD, REGION_BACKWARD);
  assert_null(fused.storage[scatter->id].owner);
  const Node *forward = first_node(&fused, OP_ATTENTION, REGION_FORWARD);
  assert_int_equal(count_nodes(&fused, OP_ATTENTION_LSE, forward->kernel), 1);
  assert_ptr_equal(fused.storage[forward->operands[0]->id].owner,
                   fused.storage[forward->operands[2]->id].owner);
  int backward = first_node(&fused, OP_ATTENTION_DQ, REGION_BACKWARD)->kernel;
  assert_int_equal(count_nodes(&fused, OP_ATTENTION_DK, backward), 1);
  assert_int_equal(count_nodes(&fused, OP_ATTENTION_DV, backward), 1);
  fused_free(&fused);
}

static void a_norm_and_an_activation_are_one_kernel_each_way(void **state) {
  (void)state;
  Fused fused = fuse_model(
      "dim s = 32 dim e = 64 dim h = 96 dim v = 50 model m { input x: [s, e] input t: [s] of v"
      " let y = layer_norm(linear(x, e, twin(e)) as \"a\", twin(e)) as \"n\""
      " y = linear(gelu_tanh(linear(y, twin(e), h, bias = true) as \"b\"), h, v) as \"c\""
      " loss l = cross_entropy(y, t, v) } train { batch = 5 steps = 1 optimizer = sgd() lr = 1 }",
      "", plain_options());
  // Each way, one matmul's result and one kernel's.
  for (Region region = REGION_FORWARD; region <= REGION_BACKWARD; region++) {
    assert_int_equal(count_stored(&fused, region, 5 * 32 * 64), 2);
    assert_int_equal(count_stored(&fused, region, 5 * 32 * 96), 2);
    assert_int_equal(count_stored(&fused, region, 5 * 32 * 50), 1);
  }
  assert_int_equal(
      count_nodes(&fused, OP_SUM, first_node(&fused, OP_RSQRT, REGION_FORWARD)->kernel), 2);
  assert_int_equal(count_nodes(&fused, OP_SUM, first_node(&fused, OP_MAX, REGION_FORWARD)->kernel),
                   2);
  fused_free(&fused);
}

static void parameters_are_set_and_updated_in_place(void **state) {
  (void)state;
  Fused fused = fuse_model("gpt2", SMALL_GPT2 " layers=1", plain_options());
  assert_int_equal(count_nodes(&fused, OP_POW, 0), 2);
  for (int id = 0; id < fused.module->nodes.count; id++) {
    const Node *node = fused.module->nodes.items[id];
    if (node->op == OP_UPDATE)
      assert_int_equal(count_nodes(&fused, OP_UPDATE, node->kernel), 3);
    if (node->kernel && fused.storage[id].owner == node)
      assert_true(node->region != REGION_INIT && !count_nodes(&fused, OP_UPDATE, node->kernel));
  }
  fused_free(&fused);
}

// The sum of the gradients' squares aside, which has a term for each parameter.
static int max_arguments(const Fused *fused) {
  int maximum = 0;
  for (int id = 0; id < fused->module->nodes.count; id++) {
    const LaunchList *launches =
        &fused->set.launches.items[0][fused->module->nodes.items[id]->kernel];
    const Node *node = fused->module->nodes.items[id];
    const Node *last = fused->module->nodes.items[kernel_end(fused->module, id) - 1];
    for (int i = 0;
         i < launches->count && (node->region != REGION_EPILOGUE || last->type->shape.rank); i++)
      if (launches->items[i].arguments.count > maximum)
        maximum = launches->items[i].arguments.count;
  }
  return maximum;
}

static void depth_adds_no_kernels_and_no_arguments(void **state) {
  (void)state;
  Fused shallow = fuse_model("gpt2", SMALL_GPT2 " p_drop=0.1 layers=24", plain_options());
  Fused deep = fuse_model("gpt2", SMALL_GPT2 " p_drop=0.1 layers=96", plain_options());
  assert_int_equal(deep.set.kernels.count, shallow.set.kernels.count);
  assert_in_range(max_arguments(&deep), 1, 16);
  fused_free(&shallow);
  fused_free(&deep);
}

static void a_long_stack_takes_several_launches(void **state) {
  (void)state;
  Arena arena = {0};
  const char *parts = "";
  for (int i = 0; i < 600; i++)
    parts = arena_printf(&arena, "%s, part() as \"%d\"", parts, i);
  Fused fused = fuse_model(
      arena_printf(
          &arena,
          "dim n = 600 fn part() { param w: [] = 1 return w } model m { input x: [n]"
          " loss l = x * stack(n%s) } train { batch = 1 steps = 1 optimizer = sgd() lr = 1 }",
          parts),
      "", plain_options());
  assert_in_range(max_arguments(&fused), 1, 32);
  fused_free(&fused);
  arena_free(&arena);
}

static void an_all_reduce_overwrites_only_its_own(void **state) {
  (void)state;
  Fused fused =
      fuse_ir("module t form local\noptions tp 2\nmesh tp 2\ndim n = 4\n"
              "init, stage 0:\n%w = param \"w\" : f32[n@tp]\n"
              "epilogue, stage 0:\n"
              "%part = sum %w over n : f32[] partial sum(n)@tp\n"
              "%once = all_reduce %part across @tp : f32[]\n"
              "%double = add %part, %part : f32[] partial sum@tp\n"
              "%twice = all_reduce %double across @tp : f32[]\n"
              "%both = add %once, %twice : f32[]\n%out = report %both as total : f32[]\n");
  assert_int_equal(count_nodes(&fused, OP_COPY, 0), 1);
  assert_int_equal(first_node(&fused, OP_ALL_REDUCE, REGION_EPILOGUE)->operands[0]->op, OP_COPY);
  fused_free(&fused);
}

// The buffer is mapped, and only its last page is ever touched.
static void offsets_beyond_32_bits(void **state) {
  (void)state;
  const int64_t rows = 64 * 1024, words = 50257, elements = rows * words;
  Fused fused =
      fuse_ir("module t form local\ndim rows = 65536\ndim words = 50257\n"
              "init, stage 0:\n%w = param \"w\" : f32[rows, words]\n"
              "%row = iota along rows : i32[rows]\n%word = iota along words : i32[words]\n"
              "%sum = add %row, %word : i32[rows, words]\n"
              "%real = cast %sum : f32[rows, words]\n"
              "%set = initialize %w, %real : f32[rows, words]\n");
  assert_int_equal(fused.set.kernels.count, 1);
  const Kernel *kernel = &fused.set.kernels.items[0];
  void *library = load_kernels(&fused, NULL);
  size_t page = 1 << 16, bytes = sizeof(float) * (size_t)elements;
  char *memory = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  assert_true(memory != MAP_FAILED);
  assert_int_equal(mprotect(memory + bytes - page, page, PROT_READ | PROT_WRITE), 0);
  MlcCpuKernel *function = (MlcCpuKernel *)dlsym(library, kernel->name);
  function(&(MlcValue){.pointer = memory}, kernel->work_items - 1, kernel->work_items);
  assert_true(((float *)memory)[elements - 1] == (float)(rows - 1 + words - 1));
  munmap(memory, bytes);
  dlclose(library);
  fused_free(&fused);
}

// A plain float32 sum of 0.1 stops growing at about two million.
static void long_sums_are_accurate(void **state) {
  (void)state;
  Fused fused = fuse_ir("module t form local\ndim n = 100000007\nepilogue, stage 0:\n"
                        "%x = broadcast 0.1 over n : f32[n]\n%sum = sum %x over n : f32[]\n"
                        "%out = report %sum as total : f32[]\n");
  const LaunchList *launches = &fused.set.launches.items[0][1];
  assert_int_equal(launches->count, 2);
  void *library = load_kernels(&fused, NULL);
  float sum = 0;
  MlcValue values[] = {
      {.pointer = arena_alloc(&fused.arena, (size_t)stage_workspace_bytes(fused.module, 0))},
      {.pointer = &sum}};
  for (int i = 0; i < launches->count; i++) {
    const Kernel *kernel = &fused.set.kernels.items[launches->items[i].kernel];
    ((MlcCpuKernel *)dlsym(library, kernel->name))(values, 0, kernel->work_items);
  }
  assert_true(sum > 1e7 * (1 - 5e-6) && sum < 1e7 * (1 + 5e-6));
  dlclose(library);
  fused_free(&fused);
}

static bool reports_line(const char *report, int first, int last, Arena *arena) {
  for (int line = first; line <= last; line++)
    if (strstr(report, arena_printf(arena, "kernels.c:%d:", line)))
      return true;
  return false;
}

static void inner_loops_vectorise(void **state) {
  (void)state;
  Options options = plain_options();
  options.precision = PRECISION_BF16;
  Fused fused = fuse_model("gpt2", SMALL_GPT2 " layers=1 p_drop=0.1", options);
  // Left out: attention, which is fixed text, and the initial values, which run once.
  KernelSet all = fused.set;
  fused.set = (KernelSet){0};
  for (int i = 0; i < all.kernels.count; i++)
    if (!all.kernels.items[i].is_attention && !strstr(all.kernels.items[i].name, "init"))
      LIST_PUSH(&fused.arena, fused.set.kernels, all.kernels.items[i]);
  char *report, *rest = c_source_of(&fused);
  dlclose(load_kernels(&fused, &report));

  int loops = 0, start = 0;
  bool computes = false; // a loop that only copies becomes a call to memcpy
  const char *kernel = NULL;
  for (int number = 1; rest; number++) {
    const char *line = strsep(&rest, "\n");
    if (!strncmp(line, "void ", strlen("void ")))
      kernel = line;
    else if (kernel && !strncmp(line, "#pragma omp simd", strlen("#pragma omp simd")))
      start = number;
    else if (start && number == start + 1 && strstr(line, " < 1;"))
      start = 0;
    computes = start && (computes || strchr(line, '(') || strstr(line, "+="));
    computes &= number > start + 1;
    if (start && strchr(line, '}')) {
      if (computes && !reports_line(report, start, number, &fused.arena))
        fail_msg("the loop at line %d is scalar, in %s", start, kernel);
      loops += computes;
      start = 0;
    }
  }
  assert_true(loops > 30);
  fused_free(&fused);
}

static void names_cannot_alter_the_text(void **state) {
  (void)state;
  Arena arena = {0};
  assert_string_equal(identifier_from("h.0.ln_1.weight", 2, &arena), "ln_1_weight");
  assert_string_equal(identifier_from("__9*/ Evil(\"\\\n\xc3\xa9@;", 1, &arena), "evil");
  assert_string_equal(identifier_from("h.0", 1, &arena), "x");
  arena_free(&arena);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(transformers_need_no_copies),
      cmocka_unit_test(weight_gradients_and_attention_fuse),
      cmocka_unit_test(a_norm_and_an_activation_are_one_kernel_each_way),
      cmocka_unit_test(parameters_are_set_and_updated_in_place),
      cmocka_unit_test(depth_adds_no_kernels_and_no_arguments),
      cmocka_unit_test(a_long_stack_takes_several_launches),
      cmocka_unit_test(an_all_reduce_overwrites_only_its_own),
      cmocka_unit_test(offsets_beyond_32_bits),
      cmocka_unit_test(long_sums_are_accurate),
      cmocka_unit_test(inner_loops_vectorise),
      cmocka_unit_test(names_cannot_alter_the_text),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
