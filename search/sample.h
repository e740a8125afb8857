// What the whole model would take on a single stage, found by compiling short copies of it.
#ifndef MLC_SEARCH_SAMPLE_H
#define MLC_SEARCH_SAMPLE_H

#include <stdio.h>

#include "search/shorten.h"

typedef enum {
  BYTES_WEIGHTS, // as they are stored
  BYTES_COPIES,  // all else that lasts for a step, mostly cached half-precision weights
  BYTES_GRADIENTS,
  BYTES_OPTIMIZER,
  BYTES_HOST_STATE, // of those four, what is on the host instead
  BYTES_SAVED,      // by one microbatch for its backward pass
  BYTES_HOST_SAVED,
  // The rest are traffic in weights and gradients.
  BYTES_FETCHED,   // from the host, for each microbatch
  BYTES_EXCHANGED, // between replicas, for each microbatch, as the size of an equal all-gather
  BYTES_EXCHANGED_IN_STEP, // and once a step
  BYTES_KINDS
} BytesKind;

// For one rank.
typedef struct {
  double microbatch_seconds; // forward and backward
  double exposed_seconds;    // of those, for collectives: the most that pairs could save
  double fixed_seconds;      // the rest of a step, mostly the optimizer
  double bytes[BYTES_KINDS];
  double transient_bytes; // the rest of the arena, which does not grow with the model's depth
  const char *tp_list;    // the dimensions that tp splits
} Sample;

typedef struct {
  Arena arena;
  ShortModels drafts[2]; // whose shortest has one period of each run, and two
  Table samples, fastest, tp_lists;
  int64_t work; // the nodes compiled so far
  FILE *errors;
  bool failed; // a compilation has said why on `errors`, and no later sample means anything
} Sampler;

// False after saying why on `errors`. Free the sampler anyway.
bool sampler_start(Sampler *sampler, const Module *elaborated, FILE *errors);
void sampler_free(Sampler *sampler);

// Reads no option of the pipeline. With `padded`, the step's last microbatch is not full.
const Sample *take_sample(Sampler *sampler, const Options *options, bool padded);
// NULL unless take_sample would find it ready.
const Sample *known_sample(const Sampler *sampler, const Options *options, bool padded);
// The shortest microbatch of the samples so far with that tp, cp, ep and microbatch, or 0.
double min_microbatch_seconds(const Sampler *sampler, const Options *options);

#endif
