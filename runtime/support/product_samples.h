// What a matrix product of noise must give: the plain reference for every fast way to run one.
#ifndef MLC_RUNTIME_PRODUCT_SAMPLES_H
#define MLC_RUNTIME_PRODUCT_SAMPLES_H

#include "runtime/support/noise.h"

// All hold noise beforehand, but c only if the product adds to it.
typedef struct {
  View a, b, c, bias, addend;
} ProductViews;

// The offsets are those of a, b, c, the bias and the addend. The noise is scaled so that a sum is
// about as large as what is added to it, however many terms it has.
ProductViews product_views(const MlcProduct *product, const int64_t offsets[5]);
// `operand_epsilon` is that of the format to which the multiplier cuts its operands, or else 0.
void product_samples(const MlcProduct *product, const ProductViews *views, double operand_epsilon,
                     Samples *samples);
// For a verdict: the product in words, and all its fields as a key. Both are from malloc.
char *product_subject(const MlcProduct *product);
char *product_key(const MlcProduct *product);

#endif
