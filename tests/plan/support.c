#include "tests/plan/support.h"

#include <stdlib.h>
#include <string.h>

#include "passes/passes.h"
#include "plan/module.h"

typedef struct {
  Module *module;
  Region region;
  int virtual_stage, kernels;
  Dim *dim;
} Maker;

static Maker start_module(int stages, int microbatches, Schedule schedule, int chunks) {
  Module *module = module_new("toy");
  module->form = FORM_FUSED;
  module->options.pp = stages;
  module->options.schedule = schedule;
  module->options.chunks = stages > 1 && chunks ? chunks : 1;
  module->options.dp = module->mesh.size[AXIS_DP] = 2;
  module->options.tp = module->mesh.size[AXIS_TP] = 2;
  module->mesh.size[AXIS_MICRO] = microbatches;
  return (Maker){.module = module};
}

// Each node that computes is a kernel of its own. `a` and `b` may be NULL.
static Node *add(Maker *maker, Op op, const char *name, Node *a, Node *b) {
  Node *node = node_new(maker->module, op, !!a + !!b);
  for (int i = 0; i < node->operand_count; i++)
    node->operands[i] = i ? b : a;
  OpClass op_class = node_class(node);
  bool shares = op == OP_ALL_REDUCE || op_class == CLASS_TRANSFER || op == OP_STOP_GRADIENT ||
                op_class == CLASS_SINK;
  node_set_type(node,
                shares && a ? *a->type : (Type){.dtype = DTYPE_F32, .shape = shape_of(maker->dim)});
  node->name = name;
  Attributes attr = {.label = name};
  node->region = maker->region;
  node->stage = maker->virtual_stage % maker->module->options.pp;
  node->chunk = maker->virtual_stage / maker->module->options.pp;
  if (op_class == CLASS_COLLECTIVE)
    attr.axes = AXIS_BIT(op == OP_ALL_REDUCE ? AXIS_DP : AXIS_TP);
  else if (op_class != CLASS_LEAF && op_class != CLASS_TRANSFER && op != OP_STOP_GRADIENT)
    node->kernel = ++maker->kernels;
  node_set_attributes(node, attr);
  module_append(maker->module, node);
  return node;
}

static const char *numbered(Maker *maker, const char *stem, int number) {
  return arena_printf(&maker->module->arena, "%s%d", stem, number);
}

// Takes the value, and the maker, to a stop, through those between.
static Node *carry(Maker *maker, Node *value, int virtual_stage) {
  const char *way = maker->region == REGION_FORWARD ? "up" : "down";
  for (maker->virtual_stage = node_virtual_stage(maker->module, value);
       maker->virtual_stage != virtual_stage;) {
    value = add(maker, OP_SEND, numbered(maker, way, maker->virtual_stage), value, NULL);
    maker->virtual_stage += virtual_stage > maker->virtual_stage ? 1 : -1;
    value = add(maker, OP_RECEIVE,
                numbered(maker, way[0] == 'u' ? "x" : "dx", maker->virtual_stage), value, NULL);
  }
  return value;
}

typedef struct {
  Node *weight, *copy, *moment, *input, *sum;
} Layer;

static Layer add_weights(Maker *maker, int number) {
  Layer layer;
  maker->region = REGION_INIT;
  layer.weight = add(maker, OP_PARAM, numbered(maker, "w", number), NULL, NULL);
  layer.moment = add(maker, OP_STATE, numbered(maker, "m", number), NULL, NULL);
  add(maker, OP_INITIALIZE, "start", layer.weight, add(maker, OP_RANDOM, "noise", NULL, NULL));
  maker->region = REGION_PROLOGUE;
  layer.copy = add(maker, OP_CAST, numbered(maker, "c", number), layer.weight, NULL);
  node_set_dtype(layer.copy, DTYPE_BF16);
  return layer;
}

static void add_backward(Maker *maker, Layer *layers, int count, Node *gradient) {
  for (int i = count - 1; i >= 0; i--) {
    maker->region = REGION_BACKWARD;
    gradient = carry(maker, gradient, node_virtual_stage(maker->module, layers[i].input));
    Node *term = add(maker, OP_DOT, numbered(maker, "dw", i), gradient, layers[i].input);
    layers[i].sum = add(maker, OP_ACCUMULATE, numbered(maker, "sum", i), term, NULL);
    if (i)
      gradient = add(maker, OP_MUL, numbered(maker, "d", i), gradient, layers[i].copy);
    maker->region = REGION_EPILOGUE;
    Node *whole = add(maker, OP_ALL_REDUCE, numbered(maker, "r", i), layers[i].sum, NULL);
    Node *moment = add(maker, OP_ADD, "moment", whole, layers[i].moment);
    add(maker, OP_UPDATE, "new_moment", layers[i].moment, moment);
    add(maker, OP_UPDATE, "new_weight", layers[i].weight, moment);
  }
}

// Enough of it for the schedule to count on.
static void add_delay(Maker *maker) {
  maker->region = REGION_INIT;
  maker->dim = maker->module->batch;
  Node *due = add(maker, OP_STATE, "@previous_for", NULL, NULL);
  node_set_attributes(due, (Attributes){.label = due->name, .stored.delayed = true});
  maker->region = REGION_EPILOGUE;
  add(maker, OP_UPDATE, "next", due, add(maker, OP_STEP, "step", NULL, NULL));
}

