// The steps of the `offload` pass, each for one stage. docs/internals/planning.md gives the
// overview.
#ifndef MLC_PASSES_OFFLOAD_OFFLOAD_H
#define MLC_PASSES_OFFLOAD_OFFLOAD_H

#include "plan/plan.h"

// A visit is one period that an offloaded buffer spends on the device, for tasks of one phase that
// lie close together. Numbers are places in the phase's list.
typedef struct {
  Node *owner;
  int first, last;
  int last_write;    // -1 if it has nothing to store
  bool fetches;      // it needs what the buffer held before
  bool starts_sum;   // it is the step's first to add to an accumulate
  bool communicates; // one of its tasks is on the communication stream
  bool in_place;     // its kernels work on the host's memory, and nothing is copied
  int open, close;   // its fetch starts before task `open`, and its store ends before task `close`
} Visit;

typedef LIST(Visit) VisitList; // by `first`

typedef struct {
  Module *module;
  const Storage *storage;
  Stage *stage;
  Arena scratch;
  // By the id of a buffer's owner:
  bool *leaves; // it may go to the host; once that is decided, it does
  int *latest;  // each step has its own meaning for this, and leaves it 0
} Offloader;

// Where tasks may be inserted: between an action's receives and its sends, and outside the loops,
// after the opening waits for what the actions before have left running.
typedef struct {
  int begin, end;
} Interior;

Interior phase_interior(const Stage *stage, Phase phase);

// The phase's visits to the buffers that may go to the host. One that is in use beyond the phase's
// end stays on the device.
VisitList find_visits(Offloader *offloader, Phase phase);
// Sets `open` and `close`, so that copies overlap other tasks.
void stretch_visits(Offloader *offloader, Phase phase, VisitList *visits);
// Adds the staging buffers, and the copies with their records and waits. Events below
// `first_event` belong to the schedule.
void insert_copies(Offloader *offloader, Phase phase, const VisitList *visits, int first_event);

#endif
