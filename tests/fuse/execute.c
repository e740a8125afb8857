// The simplest trainer there could be: every value has a buffer of its own, full of NaN at first,
// and the nodes run in the order of the list.
#include <dlfcn.h>
#include <math.h>
#include <string.h>

#include "ir/interpret.h"
#include "runtime/mlc_program.h"
#include "tests/fuse/harness.h"

enum { FENCE_BYTES = 64, POISON = 0xFF };

typedef struct {
  Fused *fused;
  double tolerance;
  void *library;
  int coordinates[AXIS_COUNT];
  char *workspace;
  int64_t workspace_bytes;
  Tensor *expected; // by id
  char **buffers;   // by the owner's id
} Run;

static char *fenced_buffer(Arena *arena, int64_t bytes) {
  size_t all = (size_t)bytes + FENCE_BYTES;
  return memset(arena_alloc(arena, all), POISON, all);
}

static void assert_fence_stands(const char *buffer, int64_t bytes) {
  for (int i = 0; i < FENCE_BYTES; i++)
    assert_int_equal((unsigned char)buffer[bytes + i], POISON);
}

static char *address_of(const Run *run, const Node *node) {
  const Storage *storage = &run->fused->storage[node->id];
  return run->buffers[storage->owner->id] +
         position_at(&storage->offset, run->coordinates) * dtype_bytes(node->type->dtype);
}

static double get(const char *data, DType dtype, int64_t i) {
  switch (dtype) {
  case DTYPE_BOOL: return data[i];
  case DTYPE_I32: return ((const int32_t *)data)[i];
  case DTYPE_F32: return ((const float *)data)[i];
  default: {
    uint32_t bits = (uint32_t)((const uint16_t *)data)[i] << 16;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
  }
  }
}

static void put(char *data, DType dtype, int64_t i, double number) {
  float x = (float)number;
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  if (dtype == DTYPE_I32)
    ((int32_t *)data)[i] = (int32_t)number;
  else if (dtype == DTYPE_F32)
    ((float *)data)[i] = x;
  else
    ((uint16_t *)data)[i] = isnan(x) ? 0x7FC0 : (uint16_t)((bits + 0x8000) >> 16);
}

// Where element `i` of a dense value lies in the whole tensor; -1 for padding.
static int64_t place_in(const Run *run, const Type *type, const Tensor *whole, int64_t i) {
  const Mesh *mesh = &run->fused->module->mesh;
  int64_t positions[MAX_RANK] = {0}, place = 0;
  for (int d = type->shape.rank - 1; d >= 0; d--) {
    const Dim *dim = type->shape.dims[d];
    Position start = type_start(mesh, type, dim);
    int64_t extent = type_extent(mesh, type, dim);
    int64_t position =
        position_at(&start, run->coordinates) + i % extent * type_stride(mesh, type, dim);
    if (position >= dim->size)
      return -1;
    positions[shape_find(&whole->shape, dim)] = position;
    i /= extent;
  }
  for (int d = 0; d < type->shape.rank; d++)
    place = place * whole->shape.dims[d]->size + positions[d];
  return place;
}

static void compare(const Run *run, const Node *node, const Tensor *whole) {
  double largest = 0;
  for (int64_t i = 0; i < whole->count; i++)
    if (isfinite(whole->data[i]))
      largest = fmax(largest, fabs(whole->data[i]));
  // A value that cancels to nothing is rounding noise, in either precision.
  double limit = dtype_is_floating(node->type->dtype) ? run->tolerance * fmax(largest, 1e-3) : 0;
  for (int64_t i = 0; i < type_elements(&run->fused->module->mesh, node->type); i++) {
    int64_t place = place_in(run, node->type, whole, i);
    if (place < 0)
      continue;
    double found = get(address_of(run, node), node->type->dtype, i), wanted = whole->data[place];
    if (!(fabs(found - wanted) <= limit) && found != wanted && !(isnan(found) && isnan(wanted)))
      fail_msg("%s %s, in kernel %d: element %ld is %g, not %g", op_table[node->op].name,
               node->name, node->kernel, (long)i, found, wanted);
  }
}

static int64_t offset_in(const Matrix *matrix, int64_t batch, int64_t row, int64_t column) {
  return batch * matrix->batch_stride + row * matrix->row_stride + column * matrix->column_stride;
}

static void run_matmul(const Run *run, const Node *dot) {
  Matmul p;
  assert_true(kernel_matmul(run->fused->module, run->fused->storage, dot, &p));
  const char *a = address_of(run, p.a.node), *b = address_of(run, p.b.node);
  char *c = address_of(run, p.c.node);
  for (int64_t i = 0; i < p.batch * p.m * p.n; i++) {
    int64_t batch = i / p.n / p.m, row = i / p.n % p.m, column = i % p.n;
    int64_t place = offset_in(&p.c, batch, row, column);
    double sum = p.accumulate ? get(c, p.c.node->type->dtype, place) : 0;
    if (p.bias)
      sum += get(address_of(run, p.bias), p.c.node->type->dtype, column);
    if (p.addend)
      sum += get(address_of(run, p.addend), p.c.node->type->dtype, place);
    for (int64_t k = 0; k < p.k; k++)
      sum += get(a, p.a.node->type->dtype, offset_in(&p.a, batch, row, k)) *
             get(b, p.b.node->type->dtype, offset_in(&p.b, batch, k, column));
    put(c, p.c.node->type->dtype, place, sum);
  }
}

