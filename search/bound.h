// Lower bounds on a candidate's time and memory, which need no compilation of its own.
#ifndef MLC_SEARCH_BOUND_H
#define MLC_SEARCH_BOUND_H

#include "search/estimator.h"

// Whether the mesh's tp, cp and ep have been sampled, so that its bounds can get no tighter.
bool has_reference(const Estimator *estimator, const Options *mesh);
// Samples one more reference on the way to the mesh's own.
void refine_references(Estimator *estimator, const Options *mesh);

// An optimistic sample for the options' mesh, microbatch and overlap, before ZeRO, offload and
// recomputation.
Sample scale_reference(const Estimator *estimator, const Options *options);
// Adds those three to what scale_reference gave.
Sample add_memory_savers(Estimator *estimator, const Options *options, Sample sample);

typedef struct {
  double seconds;
  // As shares of their budgets: the device's memory with all that `--recompute auto` could free
  // and with none of that, and the host's.
  double device, device_unrecomputed, host;
} Bound;

// Under the options' schedule, if the pipeline's stages were perfectly balanced.
Bound bound_candidate(const Estimator *estimator, const Options *options, const Sample *sample);

#endif
