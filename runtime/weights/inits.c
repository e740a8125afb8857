// Finds and reads each parameter's tensor in the --init files. Names follow transformers: a tied
// embedding may be stored under either of its two names.
#include "runtime/weights/inits.h"

#include "runtime/weights/model_config.h"
#include "runtime/weights/peft.h"
#include "support/globs.h"

#include <stdlib.h>
#include <string.h>

bool inits_open(Inits *inits, const MlcProgram *program, const TrainerOptions *options,
                Failure *failure) {
  *inits = (Inits){program, options, allocate_zeroed(options->init_count, sizeof *inits->files),
                   config_stated(program)};
  bool ok = true;
  for (int i = 0; i < options->init_count; i++)
    if (!weight_files_open(&inits->files[i], options->inits[i].path, failure)) {
      weight_files_close(&inits->files[i]);
      ok = false;
    }
  return ok;
}

void inits_close(Inits *inits) {
  for (int i = 0; inits->files && i < inits->options->init_count; i++)
    weight_files_close(&inits->files[i]);
  free(inits->files);
  json_decref(inits->stated);
  *inits = (Inits){0};
}

const MlcTensor *program_find_tensor(const MlcProgram *program, const char *name) {
  for (int s = 0; s < program->stage_count; s++)
    for (int t = 0; t < program->stages[s].tensor_count; t++)
      if (strcmp(program->stages[s].tensors[t].name, name) == 0)
        return &program->stages[s].tensors[t];
  return NULL;
}

static bool model_has_head(const Inits *inits, int init) {
  char *name = allocate_text("%s" HEAD_WEIGHT, inits->options->inits[init].prefix);
  bool has_head = program_find_tensor(inits->program, name);
  free(name);
  return has_head;
}

FoundTensor inits_find_in(const Inits *inits, int init, const char *name) {
  static const char *const tables[] = {"model.embed_tokens.weight", "wte.weight"};
  const WeightFiles *files = &inits->files[init];
  name = after_prefix(name, inits->options->inits[init].prefix);
  FoundTensor found = name ? weight_files_find(files, name) : (FoundTensor){0};
  // An adapter's own copy of the head replaces the head alone.
  if (!name || (files->adapter && !files->config))
    return found;
  bool is_tied = config_is_tied(files->config);
  for (size_t i = 0; !found.stored && i < sizeof tables / sizeof *tables; i++) {
    const char *bare = after_prefix(name, "transformer.");
    if (is_tied && strcmp(name, HEAD_WEIGHT) == 0)
      found = weight_files_find(files, tables[i]);
    else if (!strcmp(bare ? bare : name, tables[i]) && (is_tied || !model_has_head(inits, init)))
      found = weight_files_find(files, HEAD_WEIGHT);
  }
  return found;
}

static InitTensor find_last(const Inits *inits, const char *name) {
  InitTensor source = {.init = inits->options->init_count};
  while (!source.found.stored && source.init > 0)
    source.found = inits_find_in(inits, --source.init, name);
  return source;
}

InitTensor inits_find(const Inits *inits, const MlcTensor *tensor) {
  InitTensor source = tensor->is_state ? (InitTensor){0} : find_last(inits, tensor->name);
  return source.found.stored || !tensor->copy_of ? source : find_last(inits, tensor->copy_of);
}

// Its first axis is the vocabulary, in the file's config and in the model's.
static bool grows(const Inits *inits, const MlcTensor *tensor, InitTensor source) {
  const StoredTensor *stored = source.found.stored;
  json_int_t before =
      json_integer_value(json_object_get(inits->files[source.init].config, "vocab_size"));
  json_int_t after = json_integer_value(json_object_get(inits->stated, "vocab_size"));
  return 0 < before && before < after && stored->rank > 0 && tensor->stored_rank > 0 &&
         stored->shape[0] == before && tensor->stored_shape[0] == after &&
         same_shape(stored->shape + 1, stored->rank - 1, tensor->stored_shape + 1,
                    tensor->stored_rank - 1);
}

bool inits_check_fit(const Inits *inits, const MlcTensor *tensor, InitTensor source,
                     Failure *failure) {
  const StoredTensor *stored = source.found.stored;
  const char *path = source.found.file->path;
  if (!same_shape(stored->shape, stored->rank, tensor->stored_shape, tensor->stored_rank) &&
      !grows(inits, tensor, source))
    return FAIL(failure, "%s: tensor '%s' has shape [%s], and the model needs [%s]", path,
                stored->name, shape_text(stored->shape, stored->rank).text,
                shape_text(tensor->stored_shape, tensor->stored_rank).text);
  if (element_is_integer(stored->element) || stored->element == DTYPE_UNKNOWN)
    return FAIL(failure, "%s: tensor '%s' has dtype %s, and weights must be F32, F16, BF16 or F64",
                path, stored->name, stored->dtype);
  return true;
}

bool inits_is_ignored(const Inits *inits, const char *tensor_or_key) {
  const char *globs = inits->options->init_ignore;
  return globs && globs_select(globs, tensor_or_key);
}

TensorView view_of_stored(FoundTensor found) {
  const StoredTensor *stored = found.stored;
  return (TensorView){found, 1,
                      .stored_count = (stored->end - stored->begin) / dtype_bytes(stored->element)};
}

static float *mean_of_rows(const TensorView *view) {
  int64_t rows = view->found.stored->shape[0];
  float *row = allocate_zeroed(view->row_count, sizeof *row);
  double *sums = allocate_zeroed(view->row_count, sizeof *sums);
  for (int64_t r = 0; r < rows; r++) {
    view_read(view, r * view->row_count, view->row_count, row);
    for (int64_t i = 0; i < view->row_count; i++)
      sums[i] += row[i];
  }
  for (int64_t i = 0; i < view->row_count; i++)
    row[i] = (float)(sums[i] / (double)rows);
  free(sums);
  return row;
}

TensorView view_of_init(const Inits *inits, const MlcTensor *tensor, InitTensor source) {
  TensorView view = view_of_stored(source.found);
  if (path_ends_with(tensor->name, LORA_UP))
    view.scale = peft_rescaling(inits, source.init);
  if (grows(inits, tensor, source)) {
    view.row_count = view.stored_count / source.found.stored->shape[0];
    view.mean_row = mean_of_rows(&view);
  }
  return view;
}

void view_read(const TensorView *view, int64_t first, int64_t count, float *floats) {
  const StoredTensor *stored = view->found.stored;
  int64_t held = view->stored_count - first;
  held = held > count ? count : held < 0 ? 0 : held;
  if (held)
    elements_to_floats(stored->element, view->found.file->file.bytes + stored->begin, first, held,
                       floats);
  for (int64_t i = 0; view->scale != 1 && i < held; i++)
    floats[i] *= view->scale;
  for (int64_t i = held; view->mean_row && i < count; i++)
    floats[i] = view->mean_row[(first + i) % view->row_count];
}

void view_free(TensorView *view) {
  free(view->mean_row);
  *view = (TensorView){0};
}
