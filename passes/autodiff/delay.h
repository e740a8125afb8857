// The one-step delay of the 2bw schedule.
#ifndef MLC_PASSES_AUTODIFF_DELAY_H
#define MLC_PASSES_AUTODIFF_DELAY_H

#include "ir/analysis.h"

// Takes a finished, differentiated module, and leaves one.
void delay_gradients(Module *module);

#endif
