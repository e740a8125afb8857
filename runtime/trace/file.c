// Writes a trace in Chrome's JSON format, an event at a time. A rank is a process there, and a
// stream a thread.
#include "runtime/trace/report.h"

#include "runtime/support/files.h"

#include <errno.h>
#include <libgen.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char opening[] = "{\"traceEvents\":[";

static bool cannot_write(const char *path, Failure *failure) {
  return FAIL(failure, "cannot write the trace %s: %s; give --trace another file", path,
              strerror(errno));
}

bool trace_check_path(const char *path, Failure *failure) {
  struct stat status;
  if (stat(path, &status) == 0) {
    if (!S_ISREG(status.st_mode) || (status.st_size && !file_starts_with(path, opening)))
      return FAIL(failure, "%s exists and is not a trace; give --trace another file", path);
    return access(path, W_OK) == 0 || cannot_write(path, failure);
  }
  char *copy = errno == ENOENT ? allocate_text("%s", path) : NULL;
  bool ok = (copy && !path_ends_with(path, "/") && access(dirname(copy), W_OK) == 0) ||
            cannot_write(path, failure);
  free(copy);
  return ok;
}

static void put_event(json_t *event, bool *is_first, FILE *file) {
  fputs(*is_first ? "\n" : ",\n", file);
  *is_first = false;
  json_dumpf(event, file, JSON_COMPACT | JSON_REAL_PRECISION(13));
  json_decref(event);
}

static json_t *naming(const char *what, int process, int thread, const char *name) {
  return json_pack("{ss ss si si s{ss}}", "ph", "M", "name", what, "pid", process, "tid", thread,
                   "args", "name", name);
}

// Perfetto takes an id of 0 for the idle process and its thread.
static int thread_of(int rank, MlcStream stream) {
  return 1 + rank * MLC_STREAMS + (int)stream;
}

// Perfetto counts nanoseconds, and drops a slice that starts within another of its track and ends
// after it. A GPU gives its times in float32, so neighbours may overlap by their rounding. `ends`
// has the end of each stream's latest slice.
static json_t *span_event(const Report *report, int rank, const Span *span, double *ends) {
  Label label = span_label(report, rank, span);
  const double start = fmax(round(1e9 * span->start), ends[label.task->stream]);
  const double length = round(1e9 * span->seconds);
  ends[label.task->stream] = start + length;
  json_t *arguments = json_pack("{si si sI}", "step", span->step, "microbatch", span->microbatch,
                                "bytes", (json_int_t)span->bytes);
  if (label.task->flops > 0)
    json_object_set_new(arguments, "flops", json_real(label.task->flops));
  if (label.task->line)
    json_object_set_new(arguments, "line", json_sprintf("%s:%d", label.file, label.task->line));
  return json_pack("{ss ss ss si si sf sf so}", "ph", "X", "name", label.name, "cat", label.kind,
                   "pid", thread_of(rank, 0), "tid", thread_of(rank, label.task->stream), "ts",
                   start / 1e3, "dur", length / 1e3, "args", arguments);
}

static void put_rank(const Report *report, int rank, bool *is_first, FILE *file) {
  static const char *const streams[MLC_STREAMS] = {"compute", "communication", "fetch", "store",
                                                   "buckets"};
  const Span *spans = report->spans + (size_t)rank * report->stride;
  // Perfetto prints the id straight after this.
  char *name =
      allocate_text("rank %d (stage %d)", rank, grid_place(report->job->program, rank).stage);
  put_event(naming("process_name", thread_of(rank, 0), thread_of(rank, 0), name), is_first, file);
  free(name);
  for (MlcStream stream = 0; stream < MLC_STREAMS; stream++)
    put_event(naming("thread_name", thread_of(rank, 0), thread_of(rank, stream), streams[stream]),
              is_first, file);
  double ends[MLC_STREAMS] = {0};
  for (int i = 0; i < report->tallies[rank].count; i++)
    put_event(span_event(report, rank, &spans[i], ends), is_first, file);
}

static void write_file(const Report *report, const json_t *summary, const char *path,
                       Failure *failure) {
  FILE *file = fopen(path, "we");
  if (!file) {
    cannot_write(path, failure);
    return;
  }
  bool is_first = true;
  fputs(opening, file);
  for (int rank = 0; rank < report->ranks; rank++)
    put_rank(report, rank, &is_first, file);
  fputs("\n],\n\"summary\":", file);
  json_dumpf(summary, file, JSON_INDENT(1) | JSON_REAL_PRECISION(13));
  fputs("}\n", file);
  bool is_incomplete = ferror(file);
  if (fclose(file) != 0 || is_incomplete) {
    cannot_write(path, failure);
    unlink(path);
  }
}

// The run may have put another file there since it started.
char *report_write(const Report *report, Failure *failure) {
  const char *path = report->job->options.trace;
  json_t *summary = report_summary(report);
  if (trace_check_path(path, failure))
    write_file(report, summary, path, failure);
  char *text = summary_text(report, summary);
  json_decref(summary);
  return text;
}
