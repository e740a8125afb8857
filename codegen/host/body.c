// Prints what a stage does: its tasks, their arguments, and the timeline that plays them.
#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "codegen/host/printer.h"
#include "ir/layout.h"

enum { GROUPS_IN_LINE = 8 };

// The two tables grow side by side, a row for each task.
typedef struct {
  HostPrinter *printer;
  const Stage *stage;
  FILE *tasks, *arguments;
  int task_count, argument_count;
  int first_argument;           // of the row in hand
  const Task *task, *next_task; // in hand
  int first_row;                // of that
} Body;

static const char *const stream_constants[STREAM_COUNT] = {
    "MLC_STREAM_COMPUTE", "MLC_STREAM_COMMUNICATION", "MLC_STREAM_FETCH", "MLC_STREAM_STORE",
    "MLC_STREAM_BUCKETS"};

static void add_argument(Body *body, const char *opening, const Position *position) {
  fputs(body->argument_count++ == body->first_argument ? "  " : " ", body->arguments);
  fputs(opening, body->arguments);
  print_position_terms(position, body->arguments);
  fputs("),", body->arguments);
}

static void add_workspace(Body *body, int64_t offset) {
  add_argument(body, "AT(", &(Position){.base = body->stage->workspace_offset + offset});
}

static void add_value_in(Body *body, const Node *value, const Buffer *buffer) {
  HostPrinter *printer = body->printer;
  const Storage *storage = &printer->storage[value->id];
  int element_bytes = format_bytes(storage->owner->type->format);
  Position offset = {.base = buffer->offset + storage->offset.base * element_bytes};
  for (Axis axis = 0; axis < AXIS_COUNT; axis++)
    offset.step[axis] = storage->offset.step[axis] * element_bytes;
  const char *opening = "AT(";
  if (buffer->twinned)
    opening = arena_printf(&printer->arena, "TWINNED(%" PRId64 ", ", twin_distance(buffer));
  if (buffer->slots > 1)
    opening = arena_printf(&printer->arena, "IN_SLOTS(%d, %" PRId64 ", ", buffer->slots,
                           slot_bytes(printer->module, buffer->owner));
  if (buffer->on_host)
    opening = arena_printf(&printer->arena, "HOST_%s", opening);
  add_argument(body, opening, &offset);
}

static void add_value(Body *body, const Node *value) {
  const Buffer *home = body->printer->buffers[body->printer->storage[value->id].owner->id];
  add_value_in(body, value, task_buffer(body->stage, body->task, home));
}

static void begin_row(Body *body, const char *kind) {
  fprintf(body->tasks, "  {.kind = MLC_TASK_%s", kind);
  body->first_argument = body->argument_count;
}

static const char *file_name(const Node *node) {
  const char *slash = strrchr(node->source.file, '/');
  return slash ? slash + 1 : node->source.file;
}

static void print_line(Body *body, const Node *node) {
  HostPrinter *printer = body->printer->first;
  int file = 0;
  while (file < printer->files.count && strcmp(printer->files.items[file], file_name(node)) != 0)
    file++;
  if (file == printer->files.count)
    LIST_PUSH(&printer->arena, printer->files, file_name(node));
  if (file)
    fprintf(body->tasks, ", .file = %d", file);
  fprintf(body->tasks, ", .line = %d", node->source.line);
}

// Only training steps are traced.
static void print_work(Body *body, const Task *task) {
  if (body->printer != body->printer->first)
    return;
  if (body->task_count > body->first_row) {
    fputs(", .continues = true", body->tasks);
    return;
  }
  TaskWork work = task_work(&body->printer->meter, task);
  fprintf(body->tasks, ", .bytes = %.0f", work.bytes);
  if (work.flops > 0)
    fprintf(body->tasks, ", .flops = %.15g, .format = %s", work.flops, host_formats[work.format]);
}

static void print_origin(const Body *body, const Node *node, const char *action) {
  fputs(" // ", body->tasks);
  print_comment_text(body->printer->names[node->id], body->tasks);
  if (action) {
    fputs(" by ", body->tasks);
    print_comment_text(action, body->tasks);
  }
  if (node->source.file) {
    fputs(", ", body->tasks);
    print_comment_text(file_name(node), body->tasks);
    fprintf(body->tasks, ":%d", node->source.line);
  }
}

