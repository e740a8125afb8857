// How the whole model's work and bytes would fall among the virtual stages of a pipeline.
#ifndef MLC_SEARCH_PROFILE_H
#define MLC_SEARCH_PROFILE_H

#include "ir/ir.h"

typedef struct {
  double work, weights, saved; // shares of the model's
  double borrowed;             // of those weights, what an earlier one on another stage reads too
  double sent_bytes;           // to the next, for one example
} VirtualStage;

// A parameter that is read again: the places in `forward` of two successive readers.
typedef struct {
  int earlier, later;
  double weights; // its share of the model's
} Reuse;

typedef struct {
  Arena arena;
  Module *module; // microbatched
  NodeList forward;
  VirtualStage *of_node; // for each of `forward`
  LIST(Reuse) reuses;
  int matmuls;
  double largest_work;   // the share of the costliest node, which no cut divides
  double boundary_bytes; // of one example, at a good place for a checkpoint
  Table virtual_stages, in_flight;
} Profile;

// Takes over a module that is ready for `pipeline`.
void profile_start(Profile *profile, Module *microbatched);
void profile_free(Profile *profile);

// In the order in which a microbatch visits them: chunk * pp + stage.
const VirtualStage *profile_virtual_stages(Profile *profile, const Options *options);
// How many microbatches a virtual stage holds at once, on the first stage and on the last.
typedef struct {
  int saved[2];   // between their forward and backward passes
  int delayed[2]; // between their backward pass and its weight gradients, if those come apart
} InFlight;

// For each chunk, as the schedule's timetable has it.
const InFlight *profile_in_flight(Profile *profile, const Options *options, int microbatches);

#endif
