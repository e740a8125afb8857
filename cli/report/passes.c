// The IR after each pass, with repeated layers folded.
//
// Nodes are alike if they come from one line, do the same to the same types, and differ in their
// names' numbers alone. Those that bear the first such name get rows, and the others are counted in
// them. So one layer is listed whole, and of the rest only what sets them apart.
#include <stdlib.h>
#include <string.h>

#include "cli/report/sections.h"
#include "cli/summary.h"
#include "passes/compile.h"

enum {
  MAX_ALIKE = 8,   // under one name: more come from a loop that does not name its iterations
  MAX_ROWS = 4000, // after a pass; beyond them, a line that has none yet still gets a few
  FEWEST_FOR_A_LINE = 8,
  MAX_ROWS_OF_ANY_KIND = 2 * MAX_ROWS,
};

typedef struct {
  const Node *node;
  int count;
} Row;

typedef struct {
  const char *name;
  int rows[MAX_ALIKE], row_count, folded;
} Alike;

// Passes leave most lines as they are, so the page gets each text once.
typedef struct {
  json_t *passes, *texts, *text_numbers;
  Files *files;
} Listing;

typedef struct {
  Listing *listing;
  const Module *module;
  const char *pass;
  Table alike, rows_of_lines;
  LIST(Row) rows;
  int values, left_out;
  Arena arena;
} Folder;

static Alike *find_alike(Folder *folder, const Node *node) {
  enum { OPERANDS = 2, MAX_WORDS = 16 + OPERANDS + MAX_RANK + 2 * AXIS_COUNT };
  const char *pattern = name_pattern(node->name, &folder->arena);
  const Type *type = node->type;
  uint64_t key[MAX_WORDS], *end = key;
  *end++ = hash_bytes(pattern, strlen(pattern));
  *end++ = (uint64_t)file_number(folder->listing->files, node->source);
  *end++ = (uint64_t)node->source.line;
  *end++ = node->op;
  *end++ = node->region;
  *end++ = node->recomputed;
  *end++ = node->attr->axes;
  *end++ = type->dtype;
  for (Axis axis = 0; axis < AXIS_COUNT; axis++) {
    *end++ = type->on[axis].kind;
    *end++ = (uintptr_t)type->on[axis].dim;
  }
  for (int i = 0; i < OPERANDS; i++)
    *end++ = i < node->operand_count ? node->operands[i]->op : 0;
  for (int i = 0; i < type->shape.rank; i++)
    *end++ = (uintptr_t)type->shape.dims[i];
  void **slot = table_slot(&folder->alike, key, sizeof *key * (size_t)(end - key));
  if (!*slot) {
    Alike *alike = *slot = ARENA_NEW(&folder->arena, Alike);
    alike->name = node->name;
  }
  return *slot;
}

static bool takes_a_row(Folder *folder, const Node *node) {
  int key[] = {file_number(folder->listing->files, node->source), node->source.line};
  void **slot = table_slot(&folder->rows_of_lines, key, sizeof key);
  int *rows = *slot = *slot ? *slot : ARENA_NEW(&folder->arena, int);
  return folder->rows.count < (++*rows <= FEWEST_FOR_A_LINE ? MAX_ROWS_OF_ANY_KIND : MAX_ROWS);
}

static void fold(Folder *folder, const Node *node) {
  Alike *alike = find_alike(folder, node);
  folder->values++;
  if (alike->row_count < MAX_ALIKE && strcmp(alike->name, node->name) == 0 &&
      takes_a_row(folder, node)) {
    alike->rows[alike->row_count++] = folder->rows.count;
    LIST_PUSH(&folder->arena, folder->rows, (Row){node, 1});
  } else if (alike->row_count) {
    folder->rows.items[alike->rows[alike->folded++ % alike->row_count]].count++;
  } else {
    folder->left_out++;
  }
}

static json_t *text_number(Listing *listing, const char *text) {
  json_t *number = json_object_get(listing->text_numbers, text);
  if (!number) {
    number = json_integer((json_int_t)json_array_size(listing->texts));
    json_object_set_new_nocheck(listing->text_numbers, text, number);
    json_array_append_new(listing->texts, text_json(text));
  }
  return number;
}

