// The search's main loop: it compiles the most promising estimates, and corrects the others.
#ifndef MLC_SEARCH_DRIVER_H
#define MLC_SEARCH_DRIVER_H

#include "search/estimator.h"

// Fills in the candidates and the winner for `search->gpus`. Under GOAL_MEMORY it stops at the
// first plan. Errors are left in the estimator's sampler.
void find_plans(Search *search, Estimator *estimator, Goal goal);

#endif
