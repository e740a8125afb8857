// What the files for attention share. attention.c asks cuDNN for candidates, attention_trials.c
// tries them, and attention_choice.c runs the one that the ranks agree on.
#ifndef MLC_RUNTIME_CUDA_ATTENTION_H
#define MLC_RUNTIME_CUDA_ATTENTION_H

#include "runtime/cuda/cudnn_graph.h"
#include "runtime/cuda/trial.h"

// The candidates are cuDNN's engines, in its order, and then the kernel's launches for tensor
// cores. With none chosen, its plain code runs.
enum { OWN_CANDIDATE = MAX_ENGINES, ATTENTION_CANDIDATES };

struct AttentionPlan {
  const MlcTask *task; // the first that launches the kernel; NULL unless it is an attention
  CudnnGraph *graph;   // NULL if cuDNN has no engine for it
  Verdict verdict;
};

bool attention_run_candidate(Device *device, int kernel, int candidate, const MlcValue *arguments,
                             int argument_count);
// `fingerprint` is that of the kernels' code.
bool attention_try(Device *device, int kernel, const char *fingerprint);
// Of a forward pass without a mask.
double attention_multiplications(const MlcAttentionDefinition *of);

// Loads cuDNN.
bool attentions_open(Device *device, Failure *cause);
// The graph, from malloc, with the engines that cuDNN offers for it. NULL if there are none.
CudnnGraph *attention_find_engines(const Device *device, const MlcAttention *attention,
                                   Failure *cause);
// Has cuDNN compile one of them, which must fit the stage's workspace.
bool attention_build_engine(const Device *device, CudnnGraph *graph, int engine);

#endif