// The task that starts at each node, by id, as "task 12 of forward, on the compute stream".
static const char **describe_tasks(const Module *module, Arena *arena) {
  const char **notes = ARENA_ARRAY(arena, const char *, module->id_limit);
  for (int s = 0; s < module->plan->stage_count; s++) {
    const Stage *stage = &module->plan->stages[s];
    for (Phase phase = 0; phase < stage->phase_count; phase++) {
      for (int i = 0; i < stage->phases[phase].count; i++) {
        const Task *task = &stage->phases[phase].items[i];
        for (int j = 0; task->kind != TASK_ZERO && j < task->nodes.count; j++)
          notes[task->nodes.items[j]->id] =
              arena_printf(arena, "task %d of %s, on the %s stream", i, phase_name(phase, arena),
                           stream_names[task->stream]);
      }
    }
  }
  return notes;
}

static void print_buffer(const Module *module, const Buffer *buffer, FILE *out) {
  if (module->form == FORM_PLACED) {
    if (buffer->slots > 1)
      fprintf(out, "%d x ", buffer->slots);
    print_bytes(out, slot_bytes(module, buffer->owner));
    fprintf(out, " at %#llx", (unsigned long long)buffer->offset);
  }
  if (buffer->on_host)
    fputs(module->form == FORM_PLACED ? " on the host" : "on the host", out);
}

// The last passes change the plan and no node, so a note says what they made of it.
static json_t *rows_json(Folder *folder) {
  const Module *module = folder->module;
  Listing *listing = folder->listing;
  Arena *arena = &folder->arena;
  const char **names = module_value_names(module, arena);
  const char **tasks = strcmp(folder->pass, "schedule") == 0 ? describe_tasks(module, arena) : NULL;
  const Buffer **buffers = module->plan && !tasks ? plan_buffers(module, arena) : NULL;
  json_t *rows = json_array();
  for (const Row *row = folder->rows.items; row < folder->rows.items + folder->rows.count; row++) {
    const Node *node = row->node;
    Node bare = *node;
    bare.source = (Source){0};
    char *text = NULL;
    size_t length = 0;
    FILE *out = open_text(&text, &length);
    print_node(&bare, names, out);
    fputc('\0', out);
    if (tasks && tasks[node->id])
      fputs(tasks[node->id], out);
    if (buffers && buffers[node->id])
      print_buffer(module, buffers[node->id], out);
    fclose(out);
    // clang-format off
    json_array_append_new(rows, json_pack("[O O i i i i i i]",
        text_number(listing, text),
        text_number(listing, text + strlen(text) + 1),
        file_number(listing->files, node->source), node->source.file ? node->source.line : 0,
        node->region, module->form >= FORM_PIPELINED ? node->stage : -1, node->kernel,
        row->count));
    // clang-format on
    free(text);
  }
  return rows;
}

static bool list_pass(void *context, const char *pass, const Module *module) {
  Folder folder = {.listing = context, .module = module, .pass = pass};
  folder.alike = folder.rows_of_lines = (Table){.arena = &folder.arena};
  for (int i = 0; i < module->nodes.count; i++)
    if (module->nodes.items[i]->op != OP_CONST)
      fold(&folder, module->nodes.items[i]);
  size_t number = json_array_size(folder.listing->passes);
  // clang-format off
  json_array_append_new(folder.listing->passes, json_pack("{ss ss si si so}",
      "name", pass,
      "summary", number ? pass_table[number - 1].summary : "turns the model into a graph",
      "values", folder.values,
      "left_out", folder.left_out,
      "rows", rows_json(&folder)));
  // clang-format on
  arena_free(&folder.arena);
  return true;
}

json_t *passes_json(const Module *model, const Options *options, Files *files) {
  Listing listing = {json_array(), json_array(), json_object(), files};
  Module *module = compile_exactly(model, options, list_pass, &listing, stderr);
  json_t *regions = json_array();
  for (Region region = 0; region < REGION_KINDS; region++)
    json_array_append_new(regions, json_string(region_names[region]));
  json_t *all =
      json_pack("{so so so}", "passes", listing.passes, "texts", listing.texts, "regions", regions);
  json_decref(listing.text_numbers);
  if (!module) {
    json_decref(all);
    return NULL;
  }
  module_free(module);
  return all;
}
