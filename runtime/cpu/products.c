// A float32 product becomes a matmul primitive of oneDNN on processors that our tiles have no
// instructions for.
#include "runtime/cpu/products.h"

#include "runtime/cpu/amx_trial.h"
#include "runtime/support/numbers.h"

#include <inttypes.h>
#include <oneapi/dnnl/dnnl.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { OPERAND_A, OPERAND_B, OPERAND_C, OPERAND_SCRATCH, OPERAND_BIAS, OPERANDS };
enum { SCRATCH_ALIGNMENT = 2 << 20 };

typedef struct {
  const MlcTask *task;        // the first that runs it
  dnnl_primitive_t primitive; // NULL for tiles
  dnnl_exec_arg_t operands[OPERANDS];
  int operand_count;
  Tiling tiling, without_amx;
  Verdict verdict;
} Method;

struct Products {
  const MlcProgram *program;
  const MlcStage *stage;
  Instructions instructions;
  int threads;
  dnnl_engine_t engine;
  dnnl_stream_t stream;
  Method *methods;
  void *scratch; // shared, since one product runs at a time
  int64_t scratch_bytes;
};

typedef struct {
  dnnl_dims_t sizes, strides;
  int rank;
} Layout;

static Layout layout_of(const MlcMatrix *matrix, int64_t batch, int64_t rows, int64_t columns) {
  if (batch == 1)
    return (Layout){{rows, columns}, {matrix->row_stride, matrix->column_stride}, 2};
  return (Layout){
      {batch, rows, columns}, {matrix->batch_stride, matrix->row_stride, matrix->column_stride}, 3};
}

// All that differs between oneDNN's versions. The layouts are of a, b, c and perhaps a bias. NULL
// where it has no such primitive.
static dnnl_primitive_desc_t describe_matmul(const Layout *layouts, int count,
                                             const_dnnl_primitive_attr_t attributes,
                                             dnnl_engine_t engine) {
  dnnl_primitive_desc_t description = NULL;
  bool ok = true;
#if DNNL_VERSION_MAJOR >= 3
  dnnl_memory_desc_t matrices[4] = {0};
  for (int i = 0; i < count; i++)
    ok &= dnnl_memory_desc_create_with_strides(&matrices[i], layouts[i].rank, layouts[i].sizes,
                                               dnnl_f32, layouts[i].strides) == dnnl_success;
  ok =
      ok && dnnl_matmul_primitive_desc_create(&description, engine, matrices[0], matrices[1],
                                              matrices[3], matrices[2], attributes) == dnnl_success;
  for (int i = 0; i < count; i++)
    dnnl_memory_desc_destroy(matrices[i]);
#else
  dnnl_memory_desc_t matrices[4];
  dnnl_matmul_desc_t matmul;
  for (int i = 0; i < count; i++)
    ok &= dnnl_memory_desc_init_by_strides(&matrices[i], layouts[i].rank, layouts[i].sizes,
                                           dnnl_f32, layouts[i].strides) == dnnl_success;
  ok = ok &&
       dnnl_matmul_desc_init(&matmul, &matrices[0], &matrices[1], count > 3 ? &matrices[3] : NULL,
                             &matrices[2]) == dnnl_success &&
       dnnl_primitive_desc_create(&description, &matmul, attributes, engine, NULL) == dnnl_success;
#endif
  return ok ? description : NULL;
}

static dnnl_primitive_desc_t describe_product(const MlcProduct *product, dnnl_engine_t engine) {
  Layout layouts[] = {
      layout_of(&product->a, product->batch, product->m, product->k),
      layout_of(&product->b, product->batch, product->k, product->n),
      layout_of(&product->c, product->batch, product->m, product->n),
      layout_of(&(MlcMatrix){product->c.format, 0, product->n, 1}, 1, 1, product->n)};
  dnnl_primitive_attr_t attributes = NULL;
  dnnl_post_ops_t after = NULL;
  bool ok = dnnl_primitive_attr_create(&attributes) == dnnl_success &&
            dnnl_primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user) ==
                dnnl_success;
  if (ok && (product->accumulate || product->has_addend))
    ok = dnnl_post_ops_create(&after) == dnnl_success &&
#if DNNL_VERSION_MAJOR >= 3
         dnnl_post_ops_append_sum(after, 1, 0, dnnl_data_type_undef) == dnnl_success &&
