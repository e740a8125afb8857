// cuDNN's back-end interface. A descriptor takes the attributes of its kind, with their types,
// until it is finalised, and can be used only after that.
#include <stdlib.h>

#include "graph.h"

// The first engine that the heuristic suggests needs more room than any GPU has. On the made-up
// clock the third is quicker than the second, and both are quicker than a kernel of the trainer's.
static const Engine engines_known[] = {{1LL << 50, 0}, {256, 8e-7}, {256, 0}};

typedef struct {
  cudnnBackendDescriptorType_t kind;
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type;
  bool is_required;
  cudnnBackendDescriptorType_t refers_to;
} Rule;

#define KIND(name) CUDNN_BACKEND_##name##_DESCRIPTOR
#define VALUE(owner, attribute, of, required)                                                      \
  { KIND(owner), CUDNN_ATTR_##attribute, CUDNN_TYPE_##of, .is_required = (required) }
#define REFERENCE(owner, attribute, other, required)                                               \
  { KIND(owner), CUDNN_ATTR_##attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, required, KIND(other) }

static const Rule rules[] = {
    VALUE(TENSOR, TENSOR_DATA_TYPE, DATA_TYPE, true),
    VALUE(TENSOR, TENSOR_DIMENSIONS, INT64, true),
    VALUE(TENSOR, TENSOR_STRIDES, INT64, true),
    VALUE(TENSOR, TENSOR_UNIQUE_ID, INT64, true),
    VALUE(TENSOR, TENSOR_BYTE_ALIGNMENT, INT64, true),
    VALUE(TENSOR, TENSOR_IS_VIRTUAL, BOOLEAN, false),
    VALUE(TENSOR, TENSOR_IS_BY_VALUE, BOOLEAN, false),
    VALUE(POINTWISE, POINTWISE_MODE, POINTWISE_MODE, true),
    VALUE(POINTWISE, POINTWISE_MATH_PREC, DATA_TYPE, true),
    VALUE(POINTWISE, POINTWISE_AXIS, INT64, false),
    REFERENCE(OPERATION_POINTWISE, OPERATION_POINTWISE_PW_DESCRIPTOR, POINTWISE, true),
    REFERENCE(OPERATION_POINTWISE, OPERATION_POINTWISE_XDESC, TENSOR, true),
    REFERENCE(OPERATION_POINTWISE, OPERATION_POINTWISE_BDESC, TENSOR, false),
    REFERENCE(OPERATION_POINTWISE, OPERATION_POINTWISE_TDESC, TENSOR, false),
    REFERENCE(OPERATION_POINTWISE, OPERATION_POINTWISE_YDESC, TENSOR, true),
    VALUE(MATMUL, MATMUL_COMP_TYPE, DATA_TYPE, true),
    REFERENCE(OPERATION_MATMUL, OPERATION_MATMUL_DESC, MATMUL, true),
    REFERENCE(OPERATION_MATMUL, OPERATION_MATMUL_ADESC, TENSOR, true),
    REFERENCE(OPERATION_MATMUL, OPERATION_MATMUL_BDESC, TENSOR, true),
    REFERENCE(OPERATION_MATMUL, OPERATION_MATMUL_CDESC, TENSOR, true),
    VALUE(REDUCTION, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, true),
    VALUE(REDUCTION, REDUCTION_COMP_TYPE, DATA_TYPE, true),
    REFERENCE(OPERATION_REDUCTION, OPERATION_REDUCTION_DESC, REDUCTION, true),
    REFERENCE(OPERATION_REDUCTION, OPERATION_REDUCTION_XDESC, TENSOR, true),
    REFERENCE(OPERATION_REDUCTION, OPERATION_REDUCTION_YDESC, TENSOR, true),
    REFERENCE(OPERATION_RESHAPE, OPERATION_RESHAPE_XDESC, TENSOR, true),
    REFERENCE(OPERATION_RESHAPE, OPERATION_RESHAPE_YDESC, TENSOR, true),
    VALUE(OPERATIONGRAPH, OPERATIONGRAPH_HANDLE, HANDLE, true),
    VALUE(OPERATIONGRAPH, OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, true),
    REFERENCE(ENGINEHEUR, ENGINEHEUR_OPERATION_GRAPH, OPERATIONGRAPH, true),
    VALUE(ENGINEHEUR, ENGINEHEUR_MODE, HEUR_MODE, true),
    REFERENCE(ENGINE, ENGINE_OPERATION_GRAPH, OPERATIONGRAPH, true),
    VALUE(ENGINE, ENGINE_GLOBAL_INDEX, INT64, true),
    VALUE(KNOB_CHOICE, KNOB_CHOICE_KNOB_TYPE, KNOB_TYPE, true),
    VALUE(KNOB_CHOICE, KNOB_CHOICE_KNOB_VALUE, INT64, true),
    REFERENCE(ENGINECFG, ENGINECFG_ENGINE, ENGINE, true),
    REFERENCE(ENGINECFG, ENGINECFG_KNOB_CHOICES, KNOB_CHOICE, true),
    VALUE(EXECUTION_PLAN, EXECUTION_PLAN_HANDLE, HANDLE, true),
    REFERENCE(EXECUTION_PLAN, EXECUTION_PLAN_ENGINE_CONFIG, ENGINECFG, true),
    VALUE(VARIANT_PACK, VARIANT_PACK_UNIQUE_IDS, INT64, true),
    VALUE(VARIANT_PACK, VARIANT_PACK_DATA_POINTERS, VOID_PTR, true),
    VALUE(VARIANT_PACK, VARIANT_PACK_WORKSPACE, VOID_PTR, true),
};

enum { RULE_COUNT = sizeof rules / sizeof *rules };

typedef struct Descriptor Descriptor;

typedef union {
  int64_t number;
  void *pointer;
  const Descriptor *descriptor;
} Element;

typedef struct {
  int64_t count;
  Element *elements;
} Attribute;

struct Descriptor {
  cudnnBackendDescriptorType_t kind;
  bool is_final;
  Attribute attributes[RULE_COUNT];
  Graph *graph;  // its own for an operation graph; else that of the one that it is for
  Engine engine; // of an engine's configuration, or a plan
};

struct cudnnContext {
  CUstream stream;
};

static int rule_for(cudnnBackendDescriptorType_t kind, cudnnBackendAttributeName_t name) {
  int index = 0;
  while (index < RULE_COUNT && (rules[index].kind != kind || rules[index].name != name))
    index++;
  return index;
}

#define ATTRIBUTE(descriptor, name)                                                                \
  (&(descriptor)->attributes[rule_for((descriptor)->kind, CUDNN_ATTR_##name)])
#define FIRST(descriptor, name) first_of(ATTRIBUTE(descriptor, name))

static Element first_of(const Attribute *attribute) {
  return attribute->count ? attribute->elements[0] : (Element){0};
}

size_t cudnnGetVersion(void) {
  return standin_setting_is("MLC_STANDIN_CUDNN", "old")    ? 90800
         : standin_setting_is("MLC_STANDIN_CUDNN", "9.14") ? 91400
         : standin_setting_is("MLC_STANDIN_CUDNN", "ordered")
             ? 92500
             : 91900 + standin_patch_level("MLC_STANDIN_CUDNN");
}

size_t cudnnGetCudartVersion(void) {
  return standin_setting_is("MLC_STANDIN_CUDNN_CUDA", "12") ? 12080 : 13000;
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_BAD_PARAM ? "CUDNN_STATUS_BAD_PARAM"
                                          : "CUDNN_STATUS_EXECUTION_FAILED";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  if (standin_check_context())
    return CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER;
  if (standin_take_memory(__func__))
    return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
  *handle = standin_allocate(sizeof **handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  free(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  return standin_check_stream(streamId) ? CUDNN_STATUS_BAD_PARAM : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t *descriptor) {
  Descriptor *made = *descriptor = standin_allocate(sizeof *made);
  made->kind = descriptorType;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  Descriptor *self = descriptor;
  for (int i = 0; i < RULE_COUNT; i++)
    free(self->attributes[i].elements);
  if (self->kind == KIND(OPERATIONGRAPH))
    free(self->graph);
  free(self);
  return CUDNN_STATUS_SUCCESS;
}

static Element element_at(const void *array, cudnnBackendAttributeType_t type, int64_t index) {
  switch (type) {
  case CUDNN_TYPE_BOOLEAN: return (Element){((const bool *)array)[index]};
  case CUDNN_TYPE_INT64: return (Element){((const int64_t *)array)[index]};
  case CUDNN_TYPE_HANDLE:
  case CUDNN_TYPE_VOID_PTR:
  case CUDNN_TYPE_BACKEND_DESCRIPTOR: return (Element){.pointer = ((void *const *)array)[index]};
  default: return (Element){((const int *)array)[index]};
  }
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t elementCount, const void *arrayOfElements) {
  Descriptor *self = descriptor;
  const int index = rule_for(self->kind, attributeName);
  if (self->is_final || index == RULE_COUNT || rules[index].type != attributeType ||
      elementCount < 1)
    return INVALID("this descriptor does not take attribute %d as type %d now", attributeName,
                   attributeType);
  for (int64_t i = 0; i < elementCount; i++) {
    const Element element = element_at(arrayOfElements, attributeType, i);
    if (attributeType == CUDNN_TYPE_HANDLE && !element.pointer)
      return INVALID("attribute %d is given no handle", attributeName);
    if (attributeType == CUDNN_TYPE_BACKEND_DESCRIPTOR &&
        (!element.descriptor || !element.descriptor->is_final ||
         (self->kind != KIND(OPERATIONGRAPH) &&
          element.descriptor->kind != rules[index].refers_to)))
      return INVALID("attribute %d needs a finalised descriptor of its kind", attributeName);
  }
  Attribute *attribute = &self->attributes[index];
  free(attribute->elements);
  *attribute = (Attribute){elementCount, standin_allocate(elementCount * sizeof(Element))};
  for (int64_t i = 0; i < elementCount; i++)
    attribute->elements[i] = element_at(arrayOfElements, attributeType, i);
  return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t read_tensor(const Descriptor *self, Tensor *tensor) {
  const Attribute *sizes = ATTRIBUTE(self, TENSOR_DIMENSIONS);
  const Attribute *strides = ATTRIBUTE(self, TENSOR_STRIDES);
  *tensor = (Tensor){.id = FIRST(self, TENSOR_UNIQUE_ID).number,
                     .alignment = FIRST(self, TENSOR_BYTE_ALIGNMENT).number,
                     .type = FIRST(self, TENSOR_DATA_TYPE).number,
                     .is_virtual = FIRST(self, TENSOR_IS_VIRTUAL).number,
                     .by_value = FIRST(self, TENSOR_IS_BY_VALUE).number};
  if (sizes->count != RANK || strides->count != RANK || tensor->alignment < 1)
    return INVALID("a tensor needs four sizes, four strides and an alignment");
  for (int axis = 0; axis < RANK; axis++) {
    tensor->sizes[axis] = sizes->elements[axis].number;
    tensor->strides[axis] = strides->elements[axis].number;
    if (tensor->sizes[axis] < 1 || tensor->strides[axis] < 1 ||
        (tensor->by_value && (tensor->is_virtual || tensor->sizes[axis] > 1)))
      return INVALID("sizes and strides must be positive, and only a scalar is passed by value");
  }
  return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t read_mode(const Descriptor *operation, Step *step) {
  if (operation->kind == KIND(OPERATION_REDUCTION)) {
    const Descriptor *how = FIRST(operation, OPERATION_REDUCTION_DESC).descriptor;
    step->mode = (int)FIRST(how, REDUCTION_OPERATOR).number;
    if (step->mode != CUDNN_REDUCE_TENSOR_ADD && step->mode != CUDNN_REDUCE_TENSOR_MAX)
      return INVALID("the reduction %d is not simulated", step->mode);
  } else if (operation->kind == KIND(OPERATION_POINTWISE)) {
    const Descriptor *how = FIRST(operation, OPERATION_POINTWISE_PW_DESCRIPTOR).descriptor;
    step->mode = (int)FIRST(how, POINTWISE_MODE).number;
    step->axis = FIRST(how, POINTWISE_AXIS).number;
    if (step->operand_count != pointwise_arity(step->mode) ||
        (step->mode == CUDNN_POINTWISE_GEN_INDEX && step->axis != 2 && step->axis != 3))
      return INVALID("the pointwise mode %d has the wrong tensors or axis", step->mode);
  }
  return CUDNN_STATUS_SUCCESS;
}

// The rules list an operation's tensors in order, with the result last.
static cudnnStatus_t add_operation(Graph *graph, const Descriptor *operation) {
  Tensor tensors[RULE_COUNT];
  int count = 0;
  for (int i = 0; i < RULE_COUNT; i++)
    if (rules[i].refers_to == KIND(TENSOR) && operation->attributes[i].count)
      STANDIN_TRY(read_tensor(operation->attributes[i].elements->descriptor, &tensors[count++]));
  if (count < 2)
    return INVALID("a graph holds operations, each with an operand and a result");
  Step step = {operation->kind, .operand_count = count - 1};
  STANDIN_TRY(read_mode(operation, &step));
  return graph_add(graph, step, tensors, &tensors[count - 1]);
}

// Only the ordered backward pass can be named, with the settings of NVIDIA's front end.
static cudnnStatus_t configure(Descriptor *self) {
  const Descriptor *engine = FIRST(self, ENGINECFG_ENGINE).descriptor;
  const Attribute *knobs = ATTRIBUTE(self, ENGINECFG_KNOB_CHOICES);
  bool is_ordered = false;
  for (const Element *knob = knobs->elements; knob < knobs->elements + knobs->count; knob++)
    is_ordered |= FIRST(knob->descriptor, KNOB_CHOICE_KNOB_TYPE).number == CUDNN_KNOB_TYPE_STAGES &&
                  FIRST(knob->descriptor, KNOB_CHOICE_KNOB_VALUE).number == 4;
  self->graph = FIRST(engine, ENGINE_OPERATION_GRAPH).descriptor->graph;
  self->engine = engines_known[1];
  if (!is_ordered || FIRST(engine, ENGINE_GLOBAL_INDEX).number != 6 ||
      !graph_has_engine(self->graph, true))
    return INVALID("there is no such engine for this graph");
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  Descriptor *self = descriptor;
  if (self->is_final)
    return INVALID("the descriptor is final already");
  for (int i = 0; i < RULE_COUNT; i++)
    if (rules[i].kind == self->kind && rules[i].is_required && !self->attributes[i].count)
      return INVALID("attribute %d is missing", rules[i].name);
  if (self->kind == KIND(TENSOR)) {
    STANDIN_TRY(read_tensor(self, &(Tensor){0}));
  } else if (self->kind == KIND(OPERATIONGRAPH)) {
    const Attribute *operations = ATTRIBUTE(self, OPERATIONGRAPH_OPS);
    self->graph = standin_allocate(sizeof *self->graph);
    for (int64_t i = 0; i < operations->count; i++)
      STANDIN_TRY(add_operation(self->graph, operations->elements[i].descriptor));
  } else if (self->kind == KIND(ENGINECFG)) {
    STANDIN_TRY(configure(self));
  } else if (self->kind == KIND(EXECUTION_PLAN)) {
    if (standin_check_no_capture("building a plan of cuDNN") || standin_take_memory(__func__))
      return CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER;
    const Descriptor *engine = FIRST(self, EXECUTION_PLAN_ENGINE_CONFIG).descriptor;
    self->graph = engine->graph;
    self->engine = engine->engine;
  }
  self->is_final = true;
  return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t suggest(const Descriptor *heuristic, int64_t room, int64_t *count,
                             Descriptor *const *engines) {
  Graph *graph = FIRST(heuristic, ENGINEHEUR_OPERATION_GRAPH).descriptor->graph;
  const int64_t known =
      graph_has_engine(graph, false) ? sizeof engines_known / sizeof *engines_known : 0;
  for (*count = 0; *count < room && *count < known; ++*count) {
    Descriptor *engine = engines[*count];
    if (!engine || engine->kind != KIND(ENGINECFG))
      return INVALID("the heuristic fills engine configurations that the caller has created");
    engine->graph = graph;
    engine->engine = engines_known[*count];
    engine->is_final = true;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t *elementCount,
                                       void *arrayOfElements) {
  const Descriptor *self = descriptor;
  if (self->is_final && self->kind == KIND(ENGINEHEUR) &&
      attributeName == CUDNN_ATTR_ENGINEHEUR_RESULTS &&
      attributeType == CUDNN_TYPE_BACKEND_DESCRIPTOR)
    return suggest(self, requestedElementCount, elementCount, arrayOfElements);
  if (!self->is_final || self->kind != KIND(EXECUTION_PLAN) ||
      attributeName != CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE ||
      attributeType != CUDNN_TYPE_INT64 || requestedElementCount != 1)
    return INVALID("this descriptor does not give attribute %d now", attributeName);
  *elementCount = 1;
  *(int64_t *)arrayOfElements = self->engine.workspace_bytes;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
  const Descriptor *plan = executionPlan, *pack = variantPack;
  if (!plan->is_final || plan->kind != KIND(EXECUTION_PLAN) || !pack->is_final ||
      pack->kind != KIND(VARIANT_PACK))
    return INVALID("it runs a finalised plan on a finalised variant pack");
  const Attribute *ids = ATTRIBUTE(pack, VARIANT_PACK_UNIQUE_IDS);
  const Attribute *pointers = ATTRIBUTE(pack, VARIANT_PACK_DATA_POINTERS);
  void *addresses[MAX_TENSORS] = {0};
  int64_t needed = 0;
  for (int i = 0; i < plan->graph->tensor_count; i++) {
    const Tensor *tensor = &plan->graph->tensors[i];
    for (int64_t j = 0; j < ids->count && j < pointers->count; j++)
      if (ids->elements[j].number == tensor->id)
        addresses[i] = pointers->elements[j].pointer;
    if (tensor->is_virtual != !addresses[i])
      return INVALID("tensor %lld needs an address unless it is virtual", (long long)tensor->id);
    needed += !tensor->is_virtual;
  }
  if (ids->count != needed || pointers->count != needed)
    return INVALID("the variant pack has tensors that the graph lacks");
  if (standin_take_memory(__func__))
    return CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER;
  return graph_enqueue(plan->graph, addresses, FIRST(pack, VARIANT_PACK_WORKSPACE).pointer,
                       plan->engine, handle->stream);
}
