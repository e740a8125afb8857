#include "runtime/support/noise.h"

#include "runtime/support/failure.h"
#include "runtime/support/grid.h"
#include "runtime/support/numbers.h"

#include <math.h>
#include <stdlib.h>

static const struct {
  int fraction_bits, exponent_bias;
  double least; // positive number that hardware keeps
} reals[] = {[MLC_BF16] = {7, 127, 0x1p-126},
             [MLC_F16] = {10, 15, 0x1p-24},
             [MLC_F32] = {23, 127, 0x1p-126}};

// The sign, the fraction and two bits of the exponent vary.
NoiseBits noise_bits(const View *view) {
  const int fraction_bits = reals[view->format].fraction_bits;
  const uint32_t sign = view->format == MLC_F32 ? 0x80000000 : 0x8000;
  const uint32_t lowest = reals[view->format].exponent_bias + view->exponent - 3;
  return (NoiseBits){sign | ((4U << fraction_bits) - 1), lowest << fraction_bits};
}

// cuda/trial.cu has the same function.
uint32_t noise_hash(int64_t offset) {
  uint64_t bits = (uint64_t)offset * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return (uint32_t)(bits >> 32);
}

float widen_bits(MlcFormat format, uint32_t bits) {
  return format == MLC_F32 ? float_from_bits(bits) : widen_16_bits(format, (uint16_t)bits);
}

float noise_at(const View *view, int64_t offset) {
  const NoiseBits bits = noise_bits(view);
  return widen_bits(view->format, (noise_hash(offset) & bits.mask) + bits.base);
}

int64_t view_offset(const View *view, int64_t i, int64_t j, int64_t row, int64_t column) {
  return view->offset +
         format_bytes(view->format) * (i * view->stride[0] + j * view->stride[1] +
                                       row * view->stride[2] + column * view->stride[3]);
}

double format_epsilon(MlcFormat format) {
  return 1.0 / (1 << reals[format].fraction_bits);
}

int pick_positions(int64_t size, int most, int64_t *positions) {
  const int count = (int)smaller(size, most);
  for (int i = 0; i < count; i++) {
    const int64_t start = size * i / count, end = size * (i + 1) / count;
    positions[i] = i == count - 1 ? size - 1 : i ? start + noise_hash(end) % (end - start) : 0;
  }
  return count;
}

void samples_add(Samples *samples, const View *view, int64_t offset, double expected,
                 double bound) {
  if (samples->count == samples->capacity) {
    samples->capacity = 2 * samples->capacity + 256;
    Sample *items = allocate_zeroed(samples->capacity, sizeof *items);
    if (samples->count)
      memcpy(items, samples->items, samples->count * sizeof *items);
    free(samples->items);
    samples->items = items;
  }
  bound += format_epsilon(view->format) * (fabs(expected) + bound) + reals[view->format].least;
  samples->items[samples->count++] = (Sample){offset, view->format, expected, bound};
}

bool sample_holds(const Sample *sample, uint32_t bits) {
  return fabs(widen_bits(sample->format, bits) - sample->expected) <= sample->bound;
}
