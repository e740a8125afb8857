// A pipeline schedule as a list: each stage's forward and backward actions, in order, with the tick
// at which each would start if all stages cost the same.
//
// Sends have entries of their own, at the tick at which they are received. So all stages reach
// their transfers in one order, the ticks', and whatever the real costs are none waits for ever.
#ifndef MLC_PLAN_TIMETABLE_H
#define MLC_PLAN_TIMETABLE_H

#include <stdio.h>

#include "ir/ir.h"

// The kinds of phase that a stage's tasks are grouped in, in the order in which one microbatch
// meets them.
typedef enum {
  PHASE_INIT, // in no timeline
  PHASE_ZERO,
  PHASE_WEIGHT_CACHE, // always with TIMING_FILL
  PHASE_COUNT,
  PHASE_PROLOGUE,
  PHASE_FORWARD,
  PHASE_FORWARD_SENDS, // those that an action would end with, where the timeline takes them later
  PHASE_BACKWARD_RECEIVES, // those that it would start with, where the timeline takes them earlier
  PHASE_BACKWARD,
  PHASE_BACKWARD_SENDS,
  PHASE_WEIGHTS, // the weight gradients that zero-bubble takes out of the backward action
  PHASE_EPILOGUE,
  PHASE_KINDS
} PhaseKind;

typedef struct {
  PhaseKind kind;
  int chunk;
  int microbatch; // those of the next step count on from this step's
  int tick;
} TimetableSlot;

typedef LIST(TimetableSlot) EntryList;

// Whether the options let a step begin before the one before it has ended.
bool schedule_may_run_ahead(const Module *module);

// The most microbatches that a step can have, if its timelines are to stay within MAX_ACTIONS.
int max_microbatches(const Options *options);

// The pipeline bubble: for about how many microbatches' time each stage idles in a step, if all
// cost the same.
double idle_microbatches(const Options *options);
// About how long a step's microbatches take, without making the timetable. `period` is the time
// from one to the next in a full pipeline, and `latency` the time of one through all the stages.
double pipeline_seconds(const Options *options, int microbatches, double period, double latency);

// A list for each stage. One that runs ahead starts from an empty pipeline, and ends at the moment
// when the first stage finishes the step, with the others well into the next.
EntryList *timetable_make(const Module *module, bool runs_ahead, Arena *arena);

// As comment lines: a row for each stage, and a column for each of the first ticks.
void timetable_print(const Module *module, bool runs_ahead, FILE *out);

// The most microbatches that have been through a chunk's phase `from` and not its phase `to`: from
// forward to backward, those in flight. It is 0 if the schedule has no such phase as `to`.
int microbatches_between(const Module *module, int stage, int chunk, PhaseKind from, PhaseKind to);

#endif
