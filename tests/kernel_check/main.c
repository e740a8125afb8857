// Checks generated kernels on one back end. It needs no test library, so that it can travel to a
// machine with a GPU.
#include <stdlib.h>
#include <string.h>

#include "cli/command_line.h"
#include "search/fit.h"
#include "tests/kernel_check/checks.h"

static int check_model_file(const Target *target, int count, char **words, Arena *arena) {
  const Command command = {.name = "compile", .bit = FOR_COMPILE, .input_kind = "model file"};
  CommandLine line;
  if (parse_command_line(&command, count, words, arena, &line) != PARSED)
    return STATUS_USAGE;
  int status = STATUS_FAILED;
  Module *elaborated = load_model(&line, &status);
  if (!elaborated)
    return status;
  Module *module = compile_module(elaborated, NULL, NULL, stderr);
  module_free(elaborated);
  if (!module)
    return STATUS_FAILED;
  status = check_model(target, module) ? STATUS_OK : STATUS_FAILED;
  module_free(module);
  return status;
}

int main(int argc, char **argv) {
  if ((argc == 4 || argc == 5) && strcmp(argv[3], "attention") == 0) {
    const int seed = argc == 5 ? (int)strtol(argv[4], NULL, 10) : 0;
    return check_attention(&(Target){argv[1], argv[2]}, seed) ? STATUS_OK : STATUS_FAILED;
  }
  if (argc == 4 && strcmp(argv[3], "tiles") == 0)
    return check_attention_tiles(&(Target){argv[1], argv[2]}) ? STATUS_OK : STATUS_FAILED;
  if (argc < 5 || strcmp(argv[3], "compile") != 0) {
    fputs("usage: kernel-check BACKEND.so FOLDER attention [SEED]\n"
          "       kernel-check libmlc_cuda.so FOLDER tiles\n"
          "       kernel-check BACKEND.so FOLDER compile MODEL [options of mlc compile]\n",
          stderr);
    return STATUS_USAGE;
  }
  Arena arena = {0};
  int status = check_model_file(&(Target){argv[1], argv[2]}, argc - 4, argv + 4, &arena);
  arena_free(&arena);
  return status;
}
