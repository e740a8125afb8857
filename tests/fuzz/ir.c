// The parser of dumps, and the verifier, which must be safe on all that the parser accepts.
#include "plan/module.h"
#include "tests/fuzz/round_trip.h"
#include "tests/fuzz/support.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char *text = strndup((const char *)data, size);
  Capture errors;
  capture_open(&errors);
  Module *module = module_parse(text, "case.ir", errors.stream);
  free(text);
  bool is_valid = module && module_verify(module, errors.stream);
  capture_expect_message(&errors, !is_valid);
  if (is_valid)
    assert_round_trip(module);
  if (module)
    module_free(module);
  return 0;
}
