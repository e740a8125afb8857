// --init: each parameter comes from the last --init that has it.
#include "runtime/weights/weights.h"

#include "runtime/tensors/tensor_part.h"
#include "runtime/weights/name_globs.h"

#include <stdlib.h>

static FoundTensor find_in(const Job *job, int init, const MlcTensor *tensor) {
  const char *name = after_prefix(tensor->name, job->options.inits[init].prefix);
  return name && !tensor->is_state ? weight_files_find(&job->inits[init], name) : (FoundTensor){0};
}

static FoundTensor find(const Job *job, const MlcTensor *tensor) {
  FoundTensor found = {0};
  for (int i = job->options.init_count - 1; i >= 0 && !found.stored; i--)
    found = find_in(job, i, tensor);
  return found;
}

static bool check_stored(const MlcTensor *tensor, FoundTensor found, Failure *failure) {
  const StoredTensor *stored = found.stored;
  if (!same_shape(stored->shape, stored->rank, tensor->stored_shape, tensor->stored_rank))
    return FAIL(failure, "%s: tensor '%s' has shape [%s], and the model needs [%s]",
                found.file->path, stored->name, shape_text(stored->shape, stored->rank).text,
                shape_text(tensor->stored_shape, tensor->stored_rank).text);
  if (element_is_integer(stored->element) || stored->element == ELEMENT_UNKNOWN)
    return FAIL(failure, "%s: tensor '%s' has dtype %s, and weights must be F32, F16, BF16 or F64",
                found.file->path, stored->name, stored->dtype);
  return true;
}

// For messages: one of the names that an --init has.
static const char *sample_name(const WeightFiles *weights) {
  const char *name = json_object_iter_key(json_object_iter(weights->file_of));
  return name ? name : "";
}

// Blames the --init whose prefix fits the name best.
static bool refuse_missing(const Job *job, const char *name, Failure *failure) {
  static const char way_out[] = "to keep its initial value, name it in --init-partial";
  int best = -1;
  const char *rest = name;
  for (int i = 0; i < job->options.init_count; i++) {
    const char *after = after_prefix(name, job->options.inits[i].prefix);
    if (after && after >= rest)
      best = i, rest = after;
  }
  if (best < 0)
    return FAIL(failure, "the parameter '%s' begins with the prefix of no --init; %s", name,
                way_out);
  return FAIL(failure,
              "%s has no tensor '%s', which the model needs%s%s (its names are like '%s'); %s",
              job->options.inits[best].path, rest, rest == name ? "" : " as ",
              rest == name ? "" : name, sample_name(&job->inits[best]), way_out);
}

static bool check_tensor(const Job *job, const MlcTensor *tensor, Failure *failure) {
  FoundTensor found = find(job, tensor);
  if (found.stored)
    return check_stored(tensor, found, failure);
  const char *excused = job->options.init_partial;
  return tensor->is_state || (excused && name_is_selected(excused, tensor->name)) ||
         refuse_missing(job, tensor->name, failure);
}

// An --init that gives nothing has a wrong prefix or is of another model, which --init-partial or
// another --init would hide.
static bool check_used(const Job *job, int init, Failure *failure) {
  const MlcProgram *program = job->program;
  for (int s = 0; s < program->stage_count; s++)
    for (int t = 0; t < program->stages[s].tensor_count; t++)
      if (find_in(job, init, &program->stages[s].tensors[t]).stored)
        return true;
  return FAIL(failure,
              "%s has none of the model's parameters: it gives names like '%s%s'; check the path, "
              "and the PREFIX of --init PREFIX=PATH",
              job->options.inits[init].path, job->options.inits[init].prefix,
              sample_name(&job->inits[init]));
}

bool weights_open_init(Job *job, Failure *failure) {
  const MlcProgram *program = job->program;
  int count = job->options.init_count;
  job->inits = allocate_zeroed(count, sizeof *job->inits);
  bool ok = true;
  for (int i = 0; ok && i < count; i++)
    ok = weight_files_open(&job->inits[i], job->options.inits[i].path, failure);
  for (int s = 0; ok && count > 0 && s < program->stage_count; s++)
    for (int t = 0; ok && t < program->stages[s].tensor_count; t++)
      ok = check_tensor(job, &program->stages[s].tensors[t], failure);
  for (int i = 0; ok && i < count; i++)
    ok = check_used(job, i, failure);
  return ok;
}

bool weights_load(Rank *rank) {
  bool ok = true;
  for (int i = 0; ok && i < rank->stage->tensor_count; i++) {
    const MlcTensor *tensor = &rank->stage->tensors[i];
    FoundTensor found = find(rank->job, tensor);
    ok = !found.stored || part_load(rank, tensor, found.file, found.stored);
  }
  ok = ok && rank->job->backend->finish(rank->device);
  rank->is_lost = !ok;
  return ok;
}