// `node` is the value that the task is known by, if any.
static void end_row(Body *body, const Task *task, const Node *node, const char *action) {
  int count = body->argument_count - body->first_argument;
  if (count) {
    fprintf(body->tasks, ", ARGUMENTS(%d, %d)", body->first_argument, count);
    fprintf(body->arguments, " // from %d\n", body->first_argument);
  }
  if (task->stream != STREAM_COMPUTE || !node)
    fprintf(body->tasks, ", .stream = %s", stream_constants[task->stream]);
  if (task->first_microbatch_only)
    fputs(", .first_microbatch_only = true", body->tasks);
  if (task->last_microbatch_only)
    fputs(", .last_microbatch_only = true", body->tasks);
  if (node)
    print_work(body, task);
  if (node && node->source.file)
    print_line(body, node);
  fputs("},", body->tasks);
  if (node)
    print_origin(body, node, action);
  if (task->nodes.count > 1)
    fprintf(body->tasks, ", and %d more", task->nodes.count - 1);
  fputc('\n', body->tasks);
  body->task_count++;
}

static const char *matrix_text(Arena *arena, const Matrix *matrix) {
  return arena_printf(arena, "{%s, %" PRId64 ", %" PRId64 ", %" PRId64 "}",
                      host_formats[matrix->node->type->format], matrix->batch_stride,
                      matrix->row_stride, matrix->column_stride);
}

static int product_number(HostPrinter *printer, const Product *product, int gelu_kernel) {
  Arena *arena = &printer->arena;
  const char *row = arena_printf(
      arena, "{%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %s, %s, %s, %s, %s, %s, %d}",
      product->batch, product->m, product->n, product->k, matrix_text(arena, &product->a),
      matrix_text(arena, &product->b), matrix_text(arena, &product->c),
      product->accumulate ? "true" : "false", product->bias ? "true" : "false",
      product->addend ? "true" : "false", gelu_kernel);
  int *number = table_get(&printer->product_numbers, row);
  if (!number) {
    number = ARENA_NEW(arena, int);
    *number = printer->products.count;
    table_put(&printer->product_numbers, row, number);
    LIST_PUSH(arena, printer->products, row);
  }
  return *number;
}

static void print_product(Body *body, const Task *task, const Node *dot) {
  HostPrinter *printer = body->printer;
  Product product;
  bool is_product = kernel_product(printer->module, printer->storage, dot, &product);
  assert(is_product);
  const Node *gelu = product_gelu(printer, &product, task, body->next_task);
  const int gelu_kernel = gelu ? printer->launches[gelu->kernel].items[0].kernel + 1 : 0;
  begin_row(body, "PRODUCT");
  fprintf(body->tasks, ", .index = %d", product_number(printer->first, &product, gelu_kernel));
  add_value(body, product.a.node);
  add_value(body, product.b.node);
  add_value(body, product.c.node);
  if (product.bias)
    add_value(body, product.bias);
  if (product.addend)
    add_value(body, product.addend);
  if (gelu)
    add_value(body, gelu);
  end_row(body, task, dot, NULL);
}

// The last result that a line of the model accounts for, or else the last.
static const Node *main_result(const HostPrinter *printer, const Node *first) {
  const Node *result = NULL;
  for (int id = first->id, end = kernel_end(printer->module, id); id < end; id++) {
    const Node *node = printer->module->nodes.items[id];
    if (printer->storage[id].owner && (node->source.file || !result || !result->source.file))
      result = node;
  }
  return result;
}

static void print_kernel(Body *body, const Task *task, const Node *first) {
  const KernelSet *kernels = body->printer->kernels;
  const LaunchList *launches = &body->printer->launches[first->kernel];
  assert(launches->count); // or the trainer would join the runs of transfers around it
  for (int i = 0; i < launches->count; i++) {
    const Launch *launch = &launches->items[i];
    begin_row(body, "KERNEL");
    fprintf(body->tasks, ", .index = %d", launch->kernel);
    for (int j = 0; j < launch->arguments.count; j++) {
      const KernelArgument *argument = &launch->arguments.items[j];
      switch (argument->kind) {
      case ARGUMENT_BUFFER: add_value(body, argument->node); break;
      case ARGUMENT_WORKSPACE: add_workspace(body, argument->number.base); break;
      case ARGUMENT_NUMBER: add_argument(body, "NUMBER(", &argument->number); break;
      }
    }
    end_row(body, task, main_result(body->printer, first),
            kernels->kernels.items[launch->kernel].name);
  }
}

