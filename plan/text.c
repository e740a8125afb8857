// The text form of a plan:
//
//   plan
//   stage 0 events 2 arena 9216 workspace 0 at 1024
//     buffer %x slots 2 at 1024  # 2 x 4096 bytes
//     forward:
//       kernel %x
//       send %x.1 to 1
//     timeline:
//       forward 0
//       for m in 0 to 2: forward m+1, backward m
#include <inttypes.h>
#include <limits.h>

#include "plan/plan.h"

static const char *const task_names[TASK_KINDS] = {
    "kernel", "load", "zero", "collective", "send", "receive", "fetch", "store", "record", "wait"};

static const char *const timing_names[TIMING_KINDS] = {"", "fill", "next"};

static void print_remark(const Module *module, const Task *task, FILE *out) {
  if (task->kind == TASK_COLLECTIVE)
    fprintf(out, "  # %s", op_table[task->nodes.items[0]->op].name);
  if (task->kind != TASK_KERNEL)
    return;
  enum { MAX_SHOWN = 6 };
  int first = task->nodes.items[0]->id, count = kernel_end(module, first) - first;
  fputs("  #", out);
  for (int i = 0; i < count && i < MAX_SHOWN; i++)
    fprintf(out, " %s", op_table[module->nodes.items[first + i]->op].name);
  if (count > MAX_SHOWN)
    fprintf(out, " and %d more", count - MAX_SHOWN);
}

static void print_task(const Module *module, const Task *task, const char *const *names,
                       FILE *out) {
  fprintf(out, "    %s%s%s", task->first_microbatch_only ? "first " : "",
          task->last_microbatch_only ? "last " : "", task_names[task->kind]);
  for (int i = 0; i < task->nodes.count; i++)
    fprintf(out, " %s", names[task->nodes.items[i]->id]);
  if (task_is_transfer(task))
    fprintf(out, " %s %d", task->kind == TASK_SEND ? "to" : "from", task->peer);
  if (task->kind == TASK_RECORD || task->kind == TASK_WAIT)
    fprintf(out, " %d on %s", task->event, stream_names[task->stream]);
  for (int i = 0; i < task->staged.count; i++)
    fprintf(out, "%s %d", i ? "," : " via", task->staged.items[i]);
  if (task->starts_sum)
    fputs(" or zeros", out);
  print_remark(module, task, out);
  fputc('\n', out);
}

static void print_action(Action action, bool repeated, Arena *arena, FILE *out) {
  fprintf(out, "%s%s%s", timing_names[action.timing], action.timing ? " " : "",
          phase_name(action.phase, arena));
  if (!phase_is_loop(action.phase))
    return;
  if (!repeated)
    fprintf(out, " %d", action.microbatch);
  else if (action.microbatch)
    fprintf(out, " m+%d", action.microbatch);
  else
    fputs(" m", out);
}

static void print_timeline(const Stage *stage, Arena *arena, FILE *out) {
  fputs("  timeline:\n", out);
  for (int first = 0; first < stage->timeline.count;) {
    Repeat repeat = timeline_repeat(stage, first);
    fputs("    ", out);
    if (repeat.stride > 1)
      fprintf(out, "for m in 0 to %d by %d: ", (repeat.count - 1) * repeat.stride, repeat.stride);
    else if (repeat.count > 1)
      fprintf(out, "for m in 0 to %d: ", repeat.count - 1);
    for (int i = 0; i < repeat.period; i++) {
      fputs(i ? ", " : "", out);
      print_action(stage->timeline.items[first + i], repeat.count > 1, arena, out);
    }
    fputc('\n', out);
    first += repeat.period * repeat.count;
  }
}

static void print_buffer(const Module *module, const Stage *stage, const Buffer *buffer,
                         const char *const *names, FILE *out) {
  fprintf(out, "  buffer %s%s", names[buffer->owner->id],
          buffer->double_buffered ? " double_buffered" : "");
  if (buffer->slots > 1)
    fprintf(out, " slots %d", buffer->slots);
  if (buffer->on_host)
    fputs(" on host", out);
  if (buffer->is_staging)
    fprintf(out, " staging %d", (int)(buffer - stage->buffers.items));
  if (module->form == FORM_PLACED)
    fprintf(out, " at %" PRId64, buffer->offset);
  if (module->form == FORM_PLACED && buffer->double_buffered)
    fprintf(out, " and %" PRId64, buffer->second_offset);
  fputs("  # ", out);
  if (buffer->slots > 1)
    fprintf(out, "%d x ", buffer->slots);
  fprintf(out, "%" PRId64 " bytes\n", type_bytes(&module->mesh, buffer->owner->type));
}

