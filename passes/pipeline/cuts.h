// Chooses where the pipeline's stages begin.
#ifndef MLC_PASSES_PIPELINE_CUTS_H
#define MLC_PASSES_PIPELINE_CUTS_H

#include "ir/ir.h"

// Gives each of `forward`, which is in list order, its virtual stage (see node_virtual_stage), as
// its stage.
void cut_into_stages(const Module *module, const NodeList *forward);

// By id: the time of each forward node, with that of the backward nodes that differentiate it.
double *seconds_with_backward(const Module *module, Arena *scratch);

#endif
