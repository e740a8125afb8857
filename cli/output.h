// The folder that `mlc compile` writes.
#ifndef MLC_CLI_OUTPUT_H
#define MLC_CLI_OUTPUT_H

#include <stdio.h>

#include "ir/ir.h"

typedef struct {
  const char *name; // within the folder
  char *text;       // from malloc
  size_t bytes;
} OutputFile;

// Zero-initialised, it holds no file.
typedef struct {
  LIST(OutputFile *) files;
  Arena arena;
} Output;

// The file is complete once the stream is closed.
FILE *output_open(Output *output, const char *name);
void output_free(Output *output);

// "ir/NN-<pass>.ir", where `elaborate` is number 0.
const char *dump_file_name(int number, Arena *arena);

// Links `train` from train.c, and puts it into the folder with the files and the back ends. On
// failure it says why, and the folder is as it was.
bool output_write(Output *output, const char *folder);

#endif
