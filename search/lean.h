// Whether any plan fits a number of GPUs, however slow it is.
#ifndef MLC_SEARCH_LEAN_H
#define MLC_SEARCH_LEAN_H

#include "search/estimator.h"

// Fills in a search with one plan at the most, and with the candidates that came nearest. `draft`
// is the whole model, ready for `microbatch`. False after an error.
bool find_lean_plan(Search *search, Estimator *estimator, const Module *draft, FILE *errors);

#endif
