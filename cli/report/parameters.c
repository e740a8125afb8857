// How the parameters are split. Those that come from one line, are split alike, and differ in
// their names' numbers alone make one row.
#include <stdlib.h>

#include "cli/report/sections.h"
#include "cli/summary.h"
#include "ir/syntax.h"

enum { MAX_ROWS = 300 };

typedef struct {
  const Node *first;
  json_t *names; // an object, since a parameter that two stages hold counts once
  bool *on_stage;
} Group;

static json_t *dimension_json(const Mesh *mesh, const Type *type, const Dim *dim) {
  json_t *splits = json_array();
  AxisSet axes = type_axes_splitting(type, dim);
  for (Axis axis = 0; axis < AXIS_COUNT; axis++)
    if (axes & AXIS_BIT(axis) && mesh->size[axis] > 1)
      json_array_append_new(splits, json_pack("[s i]", axis_names[axis], mesh->size[axis]));
  // clang-format off
  return json_pack("{so sI sI so}",
                   "name", text_json(dim->name),
                   "size", (json_int_t)dim->size,
                   "local", (json_int_t)type_extent(mesh, type, dim),
                   "splits", splits);
  // clang-format on
}

static json_t *group_json(const Module *module, const Group *group, Files *files) {
  const Type *type = group->first->type;
  json_t *dims = json_array(), *stages = json_array(), *names = json_array();
  for (int i = 0; i < type->shape.rank; i++)
    json_array_append_new(dims, dimension_json(&module->mesh, type, type->shape.dims[i]));
  for (int stage = 0; stage < module->options.pp; stage++)
    if (group->on_stage[stage])
      json_array_append_new(stages, json_integer(stage));
  const char *key;
  json_t *name;
  json_object_foreach(group->names, key, name) json_array_append(names, name);
  // clang-format off
  return json_pack("{so ss so so sI sI si si}",
                   "names", names,
                   "format", dtype_names[type->dtype],
                   "dims", dims,
                   "stages", stages,
                   "elements", (json_int_t)shape_elements(&type->shape),
                   "local_bytes", (json_int_t)type_bytes(&module->mesh, type),
                   "file", file_number(files, group->first->source),
                   "line", group->first->source.line);
  // clang-format on
}

static Group **find_group(Table *groups, const Node *node, Files *files) {
  char *key = NULL;
  size_t length = 0;
  FILE *out = open_text(&key, &length);
  fprintf(out, "%d %d ", file_number(files, node->source), node->source.line);
  print_type(node->type, out);
  fputs(name_pattern(node->attr->label, groups->arena), out);
  fclose(out);
  Group **group = (Group **)table_slot(groups, key, length);
  free(key);
  return group;
}

json_t *parameters_json(const Module *module, Files *files) {
  Arena arena = {0};
  Table by_key = {.arena = &arena};
  LIST(Group *) groups = {0};
  for (int i = 0; i < module->nodes.count; i++) {
    const Node *node = module->nodes.items[i];
    if (node->op != OP_PARAM)
      continue;
    Group **group = find_group(&by_key, node, files);
    if (!*group) {
      *group = ARENA_NEW(&arena, Group);
      **group = (Group){node, json_object(), ARENA_ARRAY(&arena, bool, module->options.pp)};
      LIST_PUSH(&arena, groups, *group);
    }
    json_object_set_new_nocheck((*group)->names, node->attr->label, text_json(node->attr->label));
    (*group)->on_stage[node->stage] = true;
  }
  json_t *rows = json_array();
  json_int_t left_out = 0;
  for (int i = 0; i < groups.count; i++) {
    if (i < MAX_ROWS)
      json_array_append_new(rows, group_json(module, groups.items[i], files));
    else
      left_out += (json_int_t)json_object_size(groups.items[i]->names);
    json_decref(groups.items[i]->names);
  }
  arena_free(&arena);
  return json_pack("{so sI}", "rows", rows, "left_out", left_out);
}
