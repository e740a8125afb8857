// All is first written to a staging folder, so that a full disk changes nothing. A new folder then
// appears by one rename. An old one changes by a rename a file, the weights first, and holds a
// whole model at every moment, because a single file counts before shards.
#include "runtime/weights/model_folder.h"

#include "runtime/weights/json_file.h"
#include "runtime/weights/name_globs.h"
#include "runtime/weights/weight_files.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The .py files are a model's own code, which its config names.
static const char carried[] =
    "tokenizer* special_tokens_map.json added_tokens.json vocab.* merges.txt *.model *.tiktoken "
    "tekken.json chat_template.* generation_config.json configuration_*.py modeling_*.py "
    "tokenization_*.py";

// `to` is the path of the same name in a second folder, or NULL.
typedef bool FileAction(const char *from, const char *to, Failure *failure);

static bool act_on(FileAction *action, const char *name, const char *from, const char *to,
                   Failure *failure) {
  char *source = allocate_text("%s/%s", from, name);
  char *target = to ? allocate_text("%s/%s", to, name) : NULL;
  bool ok = path_is_folder(source) || action(source, target, failure);
  free(source);
  free(target);
  return ok;
}

static bool act_on_each(FileAction *action, const char *globs, const char *from, const char *to,
                        Failure *failure) {
  struct dirent **entries = NULL;
  int count = scandir(from, &entries, NULL, alphasort);
  bool ok = count >= 0 || FAIL(failure, "cannot list %s: %s", from, strerror(errno));
  for (int i = 0; i < count; i++) {
    if (ok && name_is_selected(globs, entries[i]->d_name))
      ok = act_on(action, entries[i]->d_name, from, to, failure);
    free(entries[i]);
  }
  free(entries);
  return ok;
}

// With no `to`, it only checks that it could.
static bool copy_file(const char *from, const char *to, Failure *failure) {
  MappedFile file;
  bool ok = file_map(from, &file, failure) &&
            (!to || (file_write(to, file.bytes, file.size, failure) && path_sync(to, failure)));
  file_unmap(&file);
  return ok;
}

static bool move_file(const char *from, const char *to, Failure *failure) {
  return rename(from, to) == 0 || FAIL(failure, "cannot export to %s: %s", to, strerror(errno));
}

static bool remove_file(const char *path, const char *unused, Failure *failure) {
  (void)unused;
  return unlink(path) == 0 || FAIL(failure, "cannot remove %s: %s", path, strerror(errno));
}

static json_t *read_config(const char *folder, Failure *failure) {
  char *path = allocate_text("%s/" FOLDER_CONFIG, folder);
  json_t *config = json_file_read(path, failure);
  free(path);
  return config;
}

bool model_folder_check_origin(const char *origin, Failure *failure) {
  json_t *config = read_config(origin, failure);
  bool ok = config && act_on_each(copy_file, carried, origin, NULL, failure);
  json_decref(config);
  return ok;
}

// With 15 digits where those are exact, so that 0.1 stays 0.1.
static char *config_text(const json_t *config) {
  char *text = json_dumps(config, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
  json_t *again = json_loads(text, 0, NULL);
  if (!json_equal(config, again)) {
    free(text);
    text = json_dumps(config, JSON_INDENT(2));
  }
  json_decref(again);
  char *lines = allocate_text("%s\n", text);
  free(text);
  return lines;
}

static bool write_config(const ExportPlan *plan, const char *folder, Failure *failure) {
  static const char *const dtypes[] = {
      [ELEMENT_F32] = "float32", [ELEMENT_BF16] = "bfloat16", [ELEMENT_F16] = "float16"};
  json_t *config = read_config(plan->origin->path, failure);
  if (!config)
    return false;
  json_object_set_new(config, "dtype", json_string(dtypes[plan->element]));
  if (json_object_get(config, "torch_dtype")) // its name in older versions of transformers
    json_object_set_new(config, "torch_dtype", json_string(dtypes[plan->element]));
  char *text = config_text(config), *path = allocate_text("%s/" FOLDER_CONFIG, folder);
  bool ok = file_write(path, text, strlen(text), failure) && path_sync(path, failure);
  free(path);
  free(text);
  json_decref(config);
  return ok;
}

static bool fill_staging(const ExportPlan *plan, const char *weights, const char *staging,
                         Failure *failure) {
  const char *origin = plan->origin->path;
  char *staged = allocate_text("%s/" FOLDER_WEIGHTS, staging);
  bool ok = folder_make(staging, 0777, failure) && write_config(plan, staging, failure) &&
            (paths_are_same(origin, plan->destination) ||
             act_on_each(copy_file, carried, origin, staging, failure)) &&
            move_file(weights, staged, failure) && path_sync(staging, failure);
  free(staged);
  return ok;
}

static bool move_into_old(const char *staging, const char *destination, Failure *failure) {
  WeightFiles old;
  bool has_shards = weight_files_open(&old, destination, &(Failure){0}) && old.index;
  bool ok = act_on(move_file, FOLDER_WEIGHTS, staging, destination, failure) &&
            act_on_each(move_file, "*", staging, destination, failure) &&
            path_sync(destination, failure) &&
            (!has_shards || remove_file(old.index, NULL, failure));
  for (int i = 0; has_shards && ok && i < old.count; i++)
    ok = remove_file(old.files[i].path, NULL, failure);
  weight_files_close(&old);
  return ok;
}

// Making the destination makes the folders above it too. Empty, it gives way to the rename.
static bool move_to_new(const char *staging, const char *destination, Failure *failure) {
  return folder_make(destination, 0777, failure) && move_file(staging, destination, failure);
}

bool model_folder_publish(const ExportPlan *plan, const char *weights, Failure *failure) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  char *staging = allocate_text("%s.folder", weights);
  bool ok = fill_staging(plan, weights, staging, failure) &&
            (path_is_folder(plan->destination) ? move_into_old
                                               : move_to_new)(staging, plan->destination, failure);
  act_on_each(remove_file, "*", staging, NULL, &(Failure){0});
  rmdir(staging);
  free(staging);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return ok;
}
