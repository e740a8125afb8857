// The rules for a graph, and for what the flash kernels take.
#include <dlfcn.h>

#include "graph.h"

int pointwise_arity(cudnnPointwiseMode_t mode) {
  switch (mode) {
  case CUDNN_POINTWISE_EXP:
  case CUDNN_POINTWISE_LOG:
  case CUDNN_POINTWISE_TANH_FWD:
  case CUDNN_POINTWISE_IDENTITY:
  case CUDNN_POINTWISE_GEN_INDEX: return 1;
  case CUDNN_POINTWISE_ADD:
  case CUDNN_POINTWISE_SUB:
  case CUDNN_POINTWISE_MUL:
  case CUDNN_POINTWISE_DIV:
  case CUDNN_POINTWISE_CMP_EQ:
  case CUDNN_POINTWISE_CMP_GE:
  case CUDNN_POINTWISE_CMP_LE:
  case CUDNN_POINTWISE_CMP_GT: return 2;
  case CUDNN_POINTWISE_BINARY_SELECT: return 3;
  default: return 0;
  }
}

// Only a pointwise operation's later operands broadcast, and heads may come in groups.
static bool sizes_agree(const Step *step, const Tensor *operands, const int64_t *result) {
  const int64_t *a = operands[0].sizes, *b = operands[step->operand_count - 1].sizes;
  bool agree = a[0] == result[0];
  switch (step->kind) {
  case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
    return agree && b[0] == a[0] && a[1] == result[1] && a[1] % b[1] == 0 && a[2] == result[2] &&
           a[3] == b[2] && b[3] == result[3];
  case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
    return agree && a[1] % result[1] == 0 && a[2] == result[2] &&
           (a[3] == result[3] || result[3] == 1);
  case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
    return agree && a[1] == result[1] && a[2] == result[3] && a[3] == result[2];
  default:
    for (int i = 0; i < step->operand_count; i++)
      for (int axis = 0; axis < RANK; axis++)
        agree &= operands[i].sizes[axis] == result[axis] || (i && operands[i].sizes[axis] == 1);
    return agree;
  }
}

static int find(const Graph *graph, int64_t id) {
  int index = 0;
  while (index < graph->tensor_count && graph->tensors[index].id != id)
    index++;
  return index;
}

static bool same_tensor(const Tensor *a, const Tensor *b) {
  return a->type == b->type && a->is_virtual == b->is_virtual &&
         memcmp(a->sizes, b->sizes, sizeof a->sizes) == 0 &&
         memcmp(a->strides, b->strides, sizeof a->strides) == 0;
}

cudnnStatus_t graph_add(Graph *graph, Step step, const Tensor *operands, const Tensor *result) {
  if (graph->step_count == MAX_STEPS || graph->tensor_count + step.operand_count >= MAX_TENSORS)
    return INVALID("the graph is too large to simulate");
  if (!sizes_agree(&step, operands, result->sizes))
    return INVALID("the sizes of operation %d do not agree", graph->step_count);
  if (step.kind == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR &&
      (operands->strides[2] != result->strides[3] || operands->strides[3] != result->strides[2]))
    return INVALID("a reshape is simulated only where it swaps the last two strides");
  for (int i = 0; i < step.operand_count; i++) {
    int index = step.operands[i] = find(graph, operands[i].id);
    if (index == graph->tensor_count && operands[i].is_virtual)
      return INVALID("no earlier operation makes the virtual tensor %lld",
                     (long long)operands[i].id);
    if (index == graph->tensor_count)
      graph->tensors[graph->tensor_count++] = operands[i];
    if (!same_tensor(&graph->tensors[index], &operands[i]))
      return INVALID("two tensors have the id %lld", (long long)operands[i].id);
  }
  step.result = find(graph, result->id);
  if (step.result < graph->tensor_count || result->by_value)
    return INVALID("the tensor %lld cannot be written", (long long)result->id);
  graph->tensors[graph->tensor_count] = *result;
  graph->tensors[graph->tensor_count++].is_written = true;
  graph->steps[graph->step_count++] = step;
  return CUDNN_STATUS_SUCCESS;
}

// Matrices have rows of whole 16-byte vectors, perhaps transposed. Float32 buffers are dense.
static bool suits_flash_kernels(const Tensor *tensor) {
  const int64_t *sizes = tensor->sizes, *strides = tensor->strides;
  if (tensor->is_virtual || tensor->by_value || tensor->type == CUDNN_DATA_INT32)
    return true;
  if (!is_half(tensor))
    return strides[3] == 1 && strides[2] == sizes[3] && strides[1] == sizes[2] * strides[2] &&
           strides[0] == sizes[1] * strides[1];
  const int inner = strides[3] == 1 ? 3 : 2;
  return strides[inner] == 1 && sizes[inner] <= 256 && tensor->alignment % 16 == 0 &&
         (sizes[inner] | strides[0] | strides[1] | strides[5 - inner]) % 8 == 0;
}

// cuDNN compiles its kernels with the NVRTC of its own CUDA, which it asks the loader for by name.
static bool finds_nvrtc(void) {
  return dlopen(cudnnGetCudartVersion() < 13000 ? "libnvrtc.so.12" : "libnvrtc.so.13", RTLD_NOW);
}

bool graph_has_engine(const Graph *graph, bool is_named) {
  enum { FORWARD_MATMULS = 2, BACKWARD_MATMULS = 5 };
  int matmuls = 0;
  bool suits = true;
  for (const Step *step = graph->steps; step < graph->steps + graph->step_count; step++)
    if (step->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) {
      matmuls++;
      suits &= is_half(&graph->tensors[step->operands[1]]);
    }
  for (int i = 0; i < graph->tensor_count; i++)
    suits &= suits_flash_kernels(&graph->tensors[i]);
  if (standin_setting_is("MLC_STANDIN_CUDNN", "none") || !finds_nvrtc())
    return false;
  if (matmuls == FORWARD_MATMULS)
    return suits && !is_named;
  return suits && matmuls == BACKWARD_MATMULS &&
         !standin_setting_is("MLC_STANDIN_CUDNN", "forward") &&
         is_named == standin_setting_is("MLC_STANDIN_CUDNN", "ordered");
}
