// `--overlap auto`: microbatches go in pairs where that plan fits too, and is predicted to be
// faster.
#include "cost/estimate.h"
#include "search/fit/fit.h"
#include "support/numbers.h"

// Pairs take longer to compile, and twice the launches, so they must gain this much.
static const double worthwhile_gain = 1.01;

Module *pair_if_faster(const Module *elaborated, const Options *asked, Module *plain,
                       FILE *errors) {
  Options options = plain->options;
  int64_t examples = divide_up(plain->batch->size, data_ranks(&options));
  // A pair then holds as many examples as a microbatch did, and no more waits in a pipeline.
  if (!asked->microbatch)
    options.microbatch = divide_up(options.microbatch, 2);
  if (!pairs_may_pay(&options) || options.microbatch >= examples)
    return plain;
  StepTime time = predict_step(plain);
  if ((1 - time.exposed_communication) * worthwhile_gain > 1)
    return plain;
  options.overlap = OVERLAP_PAIRS;
  Module *local = compile_draft(elaborated, &options, "training", errors);
  Module *paired = local ? compile_exactly(local, &local->options, NULL, NULL, errors) : NULL;
  if (paired && !fits_device(paired) && asked->recompute == RECOMPUTE_AUTO)
    paired = gather_again(local, paired, errors);
  module_free(local);
  if (!paired || !plan_fits(paired) ||
      predict_step(paired).step_seconds * worthwhile_gain > time.step_seconds) {
    module_free(paired);
    return plain;
  }
  module_free(plain);
  return paired;
}
