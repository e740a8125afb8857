// One launch of a generated kernel, as a nest of loops that suits either target:
//
//   for each point of the outer loops, in any order and in parallel:
//     for each sweep:
//       its `before` statements
//       for each point of the inner loops: its `body` statements
//     the `after` statements
//
// A sweep is one pass over the inner loops. The loop "along memory" is the one with unit stride.
// Extents and strides are literals. By the time a printer sees them, names are identifiers, unique
// in the nest, that end in a digit.
#ifndef MLC_CODEGEN_NEST_H
#define MLC_CODEGEN_NEST_H

#include "codegen/kernels.h"
#include "plan/indexed.h"

typedef enum {
  // No inner loops and no sweeps. The last outer loop is the one along memory.
  NEST_MAP,
  // The last inner loop is the one along memory, and threads may share the inner points out. A
  // REDUCE is complete when its sweep has ended. What `before` defines stays in scope to the end.
  NEST_ROW,
  // One sweep, with nothing in `before`. The last outer loop is the one along memory. One thread
  // must run the inner points in order: a body may read a REDUCE's running value (cumsum), and add
  // to one address twice (scatter_add).
  NEST_COLUMN,
} NestKind;

enum { MAX_LOOPS = MAX_RANK + 4 };

// The variable runs from 0 to `extent`. An inner loop with a `run` covers only one part of that:
// from run * p to the lesser of run * (p + 1) and `extent`, where p is the variable of loop 0. No
// part is empty, and the run of a row's last loop is a multiple of 64.
typedef struct {
  const char *name;
  int64_t extent, run;
} Loop;

// A parameter of the kernel. No two of them overlap unless both are only read.
typedef struct {
  const char *name;
  KernelArgument argument; // an address, or for ARGUMENT_NUMBER an i64
  DType dtype;             // of the elements
  bool written;
  int multiple; // a power of two, at most 16, that divides the address in bytes, or the number
  // Sums of columns, in a nest with `rows_in_part`. Each part has an element for each inner point,
  // after those of the part before. They start at zero, and an index counts from the part's first.
  bool is_per_part;
} Parameter;

typedef struct Value Value;

// An integer value or a number parameter, times a stride.
typedef struct {
  Value *value;
  int64_t stride;
} Term;

// base + the sum of strides[i] * the variable of loop i + the terms.
typedef struct {
  int64_t base;
  int64_t strides[MAX_LOOPS];
  LIST(Term) terms;
} Index;

typedef enum {
  VALUE_CONSTANT, // `number`
  VALUE_NUMBER,   // the number `parameter`; only in an Index
  VALUE_POSITION, // `index`, as an integer
  VALUE_RANDOM,   // at `index`, with the key `parameter` and the step operands[0]
  VALUE_LOAD,     // parameter[index], widened; always in bounds
  VALUE_COMPUTE,  // the pointwise `op` of the operands
  VALUE_REDUCE,   // as a statement, folds operands[0] into the value; `op` is sum, max or min
  // These have an effect, and no value.
  VALUE_STORE,  // parameter[index] = operands[0], rounded to its dtype
  VALUE_ADD_TO, // parameter[index] += operands[0]
  VALUE_GUARD,  // unless operands[0] holds, the rest of this list is skipped; never in a row's body
} ValueKind;

// A statement, and for most kinds the variable that it defines.
struct Value {
  ValueKind kind;
  int id;
  const char *name;
  DType dtype; // DTYPE_BOOL, DTYPE_I32 or DTYPE_F32
  Op op;
  int operand_count;
  Value *operands[3];
  double number;
  Parameter *parameter;
  Index *index;
  // A bit for each loop that it varies with. A printer may lift a statement out of the others.
  // Stores and reductions have all the loops around them.
  unsigned loops;
  int sweep;    // the first whose body could use it; for a REDUCE, the one after its own
  bool inlined; // is in no list: it is printed within the expressions that use it
};

// In order of execution. A list defines all that it uses, REDUCEs and a row's `before` aside, so
// one value may be in several. A body or `after` loads from a parameter before it stores to it.
typedef LIST(Value *) ValueList;

typedef struct {
  ValueList before, body;
} Sweep;

typedef enum { RISING_I32, FALLING_I32, FALLING_F32 } SortOrder;

// The launch of a sort that leaves runs of `span` keys.
typedef struct {
  Sort sort;
  SortOrder order;
  int64_t span;
} SortPass;

typedef struct Nest Nest;

struct Nest {
  NestKind kind;
  SortPass *sort;   // if there is one, the launch is fixed text: only its stem and parameters count
  const char *stem; // for the kernel's name
  const char *summary; // one line for a comment, safe to print
  // The outer loops, then the inner ones, each outermost first. There is always an outer loop, and
  // except in a map an inner one; only those may have an extent of 1.
  int outer_count, loop_count;
  Loop loops[MAX_LOOPS];
  int64_t rows_in_part; // if not 0, each run of so many outer points is one thread's or block's
  bool wide;            // some index or extent needs more than 31 bits
  LIST(Parameter *) parameters;
  ValueList values; // all of them, by id
  LIST(Sweep) sweeps;
  ValueList after;
  // Where the CPU needs fewer launches for the same result: it skips this one, or runs another nest
  // in its place, on some of the same arguments.
  bool idle_on_cpu;
  Nest *on_cpu;
};

typedef LIST(Nest *) NestList;

// The launches, in order, for the nodes [first, end): a kernel that is no matmul or attention.
NestList nests_lower(const Module *module, const Storage *storage, int first, int end,
                     Arena *arena);

// The product of the extents of the loops [first, end), with a run in place of its loop's extent.
int64_t nest_points(const Nest *nest, int first, int end);

// The printers. Each fills in its target's source and sizes; `kernel` has its name already.
void nest_print_c(const Nest *launch, Kernel *kernel, Arena *arena);
void nest_print_cuda(const Nest *nest, Kernel *kernel, Arena *arena);
// As a device function for MULTI_TENSOR_THREADS threads, whose first parameter is the block's
// number.
void nest_print_cuda_member(const Nest *nest, Kernel *kernel, Arena *arena);
// For both targets.
void sort_print(const SortPass *pass, Kernel *kernel, Arena *arena);

enum { MULTI_TENSOR_THREADS = 256 };

// `count` launches of equal nests.
typedef struct {
  Nest *nest;
  int count;
} Members;

// One kernel that makes all of these launches. Its arguments are theirs, one after another.
void multi_tensor_print(const Members *members, int count, Kernel *kernel, Arena *arena);

#endif
