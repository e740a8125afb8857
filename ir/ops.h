// The one table of operations. Operands match dimensions by name and broadcast by name.
// `over`, `onto`, `dim` and the rest in the comments are fields of Attributes (ir/ir.h).
#ifndef MLC_IR_OPS_H
#define MLC_IR_OPS_H

#include <stdbool.h>

typedef enum {
  CLASS_LEAF,       // comes from outside the program
  CLASS_GENERATOR,  // a function of the position alone
  CLASS_POINTWISE,  // the result has the union of the operands' dimensions
  CLASS_MOVE,       // each result element is one operand element
  CLASS_REDUCE,     // sum, max, min
  CLASS_DOT,        //
  CLASS_ATTENTION,  //
  CLASS_INDEXED,    // take, scatter_add, cumsum, top_k
  CLASS_ACCUMULATE, //
  CLASS_COLLECTIVE, // between the ranks of one stage
  CLASS_TRANSFER,   // between stages
  CLASS_SINK,       // an effect: never dead, and never an operand
} OpClass;

// Which attributes an operation has. The text form, the verifier and value numbering read this.
enum {
  HAS_OVER = 1 << 0,
  HAS_ONTO = 1 << 1,
  HAS_DIM = 1 << 2,
  HAS_NUMBER = 1 << 3,
  HAS_INDEX = 1 << 4,
  HAS_KEY = 1 << 5,
  HAS_LABEL = 1 << 6,
  HAS_AXES = 1 << 7,
  HAS_REVERSE = 1 << 8,
  HAS_ATTENTION = 1 << 9,
  HAS_STORED = 1 << 10,
  HAS_REPORT = 1 << 11,
};

enum { ANY_COUNT = 1 << 20 };

