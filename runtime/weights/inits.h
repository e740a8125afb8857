// The files of all --init options, and where each parameter finds its first value in them.
#ifndef MLC_RUNTIME_WEIGHTS_INITS_H
#define MLC_RUNTIME_WEIGHTS_INITS_H

#include "runtime/options.h"
#include "runtime/weights/weight_files.h"

#define HEAD_WEIGHT "lm_head.weight"

typedef struct {
  const MlcProgram *program;
  const TrainerOptions *options;
  WeightFiles *files; // one for each --init; empty where it could not be opened
  json_t *stated;     // the model's config
} Inits;

typedef struct {
  int init; // its number
  FoundTensor found;
} InitTensor;

// Opens all that it can, and fails with the first that it cannot. Close it whatever the result.
bool inits_open(Inits *inits, const MlcProgram *program, const TrainerOptions *options,
                Failure *failure);
void inits_close(Inits *inits);

// What one --init has for the parameter of this name, which may be the other half of a tied pair.
FoundTensor inits_find_in(const Inits *inits, int init, const char *name);
// From the last --init that has it. A frozen call's copy that none has starts like its original.
InitTensor inits_find(const Inits *inits, const MlcTensor *tensor);
// Whether it has the parameter's shape, or is an embedding that grows to that, and a floating
// dtype.
bool inits_check_fit(const Inits *inits, const MlcTensor *tensor, InitTensor source,
                     Failure *failure);
bool inits_is_ignored(const Inits *inits, const char *tensor_or_key);

// A stored tensor as the model takes it. An adapter is rescaled to the model's alpha, and the new
// rows of an embedding are the mean of its old ones, so that no new token starts out likely.
typedef struct {
  FoundTensor found;
  float scale;
  int64_t stored_count, row_count;
  float *mean_row; // or NULL
} TensorView;

// `source` must fit the tensor.
TensorView view_of_init(const Inits *inits, const MlcTensor *tensor, InitTensor source);
TensorView view_of_stored(FoundTensor found);
void view_read(const TensorView *view, int64_t first, int64_t count, float *floats);
void view_free(TensorView *view);

// The first stage's that has it, or NULL.
const MlcTensor *program_find_tensor(const MlcProgram *program, const char *name);

#endif