Module *toy_module(Toy toy) {
  Maker maker = start_module(toy.stages, toy.microbatches, toy.schedule, toy.chunks);
  int virtual_stages = toy.stages * maker.module->options.chunks;
  maker.dim = module_add_dim(maker.module, "n", toy.elements ? toy.elements : 1024);
  int each = toy.layers ? toy.layers : 1, count = 0;
  Layer *layers = ARENA_ARRAY(&maker.module->arena, Layer, virtual_stages * each);
  maker.region = REGION_FORWARD;
  Node *value = add(&maker, OP_INPUT, "data", NULL, NULL);
  for (int stage = 0; stage < virtual_stages; stage++) {
    bool computes = !toy.relays || stage == 0 || stage == virtual_stages - 1;
    for (int i = 0; computes && i < each; i++, count++) {
      maker.virtual_stage = stage;
      layers[count] = add_weights(&maker, count);
      maker.region = REGION_FORWARD;
      layers[count].input = carry(&maker, value, stage);
      value = add(&maker, OP_ALL_GATHER, numbered(&maker, "g", count), layers[count].input, NULL);
      value = add(&maker, OP_MUL, numbered(&maker, "h", count), value, layers[count].copy);
    }
  }
  Node *total = add(&maker, OP_ACCUMULATE, "total", value, NULL);
  maker.region = REGION_EPILOGUE;
  add(&maker, OP_REPORT, "loss", total, NULL);
  maker.region = REGION_BACKWARD;
  add_backward(&maker, layers, count, add(&maker, OP_NEG, "seed", value, NULL));
  if (toy.schedule == SCHEDULE_2BW)
    add_delay(&maker);
  module_finish(maker.module);
  return maker.module;
}

int random_below(uint64_t *state, int limit) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (int)((*state >> 33) % (uint64_t)limit);
}

typedef struct {
  Maker maker;
  uint64_t state;
  NodeList usable; // in the region in hand
  NodeList sums;   // of the loop in hand
} Dice;

// Recent values are the likelier, so that chains form. NULL if the stage has none.
static Node *pick(Dice *dice, int virtual_stage) {
  const Module *module = dice->maker.module;
  Node *picked = NULL;
  for (int i = dice->usable.count - 1; i >= 0; i--) {
    Node *value = dice->usable.items[i];
    bool in_body = value->region == REGION_FORWARD || value->region == REGION_BACKWARD;
    if (in_body ? node_virtual_stage(module, value) == virtual_stage
                : value->stage == virtual_stage % module->options.pp)
      picked = value;
    if (picked && random_below(&dice->state, 4) == 0)
      break;
  }
  return picked;
}

static int virtual_stages_in_region(const Maker *maker) {
  bool in_body = maker->region == REGION_FORWARD || maker->region == REGION_BACKWARD;
  return maker->module->options.pp * (in_body ? maker->module->options.chunks : 1);
}

static Node *random_transfer(Dice *dice, Node *value) {
  Maker *maker = &dice->maker;
  int to = random_below(&dice->state, virtual_stages_in_region(maker)),
      from = node_virtual_stage(maker->module, value);
  if (maker->region == REGION_FORWARD && to > from)
    return carry(maker, value, to);
  if (maker->region == REGION_BACKWARD && to < from)
    return carry(maker, value, to);
  if (maker->region != REGION_EPILOGUE || to == value->stage)
    return value;
  Node *send = add(maker, OP_SEND, "sent", value, NULL);
  maker->virtual_stage = to;
  return add(maker, OP_RECEIVE, "received", send, NULL);
}

// As ZeRO's collectives are.
static Node *across_dp(Node *collective) {
  node_set_attributes(collective,
                      (Attributes){.label = collective->name, .axes = AXIS_BIT(AXIS_DP)});
  return collective;
}

static Node *random_node(Dice *dice, Node *a, Node *b) {
  Maker *maker = &dice->maker;
  switch (random_below(&dice->state, 12)) {
  case 0: return add(maker, OP_ALL_GATHER, "gathered", a, NULL);
  case 1: return add(maker, OP_ALL_TO_ALL, "moved", a, NULL);
  case 2: return add(maker, OP_ALL_REDUCE, "reduced", add(maker, OP_NEG, "part", a, NULL), NULL);
  case 3: return a->op == OP_PARAM ? a : add(maker, OP_STOP_GRADIENT, "view", a, NULL);
  case 4:
  case 5: return random_transfer(dice, a);
  case 6: return add(maker, OP_DOT, "heavy", a, b);
  case 7:
  case 8: return across_dp(add(maker, OP_ALL_GATHER, "weights", a, NULL));
  case 9: return across_dp(add(maker, OP_REDUCE_SCATTER, "scattered", a, NULL));
  default: return add(maker, OP_MUL, "product", a, b);
  }
}