void plan_print(const Module *module, const char *const *names, FILE *out) {
  Arena arena = {0};
  fputs("\nplan\n", out);
  if (module->options.pp > 1 && module->mesh.size[AXIS_MICRO] <= max_microbatches(&module->options))
    timetable_print(module, module->plan->runs_ahead && schedule_may_run_ahead(module), out);
  for (int s = 0; s < module->plan->stage_count; s++) {
    const Stage *stage = &module->plan->stages[s];
    fprintf(out, "\nstage %d events %d", s, stage->event_count);
    if (module->form == FORM_PLACED)
      fprintf(out, " arena %" PRId64 " workspace %" PRId64 " at %" PRId64, stage->arena_bytes,
              stage->workspace_bytes, stage->workspace_offset);
    if (stage->host_bytes)
      fprintf(out, " host %" PRId64, stage->host_bytes);
    fputc('\n', out);
    for (int i = 0; i < stage->buffers.count; i++)
      print_buffer(module, stage, &stage->buffers.items[i], names, out);
    for (int place = 0; place < stage_places(stage); place++) {
      Phase phase = phase_at(stage, place);
      if (stage->phases[phase].count)
        fprintf(out, "  %s:\n", phase_name(phase, &arena));
      for (int i = 0; i < stage->phases[phase].count; i++)
        print_task(module, &stage->phases[phase].items[i], names, out);
    }
    print_timeline(stage, &arena, out);
  }
  arena_free(&arena);
}

static int64_t read_bytes_after(Reader *reader, const char *token) {
  read_token(reader, token);
  return read_integer(reader, 0, INT64_MAX);
}

static void read_staged(Reader *reader, Task *task) {
  if (!read_if(reader, "via"))
    return;
  do
    LIST_PUSH(&reader->module->arena, task->staged, (int)read_integer(reader, 0, INT_MAX));
  while (read_if(reader, ","));
  task->starts_sum = read_if(reader, "or");
  if (task->starts_sum)
    read_token(reader, "zeros");
}

static void read_residence(Reader *reader, Buffer *buffer, int number) {
  buffer->on_host = read_if(reader, "on");
  if (buffer->on_host)
    read_token(reader, "host");
  buffer->is_staging = !buffer->on_host && read_if(reader, "staging");
  if (buffer->is_staging)
    read_integer(reader, number, number);
}

static Task read_task(Reader *reader) {
  Task task = {.first_microbatch_only = read_if(reader, "first")};
  task.last_microbatch_only = !task.first_microbatch_only && read_if(reader, "last");
  task.kind = read_choice(reader, task_names, TASK_KINDS);
  task.stream = task_stream(&task);
  if (task.kind == TASK_RECORD || task.kind == TASK_WAIT) {
    task.event = (int)read_integer(reader, 0, INT_MAX);
    read_token(reader, "on");
    task.stream = read_choice(reader, stream_names, STREAM_COUNT);
    return task;
  }
  do
    LIST_PUSH(&reader->module->arena, task.nodes, read_value(reader));
  while (reader_peek(reader) == '%');
  if (task_is_transfer(&task)) {
    read_token(reader, task.kind == TASK_SEND ? "to" : "from");
    task.peer = (int)read_integer(reader, 0, INT_MAX);
  }
  read_staged(reader, &task);
  return task;
}

// Reads "name:" alone on its line. `zero` is also a task, so it takes the colon to tell.
static bool read_heading(Reader *reader, const char *name) {
  const char *start = reader->at;
  if (read_if(reader, name) && read_if(reader, ":")) {
    read_line_end(reader);
    return true;
  }
  reader->at = start;
  return false;
}

// The names of a stage's phases, by place.
static const char **list_phase_names(const Stage *stage, Arena *arena) {
  const char **names = ARENA_ARRAY(arena, const char *, stage_places(stage));
  for (int place = 0; place < stage_places(stage); place++)
    names[place] = phase_name(phase_at(stage, place), arena);
  return names;
}

static void read_phases(Reader *reader, Stage *stage, const char *const *names) {
  TaskList *tasks = NULL;
  while (!read_heading(reader, "timeline")) {
    int place = 0;
    while (place < stage_places(stage) && !read_heading(reader, names[place]))
      place++;
    if (place < stage_places(stage)) {
      tasks = &stage->phases[phase_at(stage, place)];
      continue;
    }
    if (!tasks)
      reader_fail(reader, "expected a buffer, or a heading such as 'forward:' or 'timeline:'");
    LIST_PUSH(&reader->module->arena, *tasks, read_task(reader));
    read_line_end(reader);
  }
}

