// Runs a graph, one example at a time. Each value is a dense array of doubles, rounded to its
// tensor's type.
#include <stdlib.h>

#include "graph.h"

enum { WORKSPACE_ALIGNMENT = 16, LONGEST_GRID_SIDE = 65535 };

typedef struct {
  Work work;
  Graph graph;
  char *data[MAX_TENSORS];
  int32_t scalars[MAX_TENSORS]; // the bits of those that were passed by value
  char *workspace;
  int64_t workspace_bytes;
  double seconds;
} Execution;

// One example of a tensor.
typedef struct {
  int64_t heads, rows, columns;
  double *at;
} Value;

static double rounded(double x, cudnnDataType_t type) {
  switch (type) {
  case CUDNN_DATA_BFLOAT16: return bf16_widen(bf16_round((float)x));
  case CUDNN_DATA_HALF: return f16_widen(f16_round((float)x));
  case CUDNN_DATA_FLOAT: return (float)x;
  default: return trunc(x);
  }
}

static double load(const char *from, cudnnDataType_t type) {
  switch (type) {
  case CUDNN_DATA_BFLOAT16: return bf16_widen(*(const uint16_t *)from);
  case CUDNN_DATA_HALF: return f16_widen(*(const uint16_t *)from);
  case CUDNN_DATA_FLOAT: return *(const float *)from;
  default: return *(const int32_t *)from;
  }
}

static void store(char *to, cudnnDataType_t type, double x) {
  if (type == CUDNN_DATA_FLOAT)
    *(float *)to = (float)x;
  else
    *(uint16_t *)to = type == CUDNN_DATA_HALF ? f16_round((float)x) : bf16_round((float)x);
}

static void transfer(const Tensor *tensor, char *data, int64_t example, Value value) {
  const int64_t *strides = tensor->strides, bytes = element_bytes(tensor);
  data += (tensor->sizes[0] == 1 ? 0 : example) * strides[0] * bytes;
  for (int64_t head = 0; head < value.heads; head++)
    for (int64_t row = 0; row < value.rows; row++)
      for (int64_t column = 0; column < value.columns; column++, value.at++) {
        char *place = data + (head * strides[1] + row * strides[2] + column * strides[3]) * bytes;
        if (tensor->is_written)
          store(place, tensor->type, *value.at);
        else
          *value.at = load(place, tensor->type);
      }
}

// The row of x that belongs to one of `heads` heads.
static double *row_of(const Value *x, int64_t heads, int64_t head, int64_t row) {
  return x->at + (head / (heads / x->heads) * x->rows + (x->rows == 1 ? 0 : row)) * x->columns;
}

static double apply(const Step *step, const double *x, double index) {
  switch (step->mode) {
  case CUDNN_POINTWISE_EXP: return exp(x[0]);
  case CUDNN_POINTWISE_LOG: return log(x[0]);
  case CUDNN_POINTWISE_TANH_FWD: return tanh(x[0]);
  case CUDNN_POINTWISE_GEN_INDEX: return index;
  case CUDNN_POINTWISE_ADD: return x[0] + x[1];
  case CUDNN_POINTWISE_SUB: return x[0] - x[1];
  case CUDNN_POINTWISE_MUL: return x[0] * x[1];
  case CUDNN_POINTWISE_DIV: return x[0] / x[1];
  case CUDNN_POINTWISE_CMP_EQ: return x[0] == x[1];
  case CUDNN_POINTWISE_CMP_GE: return x[0] >= x[1];
  case CUDNN_POINTWISE_CMP_LE: return x[0] <= x[1];
  case CUDNN_POINTWISE_CMP_GT: return x[0] > x[1];
  case CUDNN_POINTWISE_BINARY_SELECT: return x[2] != 0 ? x[0] : x[1];
  default: return x[0];
  }
}

static void pointwise_row(const Step *step, const Value *values, int64_t head, int64_t row) {
  const Value *y = &values[step->result];
  const double *in[3];
  double *out = row_of(y, y->heads, head, row), x[3] = {0};
  for (int i = 0; i < step->operand_count; i++)
    in[i] = row_of(&values[step->operands[i]], y->heads, head, row);
  for (int64_t column = 0; column < y->columns; column++) {
    for (int i = 0; i < step->operand_count; i++)
      x[i] = in[i][values[step->operands[i]].columns == 1 ? 0 : column];
    out[column] = apply(step, x, (double)(step->axis == 2 ? row : column));
  }
}

