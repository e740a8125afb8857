// Prints a module, parses it, and prints it again.
#include "tests/fuzz/round_trip.h"

#include "plan/module.h"
#include "tests/fuzz/support.h"

#include <stdlib.h>
#include <string.h>

static char *printed(const Module *module) {
  Capture out;
  capture_open(&out);
  module_print(module, out.stream);
  fclose(out.stream);
  return out.text;
}

void assert_round_trip(const Module *module) {
  char *first = printed(module);
  Module *again = module_parse(first, "printed", stderr);
  assert(again && module_verify(again, stderr));
  char *second = printed(again);
  assert(strcmp(first, second) == 0);
  free(second);
  module_free(again);
  free(first);
}
