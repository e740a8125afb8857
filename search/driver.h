// Compiles the most promising estimates, and corrects the others by what that shows.
#ifndef MLC_SEARCH_DRIVER_H
#define MLC_SEARCH_DRIVER_H

#include "search/estimator.h"

// Fills in all of a search but the fewest GPUs. `draft` is the whole model, ready for `microbatch`.
// False after an error.
bool find_plans(Search *search, Estimator *estimator, const Module *draft, FILE *errors);

#endif
