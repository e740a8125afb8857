// The config.json that `mlc import` reads.
#include "cli/command_line.h"
#include "tests/fuzz/support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  scratch_file("config.json", data, size);
  int status = command_import(&(CommandLine){.input = scratch_folder()});
  assert(status == STATUS_OK || status == STATUS_FAILED);
  return 0;
}
