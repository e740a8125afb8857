// How the whole model's work and bytes would fall among the stops of a pipeline.
#ifndef MLC_SEARCH_PROFILE_H
#define MLC_SEARCH_PROFILE_H

#include "ir/ir.h"

typedef struct {
  double work, weights, kept; // shares of the model's
  double borrowed;            // of those weights, what an earlier stop on another stage reads too
  double sent_bytes;          // to the next stop, for one example
} Stop;

// A parameter that is read again: the places in `forward` of two successive readers.
typedef struct {
  int earlier, later;
  double weights; // its share of the model's
} Reuse;

typedef struct {
  Arena arena;
  Module *module; // microbatched
  NodeList forward;
  Stop *of_node; // for each of `forward`
  LIST(Reuse) reuses;
  int products;
  double largest_work; // the share of the costliest node, which no cut divides
  double narrow_bytes; // of one example, where the forward pass is narrow
  Table stops, slots;
} Profile;

// Takes over a module that is ready for `pipeline`.
void profile_start(Profile *profile, Module *microbatched);
void profile_free(Profile *profile);

// In the order of node_stop.
const Stop *profile_stops(Profile *profile, const Options *options);
// For each chunk, about how many microbatches are in flight on the first stage and on the last.
typedef struct {
  int first, last;
} Slots;

const Slots *profile_slots(Profile *profile, const Options *options, int microbatches);

#endif