// Makes sure that the value is not dead.
static void use(Dice *dice, Node *value) {
  Maker *maker = &dice->maker;
  if (region_is_loop(maker->region)) {
    Node *sum = add(maker, OP_ACCUMULATE, "sum", value, NULL);
    if (random_below(&dice->state, 4) == 0)
      sum = add(maker, OP_ACCUMULATE, "chained", value, sum);
    LIST_PUSH(&maker->module->arena, dice->sums, sum);
  } else {
    add(maker, OP_REPORT, "report", value, NULL);
  }
}

static void fill_region(Dice *dice, Region region) {
  Maker *maker = &dice->maker;
  Module *module = maker->module;
  maker->region = region;
  for (int left = random_below(&dice->state, 24); left > 0; left--) {
    maker->virtual_stage = random_below(&dice->state, virtual_stages_in_region(maker));
    maker->dim = module->dims.items[1 + random_below(&dice->state, module->dims.count - 1)];
    Node *a = pick(dice, maker->virtual_stage), *b = pick(dice, maker->virtual_stage);
    Op leaf = region_is_loop(region) ? OP_INPUT : OP_STEP;
    Node *value = a ? random_node(dice, a, b) : add(maker, leaf, "leaf", NULL, NULL);
    LIST_PUSH(&module->arena, dice->usable, value);
    if (random_below(&dice->state, 3) == 0)
      use(dice, value);
  }
}

// Only the sums outlive a loop, reduced or not.
static void end_loop(Dice *dice, int usable_before, Region next) {
  Maker *maker = &dice->maker;
  dice->usable.count = usable_before;
  maker->region = next;
  for (int i = 0; i < dice->sums.count; i++) {
    Node *value = dice->sums.items[i];
    maker->virtual_stage = value->stage;
    int reduction = random_below(&dice->state, 4);
    if (reduction)
      value = across_dp(
          add(maker, reduction == 1 ? OP_REDUCE_SCATTER : OP_ALL_REDUCE, "whole", value, NULL));
    use(dice, value);
    LIST_PUSH(&maker->module->arena, dice->usable, value);
  }
  dice->sums.count = 0;
}

Module *random_module(uint64_t seed) {
  Dice dice = {.state = seed};
  int stages = 1 + random_below(&dice.state, 5), microbatches = 1 + random_below(&dice.state, 7);
  Schedule schedule = random_below(&dice.state, SCHEDULE_COUNT);
  int chunks = random_below(&dice.state, 2) ? 1 : 2 + random_below(&dice.state, 2);
  dice.maker = start_module(stages, microbatches, schedule, chunks);
  if (schedule == SCHEDULE_2BW)
    add_delay(&dice.maker);
  Module *module = dice.maker.module;
  for (int i = 0; i < 4; i++)
    module_add_dim(module, "n", 1 + random_below(&dice.state, 1000));
  fill_region(&dice, REGION_COUNT);
  end_loop(&dice, 0, REGION_PROLOGUE);
  fill_region(&dice, REGION_PROLOGUE);
  int before_body = dice.usable.count;
  fill_region(&dice, REGION_FORWARD);
  fill_region(&dice, REGION_BACKWARD);
  end_loop(&dice, before_body, REGION_EPILOGUE);
  fill_region(&dice, REGION_EPILOGUE);
  module_finish(module);
  return module;
}

char *module_text(const Module *module) {
  char *text;
  size_t bytes;
  FILE *out = open_memstream(&text, &bytes);
  module_print(module, out);
  fclose(out);
  return text;
}

char *check_messages(const Module *module) {
  char *text;
  size_t bytes;
  FILE *errors = open_memstream(&text, &bytes);
  bool sound = plan_check(module, errors);
  fclose(errors);
  assert_int_equal(sound, bytes == 0);
  return text;
}

static void assert_sound(const Module *module) {
  if (plan_check(module, stderr))
    return;
  module_print(module, stderr);
  fail();
}

Module *planned(Module *module) {
  assert_true(pass_schedule(module, stderr));
  assert_sound(module);
  assert_true(pass_memory(module, stderr));
  assert_sound(module);
  return module;
}

void assert_has(const char *text, const char *phase) {
  if (!strstr(text, phase))
    fail_msg("expected \"%s\" in:\n%s", phase, text);
}

Node *find_node(const Module *module, const char *name) {
  for (int i = 0; i < module->nodes.count; i++)
    if (strcmp(module->nodes.items[i]->name, name) == 0)
      return module->nodes.items[i];
  fail_msg("there is no %s", name);
  abort();
}

Buffer *find_buffer(const Module *module, const char *name) {
  const Node *owner = find_node(module, name);
  Stage *stage = &module->plan->stages[owner->stage];
  for (int i = 0; i < stage->buffers.count; i++)
    if (stage->buffers.items[i].owner == owner)
      return &stage->buffers.items[i];
  fail_msg("%s has no buffer", name);
  abort();
}

int find_task(const TaskList *tasks, const char *name) {
  for (int i = 0; i < tasks->count; i++)
    for (int j = 0; j < tasks->items[i].nodes.count; j++)
      if (strcmp(tasks->items[i].nodes.items[j]->name, name) == 0)
        return i;
  fail_msg("%s has no task here", name);
  abort();
}