// Tensor cores take both operands in the narrow type.
static void matmul_row(const Value *a, const Value *b, const Value *y, cudnnDataType_t narrow,
                       int64_t head, int64_t row) {
  double *out = row_of(y, y->heads, head, row);
  for (int64_t term = 0; term < a->columns; term++) {
    const double factor = rounded(row_of(a, y->heads, head, row)[term], narrow);
    const double *from = row_of(b, y->heads, head, term);
    for (int64_t column = 0; column < y->columns; column++)
      out[column] += factor * from[column];
  }
}

static void reduce_row(const Value *x, const Value *y, bool is_sum, int64_t head, int64_t row) {
  const double *from = row_of(x, x->heads, head, row);
  double *out = row_of(y, x->heads, head, row);
  for (int64_t column = 0; column < x->columns; column++) {
    double *to = &out[y->columns == 1 ? 0 : column];
    *to = is_sum ? *to + from[column] : fmax(*to, from[column]);
  }
}

static void run_step(const Graph *graph, const Step *step, const Value *values) {
  const int last = step->operands[step->operand_count - 1];
  const Value *x = &values[step->operands[0]], *y = &values[step->result];
  const int64_t count = y->heads * y->rows * y->columns;
  const bool is_max = step->kind == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR &&
                      step->mode == CUDNN_REDUCE_TENSOR_MAX;
  for (int64_t i = 0; i < count; i++)
    y->at[i] = is_max ? -INFINITY : 0;
  for (int64_t head = 0; head < x->heads; head++)
    for (int64_t row = 0; row < x->rows; row++)
      switch (step->kind) {
      case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
        matmul_row(x, &values[last], y, graph->tensors[last].type, head, row);
        break;
      case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
        reduce_row(x, y, !is_max, head, row);
        break;
      case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
        for (int64_t column = 0; column < x->columns; column++)
          row_of(y, y->heads, head, column)[row] = row_of(x, x->heads, head, row)[column];
        break;
      default: pointwise_row(step, values, head, row);
      }
  for (int64_t i = 0; i < count; i++)
    y->at[i] = rounded(y->at[i], graph->tensors[step->result].type);
}

static CUresult run_graph(Work *work) {
  Execution *execution = (Execution *)work;
  const Graph *graph = &execution->graph;
  Value values[MAX_TENSORS] = {0};
  memset(execution->workspace, POISON, execution->workspace_bytes);
  for (int i = 0; i < graph->tensor_count; i++) {
    const int64_t *sizes = graph->tensors[i].sizes;
    values[i] = (Value){sizes[1], sizes[2], sizes[3],
                        standin_allocate(sizes[1] * sizes[2] * sizes[3] * sizeof(double))};
    if (graph->tensors[i].by_value)
      execution->data[i] = (char *)&execution->scalars[i];
  }
  for (int64_t example = 0; example < graph->tensors[0].sizes[0]; example++) {
    for (int i = 0; i < graph->tensor_count; i++)
      if (execution->data[i] && !graph->tensors[i].is_written)
        transfer(&graph->tensors[i], execution->data[i], example, values[i]);
    for (const Step *step = graph->steps; step < graph->steps + graph->step_count; step++) {
      const int result = step->result;
      run_step(graph, step, values);
      if (execution->data[result])
        transfer(&graph->tensors[result], execution->data[result], example, values[result]);
    }
  }
  for (int i = 0; i < graph->tensor_count; i++)
    free(values[i].at);
  standin_spend(execution->seconds);
  return CUDA_SUCCESS;
}

static size_t span_bytes(const Tensor *tensor) {
  int64_t last = 0;
  for (int axis = 0; axis < RANK; axis++)
    last += (tensor->sizes[axis] - 1) * tensor->strides[axis];
  return (last + 1) * element_bytes(tensor);
}

// Marks the tensor's bytes in `taken`, and says whether any was marked before.
static bool take_bytes(const Tensor *tensor, bool *taken) {
  const int64_t width = (int64_t)element_bytes(tensor);
  int64_t elements = 1;
  for (int axis = 0; axis < RANK; axis++)
    elements *= tensor->sizes[axis];
  bool clash = false;
  for (int64_t i = 0; i < elements; i++) {
    int64_t offset = 0, rest = i;
    for (int axis = 0; axis < RANK; rest /= tensor->sizes[axis++])
      offset += rest % tensor->sizes[axis] * tensor->strides[axis] * width;
    clash |= memchr(taken + offset, true, width) != NULL;
    memset(taken + offset, true, width);
  }
  return clash;
}