static void print_load(Body *body, const Task *task, Node *node) {
  static const char *const scalars[OP_COUNT] = {
      [OP_STEP] = "STEP", [OP_SCHEDULE_STEP] = "SCHEDULE_STEP", [OP_EXAMPLES] = "EXAMPLES"};
  begin_row(body, node->op == OP_INPUT ? "INPUT" : "SCALAR");
  if (node->op == OP_INPUT)
    fprintf(body->tasks, ", .index = %d", input_number(body->printer->first, node));
  else
    fprintf(body->tasks, ", .index = MLC_SCALAR_%s", scalars[node->op]);
  add_value(body, node);
  end_row(body, task, node, NULL);
}

// From the start of the first node's buffer to the end of the last one's value.
static int64_t range_bytes(const HostPrinter *printer, const NodeList *nodes) {
  const Node *first = nodes->items[0], *last = nodes->items[nodes->count - 1];
  return printer->buffers[printer->storage[last->id].owner->id]->offset -
         printer->buffers[printer->storage[first->id].owner->id]->offset +
         type_bytes(&printer->module->mesh, last->type);
}

static void print_zero(Body *body, const Task *task, const Node *first) {
  begin_row(body, "ZERO");
  fprintf(body->tasks, ", .count = %" PRId64, range_bytes(body->printer, &task->nodes));
  add_value(body, first);
  end_row(body, task, first, NULL);
}

static void print_payload(Body *body, const Node *node, int64_t count) {
  fprintf(body->tasks, ", .count = %" PRId64 ", .format = %s", count,
          host_formats[node->type->format]);
}

static void print_group(Body *body, const Node *node) {
  static const char *const axes[AXIS_COUNT] = {"MICRO", "DP", "EP", "CP", "TP", "TP_INNER"};
  static const char *const reductions[REDUCE_COUNT] = {"MLC_SUM", "MLC_MAX", "MLC_MIN"};
  const char *separator = ", .axes = ";
  Placement before = {0};
  for (Axis axis = 0; axis < AXIS_COUNT; axis++) {
    if (node->attr->axes & AXIS_BIT(axis)) {
      fprintf(body->tasks, "%sON(%s)", separator, axes[axis]);
      separator = " | ";
      before = node->operands[0]->type->on[axis].kind ? node->operands[0]->type->on[axis] : before;
    }
  }
  if (before.kind == PLACE_PARTIAL)
    fprintf(body->tasks, ", .reduction = %s", reductions[before.reduction]);
}

// How many rows a collective interleaves in its scratch.
static int64_t interleaved_rows(const Mesh *mesh, const Node *node) {
  const Dim *dealt = collective_dealt_dim(node);
  if (dealt)
    return type_extent(mesh, node->op == OP_ALL_GATHER ? node->operands[0]->type : node->type,
                       dealt);
  BlockRows rows = all_to_all_rows(mesh, node, &node->type->shape);
  return rows.sent > 1 ? rows.sent : rows.received;
}