// clang-format off
// X(enum name, text name, class, fewest operands, most, linear in its real operands, attributes)
#define MLC_OPS(X) \
  /* A scalar `number`. Constants have no region, stage or layout, and any node may use one. */ \
  X(CONST, "const", LEAF, 0, 0, false, HAS_NUMBER) \
  /* One microbatch of data, read where it stands. Indices are below `dim`, which reals lack. */ \
  X(INPUT, "input", LEAF, 0, 0, false, HAS_LABEL | HAS_DIM | HAS_STORED) \
  /* These two last from step to step. State starts at zero. */ \
  X(PARAM, "param", LEAF, 0, 0, false, HAS_LABEL | HAS_STORED) \
  X(STATE, "state", LEAF, 0, 0, false, HAS_LABEL | HAS_STORED) \
  /* The step's number, from 1. After the pass `evaluation`, how many examples the batch holds. */ \
  X(STEP, "step", LEAF, 0, 0, false, 0) \
  /* The global position along `dim`. */ \
  X(IOTA, "iota", GENERATOR, 0, 0, false, HAS_DIM) \
  /* Uniform in [0, 1): random_uniform(key, step, index) of ir/philox.h. The operand is the step, \
     0 if absent. The index is the row-major one in `over`, from global positions and sizes. */ \
  X(RANDOM, "random", GENERATOR, 0, 1, false, HAS_OVER | HAS_KEY) \
  /* Operands are all real or all integer, unless noted. */ \
  X(NEG, "neg", POINTWISE, 1, 1, true, 0) \
  X(ABS, "abs", POINTWISE, 1, 1, false, 0) \
  X(SIGN, "sign", POINTWISE, 1, 1, false, 0) \
  X(ADD, "add", POINTWISE, 2, 2, true, 0) \
  X(SUB, "sub", POINTWISE, 2, 2, true, 0) \
  X(MUL, "mul", POINTWISE, 2, 2, false, 0) \
  /* These two round toward minus infinity. An integer divided by 0 gives 0; integers wrap. */ \
  X(FLOOR_DIV, "floor_div", POINTWISE, 2, 2, false, 0) \
  X(MOD, "mod", POINTWISE, 2, 2, false, 0) \
  /* NaN if either operand is, and so are the reductions max and min. */ \
  X(MAXIMUM, "maximum", POINTWISE, 2, 2, false, 0) \
  X(MINIMUM, "minimum", POINTWISE, 2, 2, false, 0) \
  /* Reals only, with real results. */ \
  X(DIV, "div", POINTWISE, 2, 2, false, 0) \
  X(POW, "pow", POINTWISE, 2, 2, false, 0) \
  X(EXP, "exp", POINTWISE, 1, 1, false, 0) \
  X(LOG, "log", POINTWISE, 1, 1, false, 0) \
  X(SQRT, "sqrt", POINTWISE, 1, 1, false, 0) \
  X(RSQRT, "rsqrt", POINTWISE, 1, 1, false, 0) \
  X(TANH, "tanh", POINTWISE, 1, 1, false, 0) \
  X(SIGMOID, "sigmoid", POINTWISE, 1, 1, false, 0) \
  X(ERF, "erf", POINTWISE, 1, 1, false, 0) \
  X(SIN, "sin", POINTWISE, 1, 1, false, 0) \
  X(COS, "cos", POINTWISE, 1, 1, false, 0) \
  X(FLOOR, "floor", POINTWISE, 1, 1, false, 0) \
  X(CEIL, "ceil", POINTWISE, 1, 1, false, 0) \
  /* Boolean results. `and`, `or` and `not` take booleans, as does select's first operand. */ \
  X(EQ, "eq", POINTWISE, 2, 2, false, 0) \
  X(NE, "ne", POINTWISE, 2, 2, false, 0) \
  X(LT, "lt", POINTWISE, 2, 2, false, 0) \
  X(LE, "le", POINTWISE, 2, 2, false, 0) \
  X(AND, "and", POINTWISE, 2, 2, false, 0) \
  X(OR, "or", POINTWISE, 2, 2, false, 0) \
  X(NOT, "not", POINTWISE, 1, 1, false, 0) \
  X(SELECT, "select", POINTWISE, 3, 3, false, 0) \
  /* To the result's format. To integer: truncates and saturates, NaN gives 0. To boolean: != 0. */ \
  X(CAST, "cast", POINTWISE, 1, 1, false, 0) \
  /* Identities. `copy` gives a buffer or an order of its own. `materialize` is always stored, and \
     read back by each user, so that all of them see the same bits. */ \
  X(COPY, "copy", POINTWISE, 1, 1, true, 0) \
  X(MATERIALIZE, "materialize", POINTWISE, 1, 1, false, 0) \
  X(STOP_GRADIENT, "stop_gradient", POINTWISE, 1, 1, false, 0) \
  /* The clipped gradient of its operand, a parameter. `autodiff` replaces it. */ \
  X(GRADIENT_OF, "gradient_of", POINTWISE, 1, 1, false, 0) \
  /* An identity that marks the whole, unclipped gradient of the parameter `label`. */ \
  X(GRADIENT, "gradient", POINTWISE, 1, 1, false, HAS_LABEL) \
  /* Divides by the number of ranks on `axes`: replicated to a partial sum. */ \
  X(APPORTION, "apportion", POINTWISE, 1, 1, false, HAS_AXES) \
  /* Adds the dimensions `over`. */ \
  X(BROADCAST, "broadcast", MOVE, 1, 1, true, HAS_OVER) \
  /* Drops `dim`, at `index`. */ \
  X(SLICE, "slice", MOVE, 1, 1, true, HAS_DIM | HAS_INDEX) \
  /* Adds `dim`, with one operand for each real position. */ \
  X(STACK, "stack", MOVE, 1, ANY_COUNT, true, HAS_DIM) \
  /* over[i] becomes onto[i]. The two have the same padded size. */ \
  X(RENAME, "rename", MOVE, 1, 1, true, HAS_OVER | HAS_ONTO) \
  /* The part of its operand that the result's type holds along `dim`: more splits, or a window. */ \
  X(NARROW, "narrow", MOVE, 1, 1, true, HAS_DIM) \
  /* Joins consecutive windows of `dim`. */ \
  X(CONCAT, "concat", MOVE, 1, ANY_COUNT, true, HAS_DIM) \
  /* A rank's parts of `over`, in that order and padding included, become a window of `dim`; and \
     back. The axes that split any of them split `dim`. Only a concat reads a flatten. */ \
  X(FLATTEN, "flatten", MOVE, 1, 1, true, HAS_OVER | HAS_DIM) \
  X(UNFLATTEN, "unflatten", MOVE, 1, 1, true, HAS_OVER | HAS_DIM) \
  /* These, `dot`, `scatter_add` and `cumsum` read padding too: `comm` masks their operands. */ \
  X(SUM, "sum", REDUCE, 1, 1, true, HAS_OVER) \
  X(MAX, "max", REDUCE, 1, 1, false, HAS_OVER) \
  X(MIN, "min", REDUCE, 1, 1, false, HAS_OVER) \
  /* Both operands have `over` and the same real format. The result's may be wider. */ \
  X(DOT, "dot", DOT, 2, 2, false, HAS_OVER) \
  /* (q, k, v) to the output, and to the log of each row's sum of exponentials, which is 0 for a \
     row that sees no key. See AttentionDims. Padded keys are never read. \
     All five may end with two more operands: the segment of each query, and of each key. */ \
  X(ATTENTION, "attention", ATTENTION, 3, 5, false, HAS_OVER | HAS_ATTENTION) \
  X(ATTENTION_LSE, "attention_lse", ATTENTION, 3, 5, false, HAS_OVER | HAS_ATTENTION) \
  /* (q, k, v, output, lse, the output's gradient) to the gradients of q, k and v. */ \
  X(ATTENTION_DQ, "attention_dq", ATTENTION, 6, 8, false, HAS_OVER | HAS_ATTENTION) \
  X(ATTENTION_DK, "attention_dk", ATTENTION, 6, 8, false, HAS_OVER | HAS_ATTENTION) \
  X(ATTENTION_DV, "attention_dv", ATTENTION, 6, 8, false, HAS_OVER | HAS_ATTENTION) \
  /* (x, index) along `dim`, which the index lacks. Indices are global. One that is out of range, \
     in the padding or on another rank gives 0. */ \
  X(TAKE, "take", INDEXED, 2, 2, true, HAS_DIM) \
  /* (x, index) summed over `over` into `dim`, which x lacks. x has all the index's dimensions. */ \
  X(SCATTER_ADD, "scatter_add", INDEXED, 2, 2, true, HAS_OVER | HAS_DIM) \
  X(CUMSUM, "cumsum", INDEXED, 1, 1, true, HAS_DIM | HAS_REVERSE) \
  /* Indices along the one dimension `over`, picks along `dim`. Ignores padding; NaN is highest. */ \
  X(TOP_K, "top_k", INDEXED, 1, 1, false, HAS_OVER | HAS_DIM) \
  /* The sum of its first operand over the microbatches, complete once its loop has ended. A second \
     operand is another accumulate with no other user: the two add into one buffer. */ \
  X(ACCUMULATE, "accumulate", ACCUMULATE, 1, 2, true, 0) \
  /* Over `axes`. The operand's and the result's types say which dimensions and which reduction. \
     An all-reduce may also add up the copies on an axis where its operand is replicated. */ \
  X(ALL_GATHER, "all_gather", COLLECTIVE, 1, 1, false, HAS_AXES) \
  X(ALL_REDUCE, "all_reduce", COLLECTIVE, 1, 1, false, HAS_AXES) \
  X(REDUCE_SCATTER, "reduce_scatter", COLLECTIVE, 1, 1, false, HAS_AXES) \
  X(ALL_TO_ALL, "all_to_all", COLLECTIVE, 1, 1, false, HAS_AXES) \
  /* Identities, between ranks with the same coordinates. A send's one user is a receive of the same \
     region on another stage: the next in `forward`, the previous in `backward`, any in `epilogue`. */ \
  X(SEND, "send", TRANSFER, 1, 1, true, 0) \
  X(RECEIVE, "receive", TRANSFER, 1, 1, true, 0) \
  /* (parameter or state, value with the same dimensions): before the first step, and in each. \
     Every read of the old value stands before the update. An update may also give a derived \
     value, or a view of one, what the next step would compute for it. */ \
  X(INITIALIZE, "initialize", SINK, 2, 2, false, 0) \
  X(UPDATE, "update", SINK, 2, 2, false, 0) \
  /* A float32 scalar for the log. */ \
  X(REPORT, "report", SINK, 1, 1, false, HAS_LABEL | HAS_REPORT)
// clang-format on

typedef enum {
#define X(name, ...) OP_##name,
  MLC_OPS(X)
#undef X
      OP_COUNT
} Op;

typedef struct {
  const char *name;
  OpClass op_class;
  int min_operands, max_operands;
  bool linear; // partial sums in, a partial sum out
  unsigned attributes;
} OpInfo;

extern const OpInfo op_table[OP_COUNT];

#endif
