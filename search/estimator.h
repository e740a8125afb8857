// Figures for a candidate that is not compiled: an estimate from its own sample, or a cheaper
// bound from another's.
#ifndef MLC_SEARCH_ESTIMATOR_H
#define MLC_SEARCH_ESTIMATOR_H

#include "search/profile.h"
#include "search/sample.h"
#include "search/space.h"

enum { SLOWDOWN_POINTS = 5 };

typedef struct {
  Space space;
  Sampler sampler;
  Profile profile;
  // The factor on a microbatch's time, at even steps from recomputing nothing to recomputing all.
  double slowdown[SLOWDOWN_POINTS];
} Estimator;

// Takes a draft that is ready for `microbatch` too. Free the estimator even if it fails.
bool estimator_start(Estimator *estimator, const Module *elaborated, const Module *draft, Pins pins,
                     int gpus, FILE *errors);
void estimator_free(Estimator *estimator);

// The options under which a mesh's tp, cp and ep are sampled for its bounds: with nothing else
// split, and at a microbatch that is large enough to be efficient.
Options reference_options(const Estimator *estimator, const Options *mesh);
// Those with no tp, cp or ep either. Their sample is always known.
Options unsplit_reference_options(const Estimator *estimator);

// The sample that the options' estimates need, under any schedule. NULL after an error.
const Sample *sample_setting(Estimator *estimator, const Options *options);
// The options to compile an estimate under. A large model takes tp's dimensions from the sample.
Options options_to_compile(const Options *options, const Sample *sample, const Module *draft);

// Under `auto` it recomputes as much as `budget` takes. The verdict is against that too.
Candidate estimate_candidate(Estimator *estimator, const Options *options, const Sample *sample,
                             double budget);

// A guess at the options' own sample, on the hopeful side. `reference` is a sample under `taken`,
// whose tp, cp and ep are coarser than those of the options.
Sample hoped_sample(const Estimator *estimator, const Options *options, const Options *taken,
                    const Sample *reference);

typedef struct {
  double seconds;
  double bytes, plain_bytes; // with all the recomputation that `auto` may add, and with none
  double host_bytes;
} Bound;

// What no schedule should beat, even with stages that are all alike.
Bound bound_candidate(const Estimator *estimator, const Options *options, const Sample *sample);

#endif
