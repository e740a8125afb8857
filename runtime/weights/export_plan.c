// A folder is a model of the kind that it came from, so its names lose the prefix of that --init.
#include "runtime/weights/export_plan.h"

#include "runtime/support/files.h"
#include "runtime/support/host.h"
#include "runtime/weights/model_folder.h"
#include "runtime/weights/name_globs.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool select_entries(ExportPlan *plan, const MlcProgram *program, const char *globs,
                           Failure *failure) {
  size_t tensors = 0;
  for (int s = 0; s < program->stage_count; s++)
    tensors += program->stages[s].tensor_count;
  plan->entries = allocate_zeroed(tensors, sizeof *plan->entries);
  json_t *seen = json_object();
  const char *sample = "";
  for (int s = 0; s < program->stage_count; s++)
    for (int t = 0; t < program->stages[s].tensor_count; t++) {
      const MlcTensor *tensor = &program->stages[s].tensors[t];
      if (tensor->is_state || json_object_get(seen, tensor->name))
        continue;
      json_object_set_new_nocheck(seen, tensor->name, json_true());
      sample = tensor->name;
      if (!globs || name_is_selected(globs, tensor->name))
        plan->entries[plan->count++] = (ExportEntry){tensor, tensor->name, .stage = s};
    }
  json_decref(seen);
  return plan->count > 0 || !globs ||
         FAIL(failure, "--export-only '%s' selects no parameter; their names are like '%s'", globs,
              sample);
}

static int entries_under(const ExportPlan *plan, const char *prefix) {
  int count = 0;
  for (int i = 0; i < plan->count; i++)
    count += after_prefix(plan->entries[i].name, prefix) != NULL;
  return count;
}

// Of the --init folders with a config, the first whose prefix covers the most parameters, or one
// whose prefix goes on from that and covers as many.
static bool choose_origin(ExportPlan *plan, const TrainerOptions *options, Failure *failure) {
  int most = -1;
  for (const InitOption *init = options->inits; init < options->inits + options->init_count;
       init++) {
    int count = entries_under(plan, init->prefix);
    const char *further = plan->origin ? after_prefix(init->prefix, plan->origin->prefix) : NULL;
    if (folder_holds(init->path, FOLDER_CONFIG) &&
        (count > most || (count == most && further && *further)))
      most = count, plan->origin = init;
  }
  return plan->origin ||
         FAIL(failure,
              "cannot export to %s: a Hugging Face folder needs the " FOLDER_CONFIG
              " of an --init folder, and there is none; for a single file, end the name in "
              ".safetensors",
              plan->destination);
}

static bool place_entry(ExportPlan *plan, ExportEntry *entry, Failure *failure) {
  const MlcTensor *tensor = entry->tensor;
  const char *rest = plan->origin ? after_prefix(entry->name, plan->origin->prefix) : NULL;
  entry->name = rest ? rest : entry->name;
  if (json_object_get(plan->header.json, entry->name))
    return FAIL(failure,
                "cannot export the parameter '%s': the name '%s' is taken in the file; leave one "
                "of the two out with --export-only",
                tensor->name, entry->name);
  entry->offset = header_add(&plan->header, entry->name, plan->element, tensor->stored_shape,
                             tensor->stored_rank);
  return entry->offset >= 0 ||
         FAIL(failure, "cannot export the parameter '%s': its name is not UTF-8", tensor->name);
}

bool export_plan_make(ExportPlan *plan, const MlcProgram *program, const TrainerOptions *options,
                      Failure *failure) {
  static const Element elements[] = {
      [EXPORT_FP32] = ELEMENT_F32, [EXPORT_BF16] = ELEMENT_BF16, [EXPORT_FP16] = ELEMENT_F16};
  *plan = (ExportPlan){.destination = options->export,
                       .element = elements[options->export_dtype],
                       .header = header_begin()};
  bool ok =
      select_entries(plan, program, options->export_only, failure) &&
      (path_ends_with(options->export, ".safetensors") || choose_origin(plan, options, failure));
  for (int i = 0; ok && i < plan->count; i++)
    ok = place_entry(plan, &plan->entries[i], failure);
  header_finish(&plan->header);
  return ok;
}

void export_plan_free(ExportPlan *plan) {
  free(plan->entries);
  header_free(&plan->header);
}

static void cut_last_name(char *path) {
  char *slash = strrchr(path, '/');
  if (slash)
    slash[slash == path] = '\0';
  else
    memcpy(path, ".", sizeof ".");
}

// Beside a file. Inside a folder, or else inside the nearest folder above it that exists.
void export_name_temporary(const ExportPlan *plan, char path[PATH_MAX]) {
  char *folder = allocate_text("%s", plan->destination);
  if (!plan->origin)
    cut_last_name(folder);
  while (plan->origin && access(folder, F_OK) != 0 && strcmp(folder, ".") != 0)
    cut_last_name(folder);
  snprintf(path, PATH_MAX, "%s/.export-%s-%d.partial", folder, host_name().text, getpid());
  free(folder);
}
