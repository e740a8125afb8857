// Picks the newest sound checkpoint, holds it against the trainer, and loads it.
#include "runtime/checkpoint/checkpoint.h"

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/origin.h"
#include "runtime/tensors/tensor_part.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The files of the checkpoint to resume. A tensor may be in any of them.
typedef struct {
  Path folder;
  Path *paths;
  Safetensors *files;
  int count;
} Contents;

// Close the contents whatever the result.
static bool contents_open(Contents *contents, const Checkpoints *checkpoints) {
  const Rank *rank = checkpoints->rank;
  json_t *files = json_object_get(checkpoints->manifest, "files"), *unused = NULL;
  *contents = (Contents){.folder = checkpoint_path(rank->job->options.out, checkpoints->step),
                         .paths = allocate_zeroed(json_object_size(files), sizeof(Path)),
                         .files = allocate_zeroed(json_object_size(files), sizeof(Safetensors))};
  const char *name = NULL;
  json_object_foreach(files, name, unused) {
    int i = contents->count++;
    contents->paths[i] = path_in(contents->folder.text, name);
    if (!safetensors_open(&contents->files[i], contents->paths[i].text, rank->failure))
      return false;
  }
  return true;
}

static void contents_close(Contents *contents) {
  for (int i = 0; i < contents->count; i++)
    safetensors_close(&contents->files[i]);
  free(contents->files);
  free(contents->paths);
}

typedef struct {
  const Safetensors *file;
  const StoredTensor *stored; // or NULL
} Found;

static Found find_named(const Contents *contents, const char *name) {
  Found found = {0};
  for (int i = 0; i < contents->count && !found.stored; i++) {
    found.file = &contents->files[i];
    found.stored = safetensors_find(found.file, name, &(Failure){0});
  }
  return found;
}

static bool check_needed(const Contents *contents, const MlcTensor *tensor, Failure *mismatch) {
  const StoredTensor *stored = find_named(contents, tensor->name).stored;
  if (!stored)
    return tensor->is_optional || FAIL(mismatch, "it has no tensor '%s'", tensor->name);
  if (!same_shape(stored->shape, stored->rank, tensor->stored_shape, tensor->stored_rank))
    return FAIL(mismatch, "its tensor '%s' has shape [%s], and the model needs [%s]", stored->name,
                shape_text(stored->shape, stored->rank).text,
                shape_text(tensor->stored_shape, tensor->stored_rank).text);
  return stored->element != ELEMENT_UNKNOWN ||
         FAIL(mismatch, "its tensor '%s' has the unknown dtype %s", stored->name, stored->dtype);
}

// Going on without a tensor that is not optional would drop what the run has learnt.
static bool tensors_match(const Checkpoints *checkpoints, const Contents *contents,
                          Failure *mismatch) {
  const MlcProgram *program = checkpoints->rank->job->program;
  json_t *known = json_object(), *optional = json_object_get(checkpoints->manifest, "optional");
  for (int s = 0; s < program->stage_count; s++)
    for (int t = 0; t < program->stages[s].tensor_count; t++) {
      check_needed(contents, &program->stages[s].tensors[t], mismatch);
      json_object_set_new(known, program->stages[s].tensors[t].name, json_true());
    }
  for (size_t i = 0; i < json_array_size(optional); i++)
    json_object_set_new(known, json_string_value(json_array_get(optional, i)), json_true());
  for (int f = 0; f < contents->count; f++)
    for (int t = 0; t < contents->files[f].count; t++)
      if (!json_object_get(known, contents->files[f].tensors[t].name))
        failure_set(mismatch, "the model has no use for its tensor '%s'",
                    contents->files[f].tensors[t].name);
  json_decref(known);
  return !has_failed(mismatch);
}

static bool check_same_run(const Checkpoints *checkpoints, const Contents *contents) {
  const TrainerOptions *options = &checkpoints->rank->job->options;
  Failure *failure = checkpoints->rank->failure, mismatch = {0};
  const char *folder = contents->folder.text;
  char *differences = origin_differences(json_object_get(checkpoints->manifest, "origin"),
                                         checkpoints->origin, options->steps > checkpoints->step);
  if (!tensors_match(checkpoints, contents, &mismatch))
    failure_set(failure,
                "%s cannot be resumed: %s%s\nadd --fresh to move the old run aside, or name "
                "another folder with --out",
                folder, mismatch.message, differences ? differences : "");
  else if (differences && !options->resume)
    failure_set(failure,
                "this run differs from the one that saved %s:%s\nadd --resume to go on from there "
                "all the same, or --fresh to move the old run aside",
                folder, differences);
  else if (differences)
    fprintf(stderr, "warning: this run differs from the one that saved %s:%s\n", folder,
            differences);
  free(differences);
  return !has_failed(failure);
}

