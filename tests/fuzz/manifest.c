// A checkpoint's manifest, for step 3, beside two small files. The input is all but the first line,
// which gets the right checksum: otherwise no mutation would get past it.
#include "runtime/checkpoint/manifest.h"
#include "runtime/support/files.h"
#include "tests/fuzz/support.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (!folder_holds(scratch_folder(), "weights.safetensors")) {
    scratch_file("weights.safetensors", "w", 1);
    scratch_file("state.safetensors", "s", 1);
  }
  char *rest = strndup((const char *)data, size);
  char *text = allocate_text("{ \"crc32\": %lu,\n%s", crc32_z(0, data, strlen(rest)), rest);
  scratch_file("manifest.json", text, strlen(text));
  free(text);
  free(rest);
  json_t *manifest = NULL;
  Failure why = {0};
  ProcessGroup world = {.size = 1};
  Verdict verdict = checkpoint_verify(&world, scratch_folder(), 3, &manifest, &why);
  assert((verdict != VERDICT_SOUND) == has_failed(&why));
  json_decref(manifest);
  return 0;
}
