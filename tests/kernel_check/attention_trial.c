#include "tests/kernel_check/attention_trial.h"

#include <math.h>
#include <string.h>

#include "codegen/attention.h"
#include "tests/kernel_check/solo.h"

const int orders[ROLES][DIMS] = {
    [Q] = {BATCH, POSITIONS, HEADS, GROUP, DEPTH, DIMS},
    [K] = {HEADS, BATCH, KEYS, DEPTH, DIMS},
    [V] = {KEYS, BATCH, HEADS, VALUE, DIMS},
    [OUTPUT] = {BATCH, POSITIONS, GROUP, HEADS, VALUE, DIMS},
    [LSE] = {BATCH, POSITIONS, HEADS, GROUP, DIMS},
    [D_OUTPUT] = {BATCH, HEADS, GROUP, POSITIONS, VALUE, DIMS},
    [DQ] = {BATCH, POSITIONS, HEADS, GROUP, DEPTH, DIMS},
    [DK] = {HEADS, BATCH, KEYS, DEPTH, DIMS},
    [DV] = {KEYS, BATCH, HEADS, VALUE, DIMS},
    [QUERY_SEGMENTS] = {POSITIONS, BATCH, DIMS},
    [KEY_SEGMENTS] = {BATCH, KEYS, DIMS},
};

static const int coordinates[AXIS_COUNT] = {[AXIS_DP] = 1, [AXIS_CP] = 1, [AXIS_TP] = 1};

static void add_node(Trial *trial, Role role) {
  static const Op ops[ROLES] = {OP_INPUT,         OP_INPUT, OP_INPUT,        OP_ATTENTION,
                                OP_ATTENTION_LSE, OP_INPUT, OP_ATTENTION_DQ, OP_ATTENTION_DK,
                                OP_ATTENTION_DV,  OP_INPUT, OP_INPUT};
  const Case *c = trial->of;
  Node *node =
      node_new(trial->module, ops[role],
               c->document ? op_table[ops[role]].max_operands : op_table[ops[role]].min_operands);
  Attention attention = {trial->dims[POSITIONS],
                         trial->dims[KEYS],
                         c->scale ? c->scale : 1 / sqrt(c->size[DEPTH]),
                         c->causal,
                         c->window,
                         c->softcap};
  node_set_attributes(node,
                      (Attributes){.over = shape_of(trial->dims[DEPTH]), .attention = attention});
  Type type = {0};
  type.dtype = role > DV             ? DTYPE_I32
               : c->bf16 & BIT(role) ? DTYPE_BF16
               : c->f16 & BIT(role)  ? DTYPE_F16
                                     : DTYPE_F32;
  for (const int *dim = orders[role]; *dim != DIMS; dim++)
    shape_add(&type.shape, trial->dims[*dim]);
  node_set_type(node, type);
  if (c->split && node_has(node, trial->dims[GROUP]))
    node_set_placement(node, AXIS_DP, (Placement){PLACE_SPLIT, .dim = trial->dims[GROUP]});
  if (c->split && node_has(node, trial->dims[POSITIONS]))
    node_set_placement(node, AXIS_TP, (Placement){PLACE_SPLIT, .dim = trial->dims[POSITIONS]});
  if (c->striped && node_has(node, trial->dims[POSITIONS]))
    node_set_placement(node, AXIS_CP, (Placement){PLACE_SPLIT, .dim = trial->dims[POSITIONS]});
  if (c->skipped && node_has(node, trial->dims[POSITIONS]))
    node_set_tile(node, (Tile){trial->dims[POSITIONS], c->skipped, trial->extent[POSITIONS]});
  module_append(trial->module, node);

  Storage *storage = &trial->storage[role];
  *storage = (Storage){.owner = c->unwanted & BIT(role) ? NULL : node, .offset.base = c->gap};
  int64_t stride = 1;
  for (int i = node->type->shape.rank - 1; i >= 0; i--) {
    storage->strides[i] = stride;
    stride = stride * trial->extent[orders[role][i]] + (stride == 1 ? c->gap : 0);
  }
  int64_t bytes = (stride + c->gap) * dtype_bytes(node->type->dtype);
  trial->offsets[role + 1] = trial->offsets[role] + (bytes / 256 + 1) * 256;
}

