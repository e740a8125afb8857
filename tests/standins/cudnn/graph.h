// The stand-in for cuDNN: descriptors, which finalising turns into the graphs below, and an
// interpreter for those. It knows operations, not attention, so a wrong formula gives wrong
// numbers.
#ifndef MLC_STANDIN_CUDNN_GRAPH_H
#define MLC_STANDIN_CUDNN_GRAPH_H

#include <cudnn_graph.h>

#include "../standin.h"

enum { RANK = 4, MAX_TENSORS = 96, MAX_STEPS = 64 };

typedef struct {
  int64_t id, sizes[RANK], strides[RANK], alignment;
  cudnnDataType_t type;
  bool is_virtual, by_value;
  bool is_written; // by a step of the graph
} Tensor;

typedef struct {
  cudnnBackendDescriptorType_t kind;
  int mode; // a cudnnPointwiseMode_t or a cudnnReduceTensorOp_t
  int64_t axis;
  int operand_count, operands[3], result; // in the graph's tensors
} Step;

typedef struct {
  int tensor_count, step_count;
  Tensor tensors[MAX_TENSORS];
  Step steps[MAX_STEPS]; // operands first
} Graph;

typedef struct {
  int64_t workspace_bytes;
  double seconds;
} Engine;

#define INVALID(...) standin_reject(CUDNN_STATUS_BAD_PARAM, "cuDNN: " __VA_ARGS__)

static inline int element_bytes(const Tensor *tensor) {
  return tensor->type == CUDNN_DATA_FLOAT || tensor->type == CUDNN_DATA_INT32 ? 4 : 2;
}

static inline bool is_half(const Tensor *tensor) {
  return tensor->type == CUDNN_DATA_BFLOAT16 || tensor->type == CUDNN_DATA_HALF;
}

// How many operands a pointwise mode takes; 0 if it is not simulated.
int pointwise_arity(cudnnPointwiseMode_t mode);
// Adds the step, if its tensors' sizes agree and its operands are there by now.
cudnnStatus_t graph_add(Graph *graph, Step step, const Tensor *operands, const Tensor *result);
// Whether a flash kernel could run the graph: one that is suggested, or the ordered one, if named.
bool graph_has_engine(const Graph *graph, bool is_named);

// `addresses` has one for each of the graph's tensors that is not virtual.
cudnnStatus_t graph_enqueue(const Graph *graph, void *const *addresses, void *workspace,
                            Engine engine, CUstream stream);

#endif
