// Reads a run's origin from its manifests. This comes before the ranks verify a checkpoint, so
// nothing here may be taken on trust.
#include "runtime/weights/saved_run.h"

#include "runtime/checkpoint/folder.h"
#include "runtime/weights/json_file.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

json_t *saved_origin(const char *run, const char *section) {
  json_t *manifest = NULL;
  for (int64_t step = INT64_MAX; !manifest && (step = run_latest_step(run, step, &(Failure){0}));)
    manifest = json_file_read_in(checkpoint_path(run, step).text, "manifest.json", &(Failure){0});
  json_t *found = json_incref(json_object_get(json_object_get(manifest, "origin"), section));
  json_decref(manifest);
  return found;
}

void saved_inits_open(SavedInits *saved, const TrainerOptions *options) {
  *saved = (SavedInits){*options, saved_origin(options->out, "init")};
  saved->options.inits = allocate_zeroed(json_object_size(saved->texts), sizeof(InitOption));
  saved->options.init_count = 0;
  const char *name = NULL;
  json_t *value = NULL;
  json_object_foreach(saved->texts, name, value) {
    const char *text = json_is_string(value) ? json_string_value(value) : "";
    const char *equals = access(text, F_OK) == 0 ? NULL : strchr(text, '=');
    saved->options.inits[saved->options.init_count++] = (InitOption){
        allocate_text("%.*s", equals ? (int)(equals - text) : 0, text), equals ? equals + 1 : text};
  }
}

void saved_inits_close(SavedInits *saved) {
  for (int i = 0; i < saved->options.init_count; i++)
    free(saved->options.inits[i].prefix);
  free(saved->options.inits);
  json_decref(saved->texts);
}