#else
         dnnl_post_ops_append_sum(after, 1) == dnnl_success &&
#endif
         dnnl_primitive_attr_set_post_ops(attributes, after) == dnnl_success;
  dnnl_primitive_desc_t description =
      ok ? describe_matmul(layouts, 3 + product->has_bias, attributes, engine) : NULL;
  dnnl_post_ops_destroy(after);
  dnnl_primitive_attr_destroy(attributes);
  return description;
}

static bool is_dense(const MlcMatrix *matrix, int64_t rows, int64_t columns) {
  return matrix->batch_stride == rows * columns &&
         (matrix->column_stride == 1 ? matrix->row_stride == columns
                                     : matrix->column_stride == rows);
}

// With a size of 1 the strides are ambiguous, and oneDNN's fast primitives differ in the batches
// that they take.
static bool suits_a_primitive(const MlcProduct *product, Instructions ours) {
  return ours == INSTRUCTIONS_PORTABLE && product->a.format == MLC_F32 &&
         product->c.format == MLC_F32 && product->m > 1 && product->n > 1 && product->k > 1 &&
         (product->batch == 1 || (is_dense(&product->a, product->m, product->k) &&
                                  is_dense(&product->b, product->k, product->n) &&
                                  is_dense(&product->c, product->m, product->n)));
}

static bool is_reference(const_dnnl_primitive_desc_t description) {
  const char *name = "";
  dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0, (void *)&name);
  return strncmp(name, "ref", 3) == 0;
}

static bool make_primitive(Products *products, Method *method,
                           const_dnnl_primitive_desc_t description) {
  static const struct {
    int argument;
    dnnl_query_t query;
    int index;
  } roles[OPERANDS] = {[OPERAND_A] = {DNNL_ARG_SRC, dnnl_query_src_md, 0},
                       [OPERAND_B] = {DNNL_ARG_WEIGHTS, dnnl_query_weights_md, 0},
                       [OPERAND_C] = {DNNL_ARG_DST, dnnl_query_dst_md, 0},
                       [OPERAND_SCRATCH] = {DNNL_ARG_SCRATCHPAD, dnnl_query_scratchpad_md, 0},
                       [OPERAND_BIAS] = {DNNL_ARG_BIAS, dnnl_query_weights_md, 1}};
  for (int i = 0; i < method->operand_count; i++) {
    method->operands[i].arg = roles[i].argument;
    if (dnnl_memory_create(
            &method->operands[i].memory,
            dnnl_primitive_desc_query_md(description, roles[i].query, roles[i].index),
            products->engine, DNNL_MEMORY_NONE) != dnnl_success)
      return false;
  }
  size_t scratch_bytes = dnnl_memory_desc_get_size(
      dnnl_primitive_desc_query_md(description, dnnl_query_scratchpad_md, 0));
  products->scratch_bytes = greatest(products->scratch_bytes, (int64_t)scratch_bytes);
  return dnnl_primitive_create(&method->primitive, description) == dnnl_success;
}

static bool make_method(Products *products, const MlcTask *task) {
  const MlcProduct *product = &products->program->products[task->index];
  Method *method = &products->methods[task->index];
  if (method->task)
    return true;
  method->task = task;
  dnnl_primitive_desc_t description = suits_a_primitive(product, products->instructions)
                                          ? describe_product(product, products->engine)
                                          : NULL;
  bool ok = true;
  if (description && !is_reference(description)) {
    method->operand_count = product->has_bias ? OPERANDS : OPERAND_BIAS;
    ok = make_primitive(products, method, description);
  } else {
    method->tiling = tiling_choose(product, products->instructions, products->threads);
    method->without_amx = tiling_choose(
        product, (Instructions)least(products->instructions, INSTRUCTIONS_AVX512_BF16),
        products->threads);
    int64_t bytes = greatest(method->tiling.scratch_floats, method->without_amx.scratch_floats) *
                    products->threads * (int64_t)sizeof(float);
    products->scratch_bytes = greatest(products->scratch_bytes, bytes);
  }
  dnnl_primitive_desc_destroy(description);
  return ok;
}