static void print_collective(Body *body, const Task *task, const Node *node) {
  const Mesh *mesh = &body->printer->module->mesh;
  const Node *operand = node->operands[0];
  int64_t operand_elements = type_elements(mesh, operand->type);
  switch (node->op) {
  case OP_ALL_GATHER:
    begin_row(body, "ALL_GATHER");
    print_payload(body, node, operand_elements);
    break;
  case OP_ALL_REDUCE:
    begin_row(body, "ALL_REDUCE");
    print_payload(body, node,
                  range_bytes(body->printer, &task->nodes) / format_bytes(node->type->format));
    break;
  case OP_ALL_TO_ALL:
    begin_row(body, "ALL_TO_ALL");
    print_payload(body, node, operand_elements / mesh_ranks(mesh, node->attr->axes));
    break;
  case OP_REDUCE_SCATTER:
    begin_row(body, "REDUCE_SCATTER");
    print_payload(body, node, type_elements(mesh, node->type));
    break;
  default: unhandled_op(node->op);
  }
  print_group(body, node);
  add_value(body, operand);
  if (node->op != OP_ALL_REDUCE)
    add_value(body, node);
  if (collective_needs_scratch(mesh, node)) {
    fprintf(body->tasks, ", .rows = %" PRId64, interleaved_rows(mesh, node));
    if (node->op == OP_ALL_TO_ALL && all_to_all_rows(mesh, node, &node->type->shape).sent > 1)
      fprintf(body->tasks, ", .sent_rows = %" PRId64, interleaved_rows(mesh, node));
    add_workspace(body, 0);
  } else if (node->op == OP_ALL_TO_ALL) {
    BlockRows rows = all_to_all_rows(mesh, node, &node->type->shape);
    fprintf(body->tasks, ", .sent_rows = %" PRId64 ", .received_rows = %" PRId64, rows.sent,
            rows.received);
  }
  end_row(body, task, node, NULL);
}

static void print_transfer(Body *body, const Task *task, const Node *node) {
  begin_row(body, task->kind == TASK_SEND ? "SEND" : "RECEIVE");
  fprintf(body->tasks, ", .index = %d", task->peer);
  print_payload(body, node, type_elements(&body->printer->module->mesh, node->type));
  add_value(body, node);
  end_row(body, task, node, NULL);
}

static void print_copy(Body *body, const Task *task, const Node *owner) {
  const Buffer *home = body->printer->buffers[owner->id];
  const Buffer *staging = task_buffer(body->stage, task, home);
  begin_row(body, task->starts_sum ? "COPY_SUM" : "COPY");
  fprintf(body->tasks, ", .count = %" PRId64,
          type_bytes(&body->printer->module->mesh, owner->type));
  add_value_in(body, owner, task->kind == TASK_FETCH ? home : staging);
  add_value_in(body, owner, task->kind == TASK_FETCH ? staging : home);
  end_row(body, task, owner, NULL);
}

static void print_task(Body *body, const Task *task) {
  body->task = task;
  body->first_row = body->task_count;
  if (task->kind == TASK_RECORD || task->kind == TASK_WAIT) {
    begin_row(body, task->kind == TASK_RECORD ? "RECORD" : "WAIT");
    fprintf(body->tasks, ", .index = %d", task->event);
    end_row(body, task, NULL, NULL);
    return;
  }
  Node *node = task->nodes.items[0];
  switch (task->kind) {
  case TASK_KERNEL: (node->op == OP_DOT ? print_product : print_kernel)(body, task, node); break;
  case TASK_LOAD: print_load(body, task, node); break;
  case TASK_ZERO: print_zero(body, task, node); break;
  case TASK_FETCH:
  case TASK_STORE: print_copy(body, task, node); break;
  case TASK_COLLECTIVE: print_collective(body, task, node); break;
  default: print_transfer(body, task, node);
  }
}

static void print_turn(Turn turn, bool repeated, Arena *arena, FILE *out) {
  static const char *const makers[TIMING_KINDS] = {"turn", "FILL", "AHEAD"};
  fprintf(out, "%s*next++ = %s(%s, ", repeated ? "    " : "  ", makers[turn.timing],
          part_name(turn.part, arena));
  if (!repeated || !part_is_loop(turn.part))
    fprintf(out, "%d);\n", turn.microbatch);
  else if (turn.microbatch)
    fprintf(out, "m + %d);\n", turn.microbatch);
  else
    fputs("m);\n", out);
}

const char *stage_name(HostPrinter *printer, int number) {
  return arena_printf(&printer->arena, "stage%d_%s", number, printer->module->entry);
}

// Nearly all are 0, so only the others are written.
static void print_groups(const GroupList *groups, FILE *out) {
  int written = 0;
  for (int i = 0; i < groups->count; i++) {
    if (!groups->items[i])
      continue;
    if (!written)
      fprintf(out, "(const int[%d]){", groups->count);
    fprintf(out, "%s[%d] = %d,", written++ % GROUPS_IN_LINE ? " " : "\n     ", i, groups->items[i]);
  }
  fputs(written ? "}, " : "0, ", out);
}

