// The one-step delay of the 2bw schedule.
#ifndef MLC_PASSES_AUTODIFF_DELAY_H
#define MLC_PASSES_AUTODIFF_DELAY_H

#include "ir/analysis.h"

// Takes a finished, differentiated module, and leaves one.
void delay_gradients(Module *module);

// The newest version of a value that the delay chooses between versions; any other value itself.
Node *without_delay(Node *value);

#endif