// The plain function comes first in the source. Only one of the two forms will run, and compiling
// takes most of this check's time.
static void keep_one_form(Kernel *kernel, bool plain, Arena *arena) {
  const char *source = kernel->cuda_source, *body = strchr(source, '{'),
             *end = strstr(body, "\n}\n");
  if (plain)
    kernel->tensor_core_count = 0;
  kernel->cuda_source = kernel->tensor_core_count
                            ? arena_printf(arena, "%.*s{%s", (int)(body - source), source, end)
                            : arena_printf(arena, "%.*s\n}\n", (int)(end - source), source);
}

static Launch add_kernel(Trial *trial, KernelSet *set, int first, int end, Arena *arena) {
  AttentionLaunch made = attention_generate(trial->module, trial->storage, first, end, arena);
  const char *name = arena_printf(arena, "%s_%d", made.kernel.name, set->kernels.count);
  made.kernel.attention = NULL; // no library is to run in its place
  keep_one_form(&made.kernel, trial->of->plain, arena);
  made.launch.kernel = set->kernels.count;
  LIST_PUSH(arena, set->kernels, attention_named(&made.kernel, name, arena));
  return made.launch;
}

void trial_prepare(Trial *trial, const Case *c, KernelSet *set, Arena *arena) {
  *trial = (Trial){.of = c, .module = module_new("attention"), .offsets = {WORKSPACE_ROOM}};
  trial->module->mesh = (Mesh){{[AXIS_MICRO] = 1,
                                [AXIS_DP] = 2,
                                [AXIS_EP] = 1,
                                [AXIS_CP] = c->ranks ? c->ranks : 3,
                                [AXIS_TP] = 2,
                                [AXIS_TP_INNER] = 1}};
  for (int i = 0; i < DIMS; i++) {
    trial->dims[i] = module_add_dim(trial->module, "dim", c->size[i]);
    trial->dims[i]->padded = trial->extent[i] = c->size[i] + c->padding[i];
    if (c->split && (i == GROUP || i == POSITIONS))
      trial->start[i] = trial->extent[i] /= 2;
  }
  if (c->striped) {
    trial->dims[POSITIONS]->striped = true;
    trial->start[POSITIONS] = 1;
    trial->extent[POSITIONS] /= trial->module->mesh.size[AXIS_CP];
  }
  trial->start[POSITIONS] += c->skipped;
  trial->extent[POSITIONS] -= c->skipped;
  for (Role role = 0; role < ROLES; role++)
    add_node(trial, role);
  for (Role role = 0; role < ROLES; role++) {
    Node *node = node_of(trial, role);
    for (int i = 0, reals = op_table[node->op].min_operands; i < node->operand_count; i++)
      node->operands[i] = node_of(trial, i < reals ? i : QUERY_SEGMENTS + i - reals);
  }
  trial->forward = add_kernel(trial, set, OUTPUT, LSE + 1, arena);
  trial->backward = add_kernel(trial, set, DQ, DV + 1, arena);
  trial->workspace_bytes = attention_head_scratch_bytes(&trial->module->mesh, node_of(trial, DQ)) *
                           trial->extent[BATCH] * trial->extent[HEADS] * trial->extent[GROUP];
  require(trial->workspace_bytes <= WORKSPACE_ROOM, "the case needs a larger workspace");
}

int trial_position(const Trial *trial, int dim, const int *at) {
  const int stride = trial->dims[dim]->striped ? trial->module->mesh.size[AXIS_CP] : 1;
  return trial->start[dim] + at[dim] * stride;
}

int64_t trial_index(const Trial *trial, Role role, const int *at) {
  const int *order = orders[role];
  int64_t index = trial->storage[role].offset.base;
  for (int i = 0; order[i] != DIMS; i++)
    index += at[order[i]] * trial->storage[role].strides[i];
  return index;
}

void trial_launch(const Trial *trial, Rig *rig, const Launch *launch, Arena *arena) {
  int64_t *values = ARENA_ARRAY(arena, int64_t, launch->arguments.count);
  for (int i = 0; i < launch->arguments.count; i++) {
    const KernelArgument *argument = &launch->arguments.items[i];
    values[i] = argument->kind == ARGUMENT_NUMBER
                    ? position_at(&argument->number, coordinates)
                    : trial->offsets[argument->node->id] +
                          trial->of->gap * dtype_bytes(argument->node->type->dtype);
  }
  rig_launch(rig, launch, values, trial->memory, trial->offsets[ROLES]);
}
