// What can be known about an export before training, so that no run ends in a refusal.
#include "runtime/weights/weights.h"

#include "runtime/tensors/tensor_part.h"
#include "runtime/weights/json_file.h"
#include "runtime/weights/model_folder.h"
#include "runtime/weights/name_globs.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

// Masks and frequencies that old files hold, and that transformers computes.
static const char buffers[] = "*.attn.bias *.attn.masked_bias *rotary_emb.inv_freq";

static bool is_tied_head(const WeightFiles *old, FoundTensor head) {
  if (strcmp(head.stored->name, "lm_head.weight") != 0)
    return false;
  int64_t bytes = head.stored->end - head.stored->begin;
  for (const Safetensors *file = old->files; file < old->files + old->count; file++)
    for (const StoredTensor *other = file->tensors; other < file->tensors + file->count; other++)
      if (other != head.stored && other->end - other->begin == bytes &&
          !memcmp(file->file.bytes + other->begin, head.file->file.bytes + head.stored->begin,
                  bytes))
        return true;
  return false;
}

static bool check_all_replaced(const ExportPlan *plan, const WeightFiles *old,
                               const json_t *replaced, Failure *failure) {
  for (const Safetensors *file = old->files; file < old->files + old->count; file++)
    for (const StoredTensor *tensor = file->tensors; tensor < file->tensors + file->count; tensor++)
      if (!json_object_get(replaced, tensor->name) && !name_is_selected(buffers, tensor->name) &&
          !is_tied_head(old, (FoundTensor){file, tensor}))
        return FAIL(failure,
                    "cannot export to %s: %s holds the tensor '%s', which the export lacks and "
                    "would destroy; export to another place",
                    plan->destination, file->path, tensor->name);
  return true;
}

// The trainer has only a 16-bit copy of a frozen parameter, which cannot replace a wider original.
static bool rounds_unasked(const ExportPlan *plan, const ExportEntry *entry, Element original) {
  Element kept = part_element(entry->tensor);
  return plan->element == ELEMENT_F32 && kept != ELEMENT_F32 && kept != original;
}

static bool check_nothing_lost(const ExportPlan *plan, const WeightFiles *old, bool is_init,
                               Failure *failure) {
  json_t *replaced = json_object();
  bool ok = true;
  for (const ExportEntry *entry = plan->entries; ok && entry < plan->entries + plan->count;
       entry++) {
    const StoredTensor *stored = weight_files_find(old, entry->name).stored;
    if (stored)
      json_object_set_new(replaced, stored->name, json_true());
    if (stored && is_init && rounds_unasked(plan, entry, stored->element))
      ok = FAIL(failure,
                "cannot export to %s: its %s tensor '%s' is frozen, and would be replaced by a "
                "copy rounded to %s; export to another place",
                plan->destination, stored->dtype, stored->name,
                element_name(part_element(entry->tensor)));
  }
  ok = ok && check_all_replaced(plan, old, replaced, failure);
  json_decref(replaced);
  return ok;
}

// Any other file is the user's to overwrite.
static bool check_file_against_init(const ExportPlan *plan, const char *init, Failure *failure) {
  WeightFiles old;
  bool ok = true, is_open = weight_files_open(&old, init, &(Failure){0});
  for (int i = 0; is_open && ok && i < old.count; i++)
    if (paths_are_same(old.files[i].path, plan->destination))
      ok = old.index ? FAIL(failure, "cannot export to %s: it is one shard of %s; name the folder",
                            plan->destination, init)
                     : check_nothing_lost(plan, &old, true, failure);
  weight_files_close(&old);
  return ok;
}

static bool check_old_file(const ExportPlan *plan, const TrainerOptions *options,
                           Failure *failure) {
  for (int i = 0; i < options->data_count; i++)
    if (paths_are_same(options->data[i], plan->destination))
      return FAIL(failure, "cannot export to %s: it is the training data", plan->destination);
  for (int i = 0; i < options->eval_data_count; i++)
    if (paths_are_same(options->eval_data[i], plan->destination))
      return FAIL(failure, "cannot export to %s: it is the held-out data", plan->destination);
  bool ok = true;
  for (int i = 0; ok && i < options->init_count; i++)
    ok = check_file_against_init(plan, options->inits[i].path, failure);
  return ok;
}

// Many programs have a config.json.
static bool check_old_config(const char *folder, Failure *failure) {
  char *path = allocate_text("%s/" FOLDER_CONFIG, folder);
  json_t *config = json_file_read(path, &(Failure){0});
  bool ok = !folder_holds(folder, FOLDER_CONFIG) || json_object_get(config, "model_type") ||
            FAIL(failure,
                 "cannot export to %s: that would replace %s, which is not a model's config; "
                 "export to another place",
                 folder, path);
  json_decref(config);
  free(path);
  return ok;
}

static bool check_old_folder(const ExportPlan *plan, const TrainerOptions *options,
                             Failure *failure) {
  if (!folder_has_weights(plan->destination))
    return check_old_config(plan->destination, failure);
  bool is_init = false;
  for (int i = 0; i < options->init_count; i++)
    is_init |= paths_are_same(options->inits[i].path, plan->destination);
  WeightFiles old;
  Failure cause = {0};
  bool ok = weight_files_open(&old, plan->destination, &cause)
                ? check_nothing_lost(plan, &old, is_init, failure)
                : FAIL(failure, "cannot export to %s, whose weights cannot be read: %s",
                       plan->destination, cause.message);
  weight_files_close(&old);
  return ok;
}

static bool check_destination(const ExportPlan *plan, const TrainerOptions *options,
                              Failure *failure) {
  struct stat old;
  if (stat(plan->destination, &old) != 0) {
    if (errno != ENOENT)
      return FAIL(failure, "cannot export to %s: %s", plan->destination, strerror(errno));
    return !plan->origin || lstat(plan->destination, &old) != 0 ||
           FAIL(failure, "cannot export to %s: it is a link to nothing", plan->destination);
  }
  if (plan->origin ? !S_ISDIR(old.st_mode) : !S_ISREG(old.st_mode))
    return FAIL(failure, "cannot export to %s: it exists, and is not a %s", plan->destination,
                plan->origin ? "folder" : "file");
  return (plan->origin ? check_old_folder : check_old_file)(plan, options, failure);
}

static bool check_room(const ExportPlan *plan, Failure *failure) {
  char path[PATH_MAX];
  export_name_temporary(plan, path);
  struct statvfs disk;
  if (!file_write(path, "", 0, &(Failure){0}))
    return FAIL(failure, "cannot export to %s: %s; %s be writable", plan->destination,
                strerror(errno), plan->origin ? "the place must" : "its folder must exist and");
  bool is_known = statvfs(path, &disk) == 0 && disk.f_blocks > 0;
  unlink(path);
  int64_t bytes = plan->header.size + plan->header.data_bytes;
  if (is_known && disk.f_bavail * disk.f_frsize < (uint64_t)bytes)
    return FAIL(failure,
                "cannot export to %s: it takes %" PRId64 " bytes, and %" PRIu64 " are free",
                plan->destination, bytes, (uint64_t)(disk.f_bavail * disk.f_frsize));
  return true;
}

bool weights_check_export(const MlcProgram *program, const TrainerOptions *options,
                          Failure *failure) {
  ExportPlan plan;
  bool ok = export_plan_make(&plan, program, options, failure) &&
            (!plan.origin || model_folder_check_origin(plan.origin->path, failure)) &&
            check_destination(&plan, options, failure) && check_room(&plan, failure);
  export_plan_free(&plan);
  return ok;
}