static Action read_action(Reader *reader, const Stage *stage, const char *const *names,
                          bool repeated) {
  Action action = {0};
  for (Timing timing = TIMING_FILL; timing < TIMING_KINDS && !action.timing; timing++)
    action.timing = read_if(reader, timing_names[timing]) ? timing : TIMING_OWN;
  action.phase = phase_at(stage, read_choice(reader, names, stage_places(stage)));
  reader->module->plan->runs_ahead |=
      action.timing != TIMING_OWN && action.phase != PHASE_WEIGHT_CACHE;
  if (!phase_is_loop(action.phase))
    return action;
  if (repeated)
    read_token(reader, "m");
  if (!repeated || read_if(reader, "+"))
    action.microbatch = (int)read_integer(reader, 0, MAX_ACTIONS);
  return action;
}

static void add_action(Reader *reader, Stage *stage, Action action, int *actions_left) {
  if (--*actions_left < 0)
    reader_fail(reader, "the timelines have more than %d actions", MAX_ACTIONS);
  LIST_PUSH(&reader->module->arena, stage->timeline, action);
}

static void read_timeline_line(Reader *reader, Stage *stage, const char *const *names,
                               int *actions_left) {
  bool repeated = read_if(reader, "for");
  int count = 1, stride = 1, first = stage->timeline.count;
  if (repeated) {
    read_token(reader, "m");
    read_token(reader, "in");
    read_token(reader, "0");
    read_token(reader, "to");
    int last = (int)read_integer(reader, 0, MAX_ACTIONS);
    if (read_if(reader, "by"))
      stride = (int)read_integer(reader, 1, MAX_ACTIONS);
    count = last / stride + 1;
    read_token(reader, ":");
  }
  do
    add_action(reader, stage, read_action(reader, stage, names, repeated), actions_left);
  while (read_if(reader, ","));
  int period = stage->timeline.count - first;
  for (int64_t i = 0; i < (int64_t)period * (count - 1); i++) {
    Action action = stage->timeline.items[first + i];
    action.microbatch += phase_is_loop(action.phase) ? stride : 0;
    add_action(reader, stage, action, actions_left);
  }
  read_line_end(reader);
}

static void read_stage_head(Reader *reader, Stage *stage, int number) {
  bool placed = reader->module->form == FORM_PLACED;
  read_integer(reader, number, number);
  read_token(reader, "events");
  stage->event_count = (int)read_integer(reader, 0, 2 * (int64_t)reader->module->nodes.count + 4);
  if (placed) {
    stage->arena_bytes = read_bytes_after(reader, "arena");
    stage->workspace_bytes = read_bytes_after(reader, "workspace");
    stage->workspace_offset = read_bytes_after(reader, "at");
    stage->host_bytes = read_if(reader, "host") ? read_integer(reader, 0, INT64_MAX) : 0;
  }
  read_line_end(reader);
  while (read_if(reader, "buffer")) {
    Buffer buffer = {.owner = read_value(reader)};
    buffer.double_buffered = read_if(reader, "double_buffered");
    buffer.slots = read_if(reader, "slots") ? (int)read_integer(reader, 1, MAX_ACTIONS) : 1;
    read_residence(reader, &buffer, stage->buffers.count);
    if (placed)
      buffer.offset = read_bytes_after(reader, "at");
    if (placed && buffer.double_buffered)
      buffer.second_offset = read_bytes_after(reader, "and");
    LIST_PUSH(&reader->module->arena, stage->buffers, buffer);
    read_line_end(reader);
  }
}

void plan_parse(Reader *reader) {
  Arena *arena = &reader->module->arena;
  LIST(Stage) stages = {0};
  int actions_left = MAX_ACTIONS;
  Plan *plan = reader->module->plan = ARENA_NEW(arena, Plan);
  read_token(reader, "plan");
  read_line_end(reader);
  read_token(reader, "stage");
  do {
    Stage stage = stage_new(reader->module);
    const char **names = list_phase_names(&stage, arena);
    read_stage_head(reader, &stage, stages.count);
    read_phases(reader, &stage, names);
    while (reader_peek(reader) && !read_if(reader, "stage"))
      read_timeline_line(reader, &stage, names, &actions_left);
    LIST_PUSH(arena, stages, stage);
  } while (reader_peek(reader));
  plan->stage_count = stages.count;
  plan->stages = stages.items;
}
