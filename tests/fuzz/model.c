// The model parser and the elaborator. What they accept must be valid IR.
#include "frontend/frontend.h"
#include "plan/module.h"
#include "tests/fuzz/round_trip.h"
#include "tests/fuzz/support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  ModelRequest request = {.path = scratch_file("case.dsl", data, size)};
  Capture errors;
  capture_open(&errors);
  Module *module = frontend_elaborate(&request, errors.stream, NULL);
  if (module) {
    assert(module_verify(module, stderr));
    assert_round_trip(module);
    module_free(module);
  }
  capture_expect_message(&errors, !module);
  return 0;
}
