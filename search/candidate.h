// What is done with a candidate's figures, whether they were estimated or compiled.
#ifndef MLC_SEARCH_CANDIDATE_H
#define MLC_SEARCH_CANDIDATE_H

#include "search/space.h"

// Its options are the module's own, and last only as long.
Candidate compiled_candidate(const Module *module);

Verdict judge_memory(const Candidate *candidate, double budget);
// How many times its budget the candidate needs, on the device or on the host.
double overflow(const Candidate *candidate);
// What a search with that goal minimises.
double candidate_cost(const Candidate *candidate, Goal goal);
// One that outlives its module, and leaves it to `auto` to find again what to recompute.
Candidate candidate_copy(const Candidate *candidate, Arena *arena);
// The activations take up the difference.
void scale_memory(MemoryUse *use, double factor);

// Puts them in the order that Search describes.
void rank_candidates(Search *search);

#endif
