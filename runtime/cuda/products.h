// What the files for matrix products share: products.c plans and runs them with cuBLASLt,
// product_trials.c chooses among its algorithms, and plain_products.c launches product.cu.
#ifndef MLC_RUNTIME_CUDA_PRODUCTS_H
#define MLC_RUNTIME_CUDA_PRODUCTS_H

#include "runtime/cuda/trial.h"

// No product has both an addend and a GELU.
enum { A, B, C, MATRICES, BIAS = MATRICES, ADDEND, GELU = ADDEND, OPERANDS };
// What cuBLASLt does after it multiplies. Each includes those before it, and kernels do the rest.
typedef enum { EPILOGUE_NONE, EPILOGUE_BIAS, EPILOGUE_GELU, EPILOGUES } Epilogue;
enum { ALGORITHMS_ASKED = 8, MOST_METHODS = EPILOGUES * ALGORITHMS_ASKED };
_Static_assert((int)MOST_METHODS <= MOST_CANDIDATES, "each method is a candidate");

typedef struct {
  cublasLtMatmulAlgo_t algorithm;
  Epilogue epilogue;
} Method;

struct ProductPlan {
  const MlcTask *task;                        // the first that runs it; NULL if none does
  uint32_t alignment[OPERANDS];               // that every task's addresses have
  cublasLtMatmulDesc_t operations[EPILOGUES]; // NULL for one that does not suit the product
  cublasLtMatrixLayout_t layouts[MATRICES];
  // In the heuristic's order, those with the longest epilogue first.
  Method methods[MOST_METHODS];
  int method_count;
  Verdict verdict; // where it chooses no method, the plain kernel runs the product
};

static inline double product_multiplications(const MlcProduct *product) {
  return (double)product->batch * (double)product->m * (double)product->n * (double)product->k;
}

// `method` may be NO_CANDIDATE. `addend` is the GELU's address, for a product that has one.
bool product_run_method(Device *device, const MlcProduct *product, const ProductPlan *plan,
                        int method, const void *a, const void *b, void *c, const void *bias,
                        const void *addend);
// Loads what the chosen method needs, and warns if that is the slow kernel.
bool product_adopt_verdict(Device *device, const MlcProduct *product, const ProductPlan *plan);

// Which of its task's arguments the operand is; -1 if the product has no such operand.
static inline int operand_argument(const MlcProduct *product, int operand) {
  if (operand == ADDEND)
    return product->has_addend || product->gelu_kernel ? MATRICES + product->has_bias : -1;
  return operand < MATRICES + product->has_bias ? operand : -1;
}

bool plain_products_load(Device *device);
// `addend` may be c, or NULL.
bool plain_product_run(Device *device, const MlcProduct *product, const void *a, const void *b,
                       void *c, const void *addend);
bool plain_bias_add(Device *device, const MlcProduct *product, void *c, const void *bias);

#endif
