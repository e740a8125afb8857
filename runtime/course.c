// Maps step numbers to examples, epochs and the learning-rate schedule. Progress is counted in
// examples, so that a run can resume under another batch size without skipping or repeating any.
#include "runtime/course.h"

#include "runtime/support/numbers.h"

#include <inttypes.h>
#include <math.h>

static bool stretch(Course *course, double epochs, Failure *failure) {
  const Dataset *data = &course->data;
  if (!data->examples)
    return FAIL(failure, "--epochs counts examples, and the model has no inputs; give --steps");
  double examples = fmax(1, round(epochs * (double)data->examples));
  double steps = ceil((examples - (double)data->shift) / (double)data->program->batch);
  if (steps > INT32_MAX)
    return FAIL(failure, "--epochs %g would take %.0f steps, and a run has at most %d", epochs,
                steps, INT32_MAX);
  course->stretched_to = (int64_t)fmax(1, steps);
  return true;
}

bool course_plan(Course *course, const Job *job, int64_t step, int64_t examples, Failure *failure) {
  const TrainerOptions *options = &job->options;
  const MlcProgram *program = job->program;
  *course = (Course){.data = job->dataset, .last_step = step};
  course->data.shift = examples - step * program->batch;
  if (trainer_only_reads(options))
    return true;
  if (options->epochs > 0 && !stretch(course, options->epochs, failure))
    return false;
  int64_t end = course->stretched_to ? course->stretched_to : program->steps;
  course->last_step = options->steps == NOT_GIVEN ? end : options->steps;
  if (course->last_step <= max(end, step))
    return true;
  if (course->stretched_to)
    return FAIL(failure,
                "--steps %" PRId64 " is past the end of --epochs %g, which is step %" PRId64
                "; leave out one of the two",
                options->steps, options->epochs, end);
  return !program->schedule_end || options->steps <= program->schedule_end ||
         FAIL(failure,
              "--steps %" PRId64 " is past the end of the schedule: the learning rate is 0 after "
              "step %" PRId64 "; compile with -D steps=%" PRId64 ", or give --epochs",
              options->steps, program->schedule_end, options->steps);
}

int64_t course_examples(const Course *course, int64_t step) {
  return step * course->data.program->batch + course->data.shift;
}

double course_epoch(const Course *course, int64_t step) {
  int64_t examples = course->data.examples;
  return examples ? (double)course_examples(course, step) / (double)examples : 0;
}

float course_schedule_step(const Course *course, int64_t step) {
  if (!course->stretched_to)
    return (float)step;
  return (float)((double)course->data.program->steps * (double)course_examples(course, step) /
                 (double)course_examples(course, course->stretched_to));
}

bool course_ends_interval(const Course *course, Interval interval, int64_t step) {
  int64_t epoch = course->data.examples;
  return (interval.steps && step % interval.steps == 0) ||
         (interval.by_epoch && epoch &&
          course_examples(course, step) / epoch > course_examples(course, step - 1) / epoch);
}
