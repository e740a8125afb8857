// Reads and writes best.json. It is no part of a manifest, since a step is saved before it is
// evaluated.
#include "runtime/checkpoint/best.h"

#include "runtime/checkpoint/folder.h"
#include "runtime/support/files.h"

#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char file_name[] = "checkpoints/best.json";
static const char layout[] = "{s:I, s:F, s:I, s:I, s:I}";

bool best_read(const char *run, Best *best, Failure *failure) {
  *best = (Best){0};
  if (!folder_holds(run, file_name))
    return true;
  Path path = path_in(run, file_name);
  json_error_t error;
  json_t *record = json_load_file(path.text, 0, &error);
  json_int_t step = 0, held_out = 0, evaluated_step = 0, stalls = 0;
  double loss = 0;
  bool ok = record && json_unpack_ex(record, &error, 0, layout, "step", &step, "eval_loss", &loss,
                                     "eval_data", &held_out, "evaluated_step", &evaluated_step,
                                     "stalls", &stalls) == 0;
  json_decref(record);
  if (ok)
    *best = (Best){step, (float)loss, (uint32_t)held_out, evaluated_step, stalls};
  return ok || FAIL(failure, "cannot read %s: %s; remove it, and the run forgets its best step",
                    path.text, error.text);
}

bool best_write(const char *run, const Best *best, Failure *failure) {
  Path path = path_in(run, file_name), partial = path_in(run, "checkpoints/best.json.partial");
  if (!best->step)
    return !folder_holds(run, file_name) || unlink(path.text) == 0 ||
           FAIL(failure, "cannot remove %s: %s", path.text, strerror(errno));
  json_t *record =
      json_pack("{s:I, s:f, s:I, s:I, s:I}", "step", (json_int_t)best->step, "eval_loss",
                (double)best->loss, "eval_data", (json_int_t)best->held_out, "evaluated_step",
                (json_int_t)best->evaluated_step, "stalls", (json_int_t)best->stalls);
  char *text = json_dumps(record, JSON_REAL_PRECISION(9));
  bool ok = file_write(partial.text, text, strlen(text), failure) &&
            path_sync(partial.text, failure) && path_move(partial.text, path.text, failure) &&
            path_sync(path_in(run, "checkpoints").text, failure);
  free(text);
  json_decref(record);
  return ok;
}

bool best_consider(Best *best, int64_t step, float loss) {
  bool is_better = isfinite(loss) && (!best->step || loss < best->loss);
  if (is_better)
    *best = (Best){step, loss, best->held_out, .evaluated_step = step};
  if (step > best->evaluated_step) {
    best->evaluated_step = step;
    best->stalls++;
  }
  return is_better;
}