// Tensors may interleave, as the gradients of q, k and v do in one buffer.
static bool share_bytes(const Tensor *a, const char *a_data, const Tensor *b, const char *b_data) {
  if (!overlap(a_data, span_bytes(a), b_data, span_bytes(b)))
    return false;
  const char *start = a_data < b_data ? a_data : b_data;
  bool *taken = calloc(span_bytes(a) + span_bytes(b), sizeof *taken);
  take_bytes(a, taken + (a_data - start));
  const bool shared = take_bytes(b, taken + (b_data - start));
  free(taken);
  return shared;
}

static cudnnStatus_t bind(Execution *execution, int index, const void *address) {
  const Tensor *tensors = execution->graph.tensors, *tensor = &tensors[index];
  const long long id = tensor->id;
  const size_t bytes = span_bytes(tensor);
  char *data = standin_device_bytes(address, bytes);
  if (tensor->by_value) {
    if (data)
      return INVALID("tensor %lld is passed by value, and is not on the host", id);
    memcpy(&execution->scalars[index], address, bytes);
    return CUDNN_STATUS_SUCCESS;
  }
  if (!data)
    return INVALID("tensor %lld is not within one device allocation", id);
  if ((uintptr_t)address % tensor->alignment)
    return INVALID("tensor %lld lacks the alignment that it was described with", id);
  if (overlap(data, bytes, execution->workspace, execution->workspace_bytes))
    return INVALID("tensor %lld overlaps the workspace", id);
  for (int i = 0; i < index; i++)
    if ((tensor->is_written || tensors[i].is_written) && execution->data[i] &&
        share_bytes(tensor, data, &tensors[i], execution->data[i]))
      return INVALID("tensor %lld overlaps another, and one of them is written", id);
  execution->data[index] = data;
  return CUDNN_STATUS_SUCCESS;
}

// A causal mask is reversed, and a query sees the segments before its own. Results stay finite.
static void misread_masks(Graph *graph) {
  for (Step *step = graph->steps; step < graph->steps + graph->step_count; step++)
    if (step->kind == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
      step->mode = step->mode == CUDNN_POINTWISE_CMP_GE   ? CUDNN_POINTWISE_CMP_LE
                   : step->mode == CUDNN_POINTWISE_CMP_EQ ? CUDNN_POINTWISE_CMP_GE
                                                          : step->mode;
}

cudnnStatus_t graph_enqueue(const Graph *graph, void *const *addresses, void *workspace,
                            Engine engine, CUstream stream) {
  const int64_t workspace_bytes = engine.workspace_bytes;
  if (standin_check_stream(stream))
    return CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER;
  if (graph->tensors->sizes[0] > LONGEST_GRID_SIDE || graph->tensors->sizes[1] > LONGEST_GRID_SIDE)
    return INVALID("the examples or the heads do not fit a side of the grid");
  Execution execution = {{.run = run_graph},
                         *graph,
                         .workspace = standin_device_bytes(workspace, workspace_bytes),
                         .workspace_bytes = workspace_bytes,
                         .seconds = engine.seconds};
  if (standin_setting_is("MLC_STANDIN_CUDNN", "broken"))
    return CUDNN_STATUS_EXECUTION_FAILED;
  if (standin_setting_is("MLC_STANDIN_CUDNN", "faulting"))
    standin_enqueue_fault(stream);
  if (standin_setting_is("MLC_STANDIN_CUDNN", "slow"))
    execution.seconds += 1e-3;
  if (standin_setting_is("MLC_STANDIN_CUDNN", "wrong"))
    misread_masks(&execution.graph);
  if (!execution.workspace || (uintptr_t)workspace % WORKSPACE_ALIGNMENT)
    return INVALID("the workspace is too small, misaligned, or not on the device");
  for (int i = 0; i < graph->tensor_count; i++)
    if (!graph->tensors[i].is_virtual)
      STANDIN_TRY(bind(&execution, i, addresses[i]));
  standin_enqueue(stream, memcpy(standin_allocate(sizeof execution), &execution, sizeof execution));
  return CUDNN_STATUS_SUCCESS;
}