// The items run backwards, one at a time: any order must do.
static void run_launch(const Run *run, const Launch *launch) {
  const Kernel *kernel = &run->fused->set.kernels.items[launch->kernel];
  MlcValue *values = ARENA_ARRAY(&run->fused->arena, MlcValue, launch->arguments.count);
  for (int i = 0; i < launch->arguments.count; i++) {
    const KernelArgument *argument = &launch->arguments.items[i];
    if (argument->kind == ARGUMENT_NUMBER)
      values[i].number = position_at(&argument->number, run->coordinates);
    else
      values[i].pointer = argument->kind == ARGUMENT_BUFFER
                              ? address_of(run, argument->node)
                              : run->workspace + argument->number.base;
  }
  MlcCpuKernel *function = (MlcCpuKernel *)dlsym(run->library, kernel->name);
  assert_non_null(function);
  for (int64_t item = kernel->work_items - 1; item >= 0; item--)
    function(values, item, item + 1);
  assert_fence_stands(run->workspace, run->workspace_bytes);
}

static void fill_leaf(const Run *run, const Node *node) {
  const Tensor *whole = &run->expected[node->id];
  for (int64_t i = 0; i < type_elements(&run->fused->module->mesh, node->type); i++) {
    int64_t place = place_in(run, node->type, whole, i);
    put(address_of(run, node), node->type->dtype, i, place < 0 ? 0 : whole->data[place]);
  }
}

static void run_kernel(const Run *run, int first, int end) {
  const Module *module = run->fused->module;
  const Node *head = module->nodes.items[first];
  if (head->op == OP_DOT)
    run_matmul(run, head);
  const LaunchList *launches = &run->fused->set.launches.items[0][head->kernel];
  for (int i = 0; i < launches->count; i++)
    run_launch(run, &launches->items[i]);
  for (int id = first; id < end; id++) {
    const Node *node = module->nodes.items[id], *owner = run->fused->storage[id].owner;
    if (!owner)
      continue;
    assert_fence_stands(run->buffers[owner->id], type_bytes(&module->mesh, owner->type));
    if (owner == node && node->op != OP_ACCUMULATE &&
        node->type->on[AXIS_MICRO].kind != PLACE_PARTIAL)
      compare(run, node, &run->expected[node->op == OP_REPORT ? node->operands[0]->id : id]);
  }
}

static void run_regions(Run *run, Region from, Region to) {
  const Module *module = run->fused->module;
  int turns = region_is_loop(from) ? module->mesh.size[AXIS_MICRO] : 1;
  for (int turn = 0; turn < turns; turn++) {
    run->coordinates[AXIS_MICRO] = turn;
    for (int first = 0; first < module->nodes.count; first = kernel_end(module, first)) {
      const Node *node = module->nodes.items[first];
      if (node->region < from || node->region > to)
        continue;
      if (node->kernel)
        run_kernel(run, first, kernel_end(module, first));
      else if ((node->op == OP_INPUT || node_is_supplied_scalar(node)) && run->expected[first].data)
        fill_leaf(run, node);
    }
  }
}

static void remember(void *context, const Node *node, int step, const Tensor *value) {
  (void)step;
  Run *run = context;
  size_t bytes = sizeof(double) * (size_t)value->count;
  run->expected[node->id] = *value;
  run->expected[node->id].data = memcpy(arena_alloc(&run->fused->arena, bytes), value->data, bytes);
}

static void compare_persistent(const Run *run, const ResultList *results) {
  const NodeList *nodes = &run->fused->module->nodes;
  for (int id = 0; id < nodes->count; id++) {
    const Node *node = nodes->items[id];
    if (node->op == OP_PARAM)
      compare(run, node, find_result(results, RESULT_PARAMETER, node->attr->label));
    else if (node->op == OP_STATE)
      compare(run, node,
              find_result(results, RESULT_STATE,
                          arena_printf(&run->fused->arena, "%s %s", node->attr->stored.owner,
                                       node->attr->label)));
  }
}

void assert_matches_interpreter(Fused *fused, double tolerance) {
  const Module *module = fused->module;
  Arena *arena = &fused->arena;
  Run run = {.fused = fused,
             .tolerance = tolerance,
             .library = load_kernels(fused, NULL),
             .workspace_bytes = stage_workspace_bytes(module, 0),
             .expected = ARENA_ARRAY(arena, Tensor, module->nodes.count),
             .buffers = ARENA_ARRAY(arena, char *, module->nodes.count)};
  run.workspace = fenced_buffer(arena, run.workspace_bytes);
  Experiment experiment = {.steps = 1, .context = &run, .observe = remember};
  const ResultList *results = interpret(module, &experiment, arena, stderr);
  assert_non_null(results);
  for (int id = 0; id < module->nodes.count; id++) {
    const Node *node = module->nodes.items[id];
    if (fused->storage[id].owner != node)
      continue;
    int64_t bytes = type_bytes(&module->mesh, node->type);
    run.buffers[id] = fenced_buffer(arena, bytes);
    if (node->op == OP_STATE || node->op == OP_ACCUMULATE)
      memset(run.buffers[id], 0, (size_t)bytes);
  }
  run_regions(&run, REGION_INIT, REGION_INIT);
  compare_persistent(&run, &results[0]);
  run_regions(&run, REGION_WEIGHT_CACHE, REGION_WEIGHT_CACHE);
  run_regions(&run, REGION_COUNT, REGION_COUNT);
  run_regions(&run, REGION_PROLOGUE, REGION_PROLOGUE);
  run_regions(&run, REGION_FORWARD, REGION_BACKWARD);
  run_regions(&run, REGION_EPILOGUE, REGION_EPILOGUE);
  compare_persistent(&run, &results[1]);
  dlclose(run.library);
}
