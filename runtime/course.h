// Where each step of a run stands: in the data, in the learning-rate schedule, and before the end.
// All of it follows from the options and from the checkpoint that the run goes on from.
#ifndef MLC_RUNTIME_COURSE_H
#define MLC_RUNTIME_COURSE_H

#include "runtime/job.h"

typedef struct {
  Dataset data; // the job's, shifted so that the next step goes on where the last one ended
  int64_t last_step;
  int64_t stretched_to; // under --epochs, the step on which the schedule ends; otherwise 0
} Course;

// For a run whose first `step` steps took `examples` examples, in batches of any size. It fails if
// the options ask for steps that the schedule does not have.
bool course_plan(Course *course, const Job *job, int64_t step, int64_t examples, Failure *failure);

// How many examples the run has taken when `step` ends.
int64_t course_examples(const Course *course, int64_t step);
// The same in epochs; 0 for a model without data.
double course_epoch(const Course *course, int64_t step);
// What 'lr_schedule' sees as `step`.
float course_schedule_step(const Course *course, int64_t step);
// Whether one of the intervals ends with this step.
bool course_ends_interval(const Course *course, Interval interval, int64_t step);

#endif
