// Strided copies and reductions between blocks, which are matched by global position.
#include "ir/interpret/block.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ir/scalar.h"
#include "support/numbers.h"

double poison(DType dtype) {
  // Positive, so that a test such as `targets >= 0` lets it through.
  return dtype == DTYPE_I32 ? 1234567891 : dtype == DTYPE_BOOL ? 1 : NAN;
}

Op reduction_op(Reduction reduction) {
  static const Op ops[REDUCE_COUNT] = {OP_ADD, OP_MAXIMUM, OP_MINIMUM};
  return ops[reduction];
}

Block whole_frame(DType dtype, const Shape *shape) {
  Block frame = {.dtype = dtype, .shape = *shape};
  for (int i = 0; i < shape->rank; i++) {
    frame.extent[i] = shape->dims[i]->size;
    frame.spacing[i] = 1;
  }
  return frame;
}

int64_t block_count(const Block *block) {
  int64_t count = 1;
  for (int i = 0; i < block->shape.rank; i++)
    count *= block->extent[i];
  return count;
}

void *allocate_items(int64_t count, size_t item_bytes) {
  void *items = reallocarray(NULL, count ? (size_t)count : 1, item_bytes);
  if (!items) {
    fputs("mlc: error: out of memory in the interpreter; try smaller sizes with -D\n", stderr);
    exit(1);
  }
  return items;
}

void block_allocate(Block *block) {
  block->data = allocate_items(block_count(block), sizeof(double));
}

void block_fill(Block *block, double number) {
  block_allocate(block);
  for (int64_t i = 0, count = block_count(block); i < count; i++)
    block->data[i] = number;
}

typedef struct {
  int64_t count, to_stride, from_stride;
} Loop;

typedef struct {
  Loop loops[MAX_RANK + 1]; // innermost first
  Op op;
  DType dtype;
} Nest;

static void paste_row(const Nest *nest, double *to, const double *from) {
  Loop row = nest->loops[0];
  if (nest->op == OP_COPY && row.to_stride == 1 && row.from_stride == 1) {
    memcpy(to, from, sizeof *to * (size_t)row.count);
  } else if (nest->op == OP_COPY) {
    for (int64_t i = 0; i < row.count; i++)
      to[i * row.to_stride] = from[i * row.from_stride];
  } else if (nest->op == OP_ADD && dtype_is_floating(nest->dtype)) {
    for (int64_t i = 0; i < row.count; i++)
      to[i * row.to_stride] += from[i * row.from_stride];
  } else {
    for (int64_t i = 0; i < row.count; i++) {
      double operands[] = {to[i * row.to_stride], from[i * row.from_stride]};
      to[i * row.to_stride] = scalar_apply(nest->op, nest->dtype, operands);
    }
  }
}

static void paste_loop(const Nest *nest, int level, double *to, const double *from) {
  if (!level) {
    paste_row(nest, to, from);
    return;
  }
  Loop loop = nest->loops[level];
  for (int64_t i = 0; i < loop.count; i++)
    paste_loop(nest, level - 1, to + i * loop.to_stride, from + i * loop.from_stride);
}

static int64_t stride_of(const Block *block, int index) {
  int64_t stride = 1;
  for (int i = index + 1; i < block->shape.rank; i++)
    stride *= block->extent[i];
  return stride;
}

// Global positions along one dimension.
typedef struct {
  int64_t first, spacing, end;
} Positions;

static Positions positions_of(const Block *block, int place) {
  return (Positions){block->start[place], block->spacing[place],
                     block_position(block, place, block->extent[place] - 1) + 1};
}

// The spacings are equal, or one of them is 1.
static Positions common_positions(Positions a, Positions b) {
  Positions coarse = a.spacing >= b.spacing ? a : b, fine = a.spacing >= b.spacing ? b : a;
  coarse.first += divide_up(max(fine.first - coarse.first, 0), coarse.spacing) * coarse.spacing;
  coarse.end = (coarse.first - fine.first) % fine.spacing ? 0 : min(coarse.end, fine.end);
  return coarse;
}

static void paste(Block *to, const Block *from, Op op, bool valid_only) {
  Nest nest = {.loops = {{1, 1, 1}}, .op = op, .dtype = to->dtype};
  int level = 0;
  int64_t to_offset = 0, from_offset = 0;
  for (int i = to->shape.rank - 1; i >= 0; i--) {
    Positions shared = positions_of(to, i);
    Loop loop = {0};
    int j = shape_find(&from->shape, to->shape.dims[i]);
    if (j >= 0) {
      shared = common_positions(shared, positions_of(from, j));
      loop.from_stride = stride_of(from, j) * (shared.spacing / from->spacing[j]);
      from_offset += (shared.first - from->start[j]) / from->spacing[j] * stride_of(from, j);
    }
    loop.to_stride = stride_of(to, i) * (shared.spacing / to->spacing[i]);
    to_offset += (shared.first - to->start[i]) / to->spacing[i] * stride_of(to, i);
    int64_t end = valid_only ? min(shared.end, to->shape.dims[i]->size) : shared.end;
    if (end <= shared.first)
      return;
    loop.count = divide_up(end - shared.first, shared.spacing);
    Loop *inner = &nest.loops[level];
    if (inner->count == 1)
      *inner = loop;
    else if (loop.to_stride == inner->count * inner->to_stride &&
             loop.from_stride == inner->count * inner->from_stride)
      inner->count *= loop.count;
    else
      nest.loops[++level] = loop;
  }
  paste_loop(&nest, level, to->data + to_offset, from->data + from_offset);
}

void block_paste(Block *to, const Block *from, Op op) {
  paste(to, from, op, false);
}

void block_paste_valid(Block *to, const Block *from, Op op) {
  paste(to, from, op, true);
}