static void print_timelines_table(HostPrinter *first, int number) {
  fprintf(first->out, "static const MlcTimeline stage%d_timelines[] = {\n", number);
  for (HostPrinter *printer = first; printer; printer = printer->next) {
    const int turns = printer->module->plan->stages[number].timeline.count;
    fprintf(first->out, "  {.turn_count = %d, ", turns);
    if (turns)
      fprintf(first->out, ".turns = %s_turns, ", stage_name(printer, number));
    fputs(".groups = {", first->out);
    for (int due = 0; due < DUE_SETS && printer->groups[due]; due++)
      print_groups(&printer->groups[due][number], first->out);
    fputs("}},\n", first->out);
  }
  fputs("};\n\n", first->out);
}

static void print_timeline(HostPrinter *printer, int number, const int *starts) {
  const Stage *stage = &printer->module->plan->stages[number];
  const char *name = stage_name(printer, number);
  FILE *out = printer->out;
  if (!stage->timeline.count)
    return;
  fprintf(out, "static MlcTurn %s_turns[%d];\n\n", name, stage->timeline.count);
  fprintf(out, "static void %s_timeline(MlcTurn *next) {\n", name);
  for (Part part = PART_ZERO; part < stage->part_count; part++)
    if (stage->parts[part].count)
      fprintf(out, "  const MlcTurn %s = {.first_task = %d, .task_count = %d};\n",
              part_name(part, &printer->arena), starts[part], starts[part + 1] - starts[part]);
  for (int first = 0; first < stage->timeline.count;) {
    Repeat repeat = timeline_repeat(stage, first);
    if (repeat.stride > 1)
      fprintf(out, "  for (int m = 0; m < %d; m += %d) {\n", repeat.count * repeat.stride,
              repeat.stride);
    else if (repeat.count > 1)
      fprintf(out, "  for (int m = 0; m < %d; m++) {\n", repeat.count);
    for (int i = 0; i < repeat.period; i++)
      print_turn(stage->timeline.items[first + i], repeat.count > 1, &printer->arena, out);
    if (repeat.count > 1)
      fputs("  }\n", out);
    first += repeat.period * repeat.count;
  }
  fputs("}\n\n", out);
}

// Returns where each part's tasks start, and then where the last one's end.
static const int *print_parts(Body *body, HostPrinter *printer, int number) {
  const Stage *stage = body->stage = &printer->module->plan->stages[number];
  body->printer = printer;
  int *starts = ARENA_ARRAY(&printer->arena, int, stage->part_count + 1);
  for (Part part = 0; part < stage->part_count; part++) {
    starts[part] = body->task_count;
    if (stage->parts[part].count)
      fprintf(body->tasks, "  // ---- %s: %s, from %d\n", printer->module->entry,
              part_name(part, &printer->arena), body->task_count);
    for (int i = 0; i < stage->parts[part].count; i++) {
      body->next_task = i + 1 < stage->parts[part].count ? &stage->parts[part].items[i + 1] : NULL;
      print_task(body, &stage->parts[part].items[i]);
    }
  }
  starts[stage->part_count] = body->task_count;
  return starts;
}

int print_stage_body(HostPrinter *printer, int number, int *init_count) {
  char *tasks, *arguments;
  size_t task_bytes, argument_bytes;
  Body body = {.tasks = open_memstream(&tasks, &task_bytes),
               .arguments = open_memstream(&arguments, &argument_bytes)};
  for (HostPrinter *entry = printer; entry; entry = entry->next) {
    const int *starts = print_parts(&body, entry, number);
    print_timeline(entry, number, starts);
    if (entry == printer)
      *init_count = starts[PART_INIT + 1];
  }
  print_timelines_table(printer, number);
  fclose(body.tasks);
  fclose(body.arguments);
  if (body.task_count) {
    fprintf(printer->out, "static const MlcTask stage%d_tasks[] = {\n%s};\n\n", number, tasks);
    fprintf(printer->out, "static const MlcArgument stage%d_arguments[] = {\n%s};\n\n", number,
            arguments);
  }
  free(tasks);
  free(arguments);
  return body.task_count;
}
