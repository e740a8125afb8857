// Chooses a tiling for each matmul of a stage, and owns the scratch memory that they share. One
// that uses AMX is checked first, and has a second tiling to fall back on.
#include "runtime/cpu/products.h"

#include "runtime/cpu/amx_trial.h"
#include "runtime/support/numbers.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { SCRATCH_ALIGNMENT = 2 << 20 };

typedef struct {
  const MlcTask *task; // the first that runs it
  Tiling tiling, without_amx;
  Verdict verdict;
} Method;

struct Products {
  const MlcProgram *program;
  const MlcStage *stage;
  Instructions instructions;
  int threads;
  Method *methods;
  void *scratch; // shared, since one product runs at a time
  int64_t scratch_bytes;
};

static void make_method(Products *products, const MlcTask *task) {
  const MlcProduct *product = &products->program->products[task->index];
  Method *method = &products->methods[task->index];
  if (method->task)
    return;
  method->task = task;
  method->tiling = tiling_choose(product, products->instructions, products->threads);
  method->without_amx =
      tiling_choose(product, (Instructions)least(products->instructions, INSTRUCTIONS_AVX512_BF16),
                    products->threads);
  int64_t bytes = greatest(method->tiling.scratch_floats, method->without_amx.scratch_floats) *
                  products->threads * (int64_t)sizeof(float);
  products->scratch_bytes = greatest(products->scratch_bytes, bytes);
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
  for (int i = 0; i < stage->task_count; i++)
    if (stage->tasks[i].kind == MLC_TASK_PRODUCT)
      make_method(products, &stage->tasks[i]);
  if (posix_memalign(&products->scratch, SCRATCH_ALIGNMENT, products->scratch_bytes) == 0) {
    // On small pages, packed panels fall unevenly into the sets of the cache.
    madvise(products->scratch, products->scratch_bytes, MADV_HUGEPAGE);
    return products;
  }
  failure_set(failure, "there is no memory left for the scratch space of the matmuls");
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
  for (int i = 0; i < products->program->product_count; i++)
    verdict_free(&products->methods[i].verdict);
  free(products->methods);
  free(products->scratch);
  free(products);
}

void products_run(Products *products, int index, const void *a, const void *b, void *c,
                  const void *bias, const void *addend) {
  tiled_product_run(&products->program->products[index], &products->methods[index].tiling,
                    products->threads, a, b, c, bias, addend, products->scratch);
}
