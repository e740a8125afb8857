// Pseudorandom operands ("noise") for the start-up self-tests of fast kernels, and the sampled
// elements of a result, with error bounds, by which those kernels are judged.
//
// An element of noise is a function of its place in memory. So a reference needs no copy of its
// operands, and operands may overlap.
#ifndef MLC_RUNTIME_NOISE_H
#define MLC_RUNTIME_NOISE_H

#include "runtime/mlc_program.h"

enum { VIEW_RANK = MLC_MAX_HEAD_DIMS + 2 };

// A floating-point tensor, `offset` bytes into some memory. Strides are in elements. As noise, its
// magnitudes lie between 2^(exponent - 3) and 2^(exponent + 1), and their root mean square is near
// 2^exponent.
typedef struct {
  int64_t offset;
  DType dtype;
  int exponent;
  bool is_positive; // then they lie between 2^exponent and twice that
  int rank;
  int64_t size[VIEW_RANK], stride[VIEW_RANK];
} View;

// The bits of an element are (a hash of its offset & mask) + base.
typedef struct {
  uint32_t mask, base;
} NoiseBits;

NoiseBits noise_bits(const View *view);
uint32_t noise_hash(int64_t offset);
// The values of `count` elements, `stride` apart, from `offset` bytes into the memory.
void noise_read(const View *view, int64_t offset, int64_t count, int64_t stride, double *values);
// Adds an innermost dimension.
void view_extend(View *view, int64_t size, int64_t stride);
int64_t view_offset(const View *view, const int64_t *index);
float widen_bits(DType dtype, uint32_t bits);
// The gap between neighbouring numbers, relative to their size, at its largest.
double dtype_epsilon(DType dtype);
// The least positive number that hardware keeps.
double dtype_smallest(DType dtype);
// What a sum in float32 may be off by, in any order. `root` is that of its terms' squares.
double float32_sum_bound(int64_t terms, double magnitude, double root);

// Picks up to `maximum` of the positions below `size`, and returns how many: the two ends, and
// between them one from each of equal stretches.
int pick_positions(int64_t size, int maximum, int64_t *positions);

typedef struct {
  int64_t offset;
  DType dtype;
  double expected, bound;
} Sample;

// Zero-initialised, it is empty. The owner frees `items`.
typedef struct {
  Sample *items;
  int count, capacity;
} Samples;

// `bound` is for the error before the result is stored. That of storing it is added here.
void samples_add(Samples *samples, const View *view, int64_t offset, double expected, double bound);
// False for NaN.
bool sample_holds(const Sample *sample, uint32_t bits);

#endif
