// The trainer's command line.
#ifndef MLC_RUNTIME_OPTIONS_H
#define MLC_RUNTIME_OPTIONS_H

#include "runtime/mlc_program.h"
#include "runtime/support/failure.h"

#include <stdio.h>

typedef enum { DEVICE_AUTO, DEVICE_CUDA, DEVICE_CPU } DeviceChoice;
typedef enum { TOKENS_INFERRED, TOKENS_BYTES, TOKENS_U16, TOKENS_U32 } TokenFormat;
typedef enum { EXPORT_FP32, EXPORT_BF16, EXPORT_FP16 } ExportDtype;

typedef struct {
  char *prefix; // "" for none
  const char *path;
} InitOption;

// The paths point into argv, except `out`.
typedef struct {
  const char **data, **eval_data;
  int data_count, eval_data_count;
  int64_t eval_every; // 0: only after the last step
  TokenFormat data_format;
  char *out;
  bool resume, fresh;
  int64_t save_every, keep;
  int64_t steps;
  InitOption *inits;
  int init_count;
  const char *init_partial, *export, *export_only; // or NULL
  const char *init_ignore, *export_adapter;        // likewise
  ExportDtype export_dtype;
  int64_t export_shard_mb;
  bool shuffle;
  DeviceChoice device;
  bool deterministic;
  const char *trace; // or NULL
  int64_t timeout;   // seconds
  bool help;
} TrainerOptions;

// Free the options whatever the result.
bool trainer_options_parse(TrainerOptions *options, const MlcProgram *program, int argc,
                           char **argv, Failure *failure);
void trainer_options_free(TrainerOptions *options);
void trainer_print_options(FILE *out);
void trainer_print_help(const MlcProgram *program, const char *command, FILE *out);

#endif
