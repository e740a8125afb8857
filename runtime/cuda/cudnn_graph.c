// Graphs in cuDNN's back-end interface, where everything is a descriptor with attributes.
#include "runtime/cuda/cudnn_graph.h"

#include "runtime/support/numbers.h"

#include <assert.h>

enum { TENSOR_ALIGNMENT = 16, WORKSPACE_ALIGNMENT = 256 };

typedef struct {
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type;
  int64_t count; // 0 leaves the attribute out
  const void *values;
} Attribute;

#define VALUES(name, type, count, values)                                                          \
  { CUDNN_ATTR_##name, CUDNN_TYPE_##type, count, values }
#define VALUE(name, type, value) VALUES(name, type, 1, &(value))
#define REFERENCE(name, descriptor) VALUES(name, BACKEND_DESCRIPTOR, !!(descriptor), &(descriptor))
#define LIST_OF(...)                                                                               \
  (const Attribute[]){__VA_ARGS__}, sizeof((Attribute[]){__VA_ARGS__}) / sizeof(Attribute)
// A finished descriptor, which the graph keeps.
#define DESCRIBE(graph, kind, ...)                                                                 \
  describe(graph, CUDNN_BACKEND_##kind##_DESCRIPTOR, LIST_OF(__VA_ARGS__))

static cudnnStatus_t fill(const Nvidia *nvidia, cudnnBackendDescriptor_t descriptor,
                          const Attribute *attributes, size_t count) {
  cudnnStatus_t status = CUDNN_STATUS_SUCCESS;
  for (const Attribute *next = attributes; next < attributes + count && !status; next++)
    if (next->count)
      status = nvidia->cudnnBackendSetAttribute(descriptor, next->name, next->type, next->count,
                                                next->values);
  return status ? status : nvidia->cudnnBackendFinalize(descriptor);
}

static cudnnBackendDescriptor_t create(CudnnGraph *graph, cudnnBackendDescriptorType_t kind) {
  assert(graph->descriptor_count < MAX_DESCRIPTORS);
  cudnnBackendDescriptor_t *descriptor = &graph->descriptors[graph->descriptor_count];
  if (!graph->status)
    graph->status = graph->nvidia->cudnnBackendCreateDescriptor(kind, descriptor);
  graph->descriptor_count += !graph->status;
  return graph->status ? NULL : *descriptor;
}

static cudnnBackendDescriptor_t describe(CudnnGraph *graph, cudnnBackendDescriptorType_t kind,
                                         const Attribute *attributes, size_t count) {
  cudnnBackendDescriptor_t descriptor = create(graph, kind);
  if (descriptor)
    graph->status = fill(graph->nvidia, descriptor, attributes, count);
  return descriptor;
}

CudnnLayout cudnn_dense(int64_t batch, int64_t heads, int64_t rows, int64_t columns) {
  return (CudnnLayout){{batch, heads, rows, columns},
                       {heads * rows * columns, rows * columns, columns, 1}};
}

CudnnLayout cudnn_transposed(CudnnLayout layout) {
  const int64_t *sizes = layout.sizes, *strides = layout.strides;
  return (CudnnLayout){{sizes[0], sizes[1], sizes[3], sizes[2]},
                       {strides[0], strides[1], strides[3], strides[2]}};
}

// Without a binding, it is virtual.
static CudnnTensor tensor(CudnnGraph *graph, cudnnDataType_t type, CudnnLayout layout,
                          const CudnnBinding *binding) {
  const int64_t id = graph->descriptor_count + 1, alignment = TENSOR_ALIGNMENT;
  const bool is_virtual = !binding, by_value = binding && binding->is_scalar;
  if (binding) {
    assert(graph->binding_count < MAX_BINDINGS);
    graph->bindings[graph->binding_count] = *binding;
    graph->bindings[graph->binding_count++].id = id;
  }
  return (CudnnTensor){DESCRIBE(graph, TENSOR, VALUE(TENSOR_DATA_TYPE, DATA_TYPE, type),
                                VALUES(TENSOR_DIMENSIONS, INT64, CUDNN_RANK, layout.sizes),
                                VALUES(TENSOR_STRIDES, INT64, CUDNN_RANK, layout.strides),
                                VALUE(TENSOR_UNIQUE_ID, INT64, id),
                                VALUE(TENSOR_BYTE_ALIGNMENT, INT64, alignment),
                                VALUE(TENSOR_IS_VIRTUAL, BOOLEAN, is_virtual),
                                VALUE(TENSOR_IS_BY_VALUE, BOOLEAN, by_value)),
                       layout};
}

CudnnTensor cudnn_virtual(CudnnGraph *graph, cudnnDataType_t type, CudnnLayout layout) {
  return tensor(graph, type, layout, NULL);
}

CudnnTensor cudnn_buffer(CudnnGraph *graph, cudnnDataType_t type, CudnnLayout layout,
                         int argument) {
  CudnnBinding binding = {.argument = argument, .offset = graph->buffer_bytes};
  int64_t bytes = layout.sizes[0] * layout.strides[0] * (type == CUDNN_DATA_FLOAT ? 4 : 2);
  if (!argument)
    graph->buffer_bytes += divide_up(bytes, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT;
  return tensor(graph, type, layout, &binding);
}

CudnnTensor cudnn_scalar(CudnnGraph *graph, cudnnDataType_t type, double number, int sign,
                         int argument) {
  CudnnBinding binding = {
      .argument = argument, .is_scalar = true, .type = type, .number = number, .sign = sign};
  return tensor(graph, type, cudnn_dense(1, 1, 1, 1), &binding);
}

static CudnnTensor add_operation(CudnnGraph *graph, cudnnBackendDescriptor_t operation,
                                 CudnnTensor result) {
  assert(graph->operation_count < MAX_OPERATIONS);
  graph->operations[graph->operation_count++] = operation;
  return result;
}

CudnnTensor cudnn_pointwise(CudnnGraph *graph, CudnnPointwise operation, CudnnTensor result) {
  const CudnnTensor *operands = operation.operands;
  const bool has_axis = operation.mode == CUDNN_POINTWISE_GEN_INDEX;
  cudnnBackendDescriptor_t how =
      DESCRIBE(graph, POINTWISE, VALUE(POINTWISE_MODE, POINTWISE_MODE, operation.mode),
               VALUE(POINTWISE_MATH_PREC, DATA_TYPE, operation.arithmetic),
               VALUES(POINTWISE_AXIS, INT64, has_axis, &operation.axis));
  cudnnBackendDescriptor_t step =
      DESCRIBE(graph, OPERATION_POINTWISE, REFERENCE(OPERATION_POINTWISE_PW_DESCRIPTOR, how),
               REFERENCE(OPERATION_POINTWISE_XDESC, operands[0].descriptor),
               REFERENCE(OPERATION_POINTWISE_BDESC, operands[1].descriptor),
               REFERENCE(OPERATION_POINTWISE_TDESC, operands[2].descriptor),
               REFERENCE(OPERATION_POINTWISE_YDESC, result.descriptor));
  return add_operation(graph, step, result);
}

static const cudnnDataType_t sum_type = CUDNN_DATA_FLOAT;

CudnnTensor cudnn_matmul(CudnnGraph *graph, CudnnTensor a, CudnnTensor b, CudnnTensor result) {
  cudnnBackendDescriptor_t how =
      DESCRIBE(graph, MATMUL, VALUE(MATMUL_COMP_TYPE, DATA_TYPE, sum_type));
  cudnnBackendDescriptor_t step =
      DESCRIBE(graph, OPERATION_MATMUL, REFERENCE(OPERATION_MATMUL_DESC, how),
               REFERENCE(OPERATION_MATMUL_ADESC, a.descriptor),
               REFERENCE(OPERATION_MATMUL_BDESC, b.descriptor),
               REFERENCE(OPERATION_MATMUL_CDESC, result.descriptor));
  return add_operation(graph, step, result);
}

CudnnTensor cudnn_reduce(CudnnGraph *graph, cudnnReduceTensorOp_t how, CudnnTensor x,
                         CudnnTensor result) {
  cudnnBackendDescriptor_t reduction =
      DESCRIBE(graph, REDUCTION, VALUE(REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, how),
               VALUE(REDUCTION_COMP_TYPE, DATA_TYPE, sum_type));
  cudnnBackendDescriptor_t step =
      DESCRIBE(graph, OPERATION_REDUCTION, REFERENCE(OPERATION_REDUCTION_DESC, reduction),
               REFERENCE(OPERATION_REDUCTION_XDESC, x.descriptor),
               REFERENCE(OPERATION_REDUCTION_YDESC, result.descriptor));
  return add_operation(graph, step, result);
}

CudnnTensor cudnn_reshape(CudnnGraph *graph, CudnnTensor x, CudnnTensor result) {
  cudnnBackendDescriptor_t step =
      DESCRIBE(graph, OPERATION_RESHAPE, REFERENCE(OPERATION_RESHAPE_XDESC, x.descriptor),
               REFERENCE(OPERATION_RESHAPE_YDESC, result.descriptor));
  return add_operation(graph, step, result);
}

// This and the next return how many of `engines` they have filled, best first.
static int64_t name_engine(CudnnGraph *graph, cudnnBackendDescriptor_t whole,
                           const CudnnEngine *named, cudnnBackendDescriptor_t *engines) {
  cudnnBackendDescriptor_t knobs[ENGINE_KNOBS];
  cudnnBackendDescriptor_t engine =
      DESCRIBE(graph, ENGINE, REFERENCE(ENGINE_OPERATION_GRAPH, whole),
               VALUE(ENGINE_GLOBAL_INDEX, INT64, named->number));
  for (int i = 0; i < ENGINE_KNOBS; i++)
    knobs[i] =
        DESCRIBE(graph, KNOB_CHOICE, VALUE(KNOB_CHOICE_KNOB_TYPE, KNOB_TYPE, named->knobs[i].type),
                 VALUE(KNOB_CHOICE_KNOB_VALUE, INT64, named->knobs[i].value));
  *engines = DESCRIBE(graph, ENGINECFG, REFERENCE(ENGINECFG_ENGINE, engine),
                      VALUES(ENGINECFG_KNOB_CHOICES, BACKEND_DESCRIPTOR, ENGINE_KNOBS, knobs));
  return !graph->status;
}

static int64_t suggest_engines(CudnnGraph *graph, cudnnBackendDescriptor_t whole,
                               cudnnBackendDescriptor_t *engines) {
  const cudnnBackendHeurMode_t mode = CUDNN_HEUR_MODE_A;
  cudnnBackendDescriptor_t heuristic =
      DESCRIBE(graph, ENGINEHEUR, REFERENCE(ENGINEHEUR_OPERATION_GRAPH, whole),
               VALUE(ENGINEHEUR_MODE, HEUR_MODE, mode));
  for (int i = 0; i < MAX_ENGINES; i++)
    engines[i] = create(graph, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  int64_t count = 0;
  if (!graph->status)
    graph->status = graph->nvidia->cudnnBackendGetAttribute(
        heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_ENGINES,
        &count, engines);
  return graph->status ? 0 : min(count, MAX_ENGINES);
}

bool cudnn_find_engines(CudnnGraph *graph, const CudnnEngine *engine) {
  cudnnBackendDescriptor_t whole = DESCRIBE(
      graph, OPERATIONGRAPH, VALUE(OPERATIONGRAPH_HANDLE, HANDLE, graph->handle),
      VALUES(OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, graph->operation_count, graph->operations));
  graph->engine_count = (int)(engine ? name_engine(graph, whole, engine, graph->engines)
                                     : suggest_engines(graph, whole, graph->engines));
  return graph->engine_count;
}

bool cudnn_build(CudnnGraph *graph, int engine, int64_t workspace_bytes) {
  graph->status = CUDNN_STATUS_SUCCESS;
  cudnnBackendDescriptor_t plan =
      DESCRIBE(graph, EXECUTION_PLAN, VALUE(EXECUTION_PLAN_HANDLE, HANDLE, graph->handle),
               REFERENCE(EXECUTION_PLAN_ENGINE_CONFIG, graph->engines[engine]));
  int64_t returned;
  if (!graph->status)
    graph->status = graph->nvidia->cudnnBackendGetAttribute(
        plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &returned,
        &graph->engine_bytes);
  if (!graph->status && graph->buffer_bytes + graph->engine_bytes <= workspace_bytes)
    graph->plans[engine] = plan;
  return graph->plans[engine];
}

cudnnStatus_t cudnn_run(const CudnnGraph *graph, int engine, const MlcValue *arguments,
                        char *workspace) {
  int64_t ids[MAX_BINDINGS];
  void *addresses[MAX_BINDINGS];
  // cuDNN reads scalars from the host, during the call.
  struct {
    _Alignas(TENSOR_ALIGNMENT) float real;
    _Alignas(TENSOR_ALIGNMENT) int32_t whole;
  } scalars[MAX_BINDINGS];
  for (int i = 0; i < graph->binding_count; i++) {
    const CudnnBinding *binding = &graph->bindings[i];
    const MlcValue *argument = binding->argument ? &arguments[binding->argument - 1] : NULL;
    ids[i] = binding->id;
    if (!binding->is_scalar) {
      addresses[i] = argument ? argument->pointer : workspace + binding->offset;
      continue;
    }
    double number = binding->number + (argument ? (double)(binding->sign * argument->number) : 0);
    if (binding->type == CUDNN_DATA_FLOAT) {
      scalars[i].real = (float)number;
      addresses[i] = &scalars[i].real;
    } else {
      scalars[i].whole = (int32_t)number;
      addresses[i] = &scalars[i].whole;
    }
  }
  const Nvidia *nvidia = graph->nvidia;
  void *engine_space = workspace + graph->buffer_bytes;
  cudnnBackendDescriptor_t pack;
  cudnnStatus_t status =
      nvidia->cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack);
  if (status)
    return status;
  status =
      fill(nvidia, pack,
           LIST_OF(VALUES(VARIANT_PACK_UNIQUE_IDS, INT64, graph->binding_count, ids),
                   VALUES(VARIANT_PACK_DATA_POINTERS, VOID_PTR, graph->binding_count, addresses),
                   VALUE(VARIANT_PACK_WORKSPACE, VOID_PTR, engine_space)));
  if (!status)
    status = nvidia->cudnnBackendExecute(graph->handle, graph->plans[engine], pack);
  nvidia->cudnnBackendDestroyDescriptor(pack);
  return status;
}

void cudnn_destroy(CudnnGraph *graph) {
  while (graph->descriptor_count)
    graph->nvidia->cudnnBackendDestroyDescriptor(graph->descriptors[--graph->descriptor_count]);
}