Products *products_open(const MlcProgram *program, const MlcStage *stage, Instructions instructions,
                        int threads, Failure *failure) {
  Products *products = allocate_zeroed(1, sizeof *products);
  *products = (Products){.program = program,
                         .stage = stage,
                         .instructions = instructions,
                         .threads = threads,
                         .methods = allocate_zeroed(program->product_count, sizeof(Method)),
                         .scratch_bytes = 1};
  bool ok = dnnl_engine_create(&products->engine, dnnl_cpu, 0) == dnnl_success &&
            dnnl_stream_create(&products->stream, products->engine, dnnl_stream_default_flags) ==
                dnnl_success;
  for (int i = 0; ok && i < stage->task_count; i++)
    ok = stage->tasks[i].kind != MLC_TASK_PRODUCT || make_method(products, &stage->tasks[i]);
  if (ok && posix_memalign(&products->scratch, SCRATCH_ALIGNMENT, products->scratch_bytes) == 0) {
    // On small pages, packed panels fall unevenly into the sets of the cache.
    madvise(products->scratch, products->scratch_bytes, MADV_HUGEPAGE);
    return products;
  }
  failure_set(failure, "oneDNN could not prepare the matrix products; memory may be short");
  products_close(products);
  return NULL;
}

bool products_try(Products *products, char *arena, Failure *failure) {
  bool ok = true;
  for (int i = 0; i < products->program->product_count && ok; i++) {
    Method *method = &products->methods[i];
    if (method->tiling.instructions == INSTRUCTIONS_AMX)
      ok = amx_trial_decide(&(AmxTrial){&products->program->products[i],
                                        &products->stage->arguments[method->task->first_argument],
                                        &method->tiling, products->threads, products->scratch,
                                        arena},
                            &method->verdict, failure);
  }
  return ok;
}

static const char *source_of(int candidate) {
  (void)candidate;
  return "AMX's";
}

void products_agree(Products *products, const Team *team) {
  const int count = products->program->product_count;
  Verdict **verdicts = allocate_zeroed(count, sizeof(Verdict *));
  for (int i = 0; i < count; i++)
    verdicts[i] = &products->methods[i].verdict;
  verdicts_agree(team, products->program->stage_count, verdicts, count, source_of);
  free(verdicts);
  for (Method *method = products->methods; method < products->methods + count; method++)
    if (method->verdict.chosen == NO_CANDIDATE)
      method->tiling = method->without_amx;
}

void products_close(Products *products) {
  for (int i = 0; i < products->program->product_count; i++) {
    verdict_free(&products->methods[i].verdict);
    dnnl_primitive_destroy(products->methods[i].primitive);
    for (int j = 0; j < OPERANDS; j++)
      dnnl_memory_destroy(products->methods[i].operands[j].memory);
  }
  dnnl_stream_destroy(products->stream);
  dnnl_engine_destroy(products->engine);
  free(products->methods);
  free(products->scratch);
  free(products);
}

static bool run_primitive(const Products *products, const Method *method,
                          const void *const data[OPERANDS]) {
  for (int i = 0; i < method->operand_count; i++)
    if (dnnl_memory_set_data_handle(method->operands[i].memory, (void *)data[i]) != dnnl_success)
      return false;
  return dnnl_primitive_execute(method->primitive, products->stream, method->operand_count,
                                method->operands) == dnnl_success &&
         dnnl_stream_wait(products->stream) == dnnl_success;
}

static void copy_result(const MlcProduct *product, float *to, const float *from) {
  for (int64_t row = 0; row < product->batch * product->m; row++) {
    int64_t start =
        row / product->m * product->c.batch_stride + row % product->m * product->c.row_stride;
    memcpy(to + start, from + start, (size_t)product->n * sizeof *to);
  }
}

bool products_run(Products *products, int index, const void *a, const void *b, void *c,
                  const void *bias, const void *addend, Failure *failure) {
  const MlcProduct *product = &products->program->products[index];
  const Method *method = &products->methods[index];
  if (!method->primitive) {
    tiled_product_run(product, &method->tiling, products->threads, a, b, c, bias, addend,
                      products->scratch);
    return true;
  }
  if (product->has_addend)
    copy_result(product, c, addend); // a primitive adds only in place
  if (!run_primitive(products, method, (const void *[]){a, b, c, products->scratch, bias}))
    return FAIL(failure,
                "oneDNN failed in a product of %" PRId64 " x %" PRId64 " x %" PRId64
                "; memory may be short",
                product->m, product->n, product->k);
  return true;
}
