// Short copies of a deep model, from whose figures the model's own follow.
#ifndef MLC_SEARCH_SHORTEN_H
#define MLC_SEARCH_SHORTEN_H

#include "ir/ir.h"

enum { MAX_RUNS = 4 };

// A figure that adds up over the nodes is the sum of each module's, times its weight.
typedef struct {
  int count;
  Module *modules[MAX_RUNS + 1]; // the first is the shortest
  double weights[MAX_RUNS + 1];
} ShortModels;

// Takes an elaborated module, and keeps 1 to 3 periods of each run in the shortest copy. A model in
// which nothing repeats gives one copy of itself.
ShortModels shorten(const Module *model, int periods);

#endif