// Starting again from nothing is never done unasked.
static bool pick_checkpoint(Checkpoints *checkpoints) {
  const Rank *rank = checkpoints->rank;
  const char *run = rank->job->options.out;
  for (int64_t limit = INT64_MAX;;) {
    int64_t step = rank->team->rank == 0 ? run_latest_step(run, limit, rank->failure) : 0;
    team_broadcast(rank->team, &step, sizeof step);
    if (!step && rank->team->rank == 0 && (limit < INT64_MAX || rank->job->resumes))
      failure_set(rank->failure,
                  "%s has no sound checkpoint; restore one, or add --fresh to start again", run);
    if (!step)
      return ranks_agree(rank->team, rank->failure);
    Failure why = {0};
    Path folder = checkpoint_path(run, step);
    Verdict verdict =
        checkpoint_verify(rank->team, folder.text, step, &checkpoints->manifest, &why);
    if (verdict == VERDICT_UNREADABLE)
      return FAIL(rank->failure, "%s", why.message);
    if (verdict == VERDICT_SOUND) {
      checkpoints->step = step;
      return true;
    }
    if (rank->team->rank == 0)
      fprintf(stderr, "warning: the checkpoint of step %" PRId64 " is damaged: %s\n", step,
              why.message);
    json_decref(checkpoints->manifest);
    checkpoints->manifest = NULL;
    limit = step;
  }
}

bool checkpoints_open(Checkpoints *checkpoints, Rank *rank) {
  const TrainerOptions *options = &rank->job->options;
  bool is_first = rank->team->rank == 0;
  *checkpoints = (Checkpoints){.rank = rank, .lock = -1};
  if (is_first && run_lock(options->out, &checkpoints->lock, rank->failure))
    checkpoints->origin = origin_describe(rank->job);
  if (!ranks_agree(rank->team, rank->failure) || !(options->fresh || pick_checkpoint(checkpoints)))
    return false;
  if (is_first && checkpoints->step) {
    Contents contents;
    if (contents_open(&contents, checkpoints))
      check_same_run(checkpoints, &contents);
    contents_close(&contents);
  }
  return ranks_agree(rank->team, rank->failure);
}

bool checkpoints_load(const Checkpoints *checkpoints) {
  Rank *rank = checkpoints->rank;
  Contents contents;
  bool ok = contents_open(&contents, checkpoints);
  for (int t = 0; ok && t < rank->stage->tensor_count; t++) {
    const MlcTensor *tensor = &rank->stage->tensors[t];
    Found found = find_named(&contents, tensor->name);
    ok = !found.stored || part_load(rank, tensor, found.file, found.stored);
  }
  if (ok)
    rank->job->backend->finish(rank->device);
  ok = ranks_agree(rank->team, rank->failure);
  if (ok && rank->team->rank == 0) {
    int64_t last = rank->job->options.steps;
    printf("resumed from %s%s\n", contents.folder.text,
           last && last < checkpoints->step ? ", which is already past the last step" : "");
    fflush(stdout);
  }
  contents_close(&contents);
  return ok;
}

bool checkpoints_make_way(const Checkpoints *checkpoints) {
  const Rank *rank = checkpoints->rank;
  const TrainerOptions *options = &rank->job->options;
  if (rank->team->rank == 0 && options->fresh)
    run_move_aside(options->out, rank->failure);
  else if (rank->team->rank == 0 && options->steps > checkpoints->step)
    run_mark_damaged(options->out, checkpoints->step, rank->failure);
  return ranks_agree(rank->team, rank->failure);
}

void checkpoints_close(Checkpoints *checkpoints) {
  if (checkpoints->lock >= 0)
    close(checkpoints->lock);
  json_decref(checkpoints->origin);
  json_decref(checkpoints->manifest);
}
