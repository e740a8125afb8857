// The index of a folder with the shards `one` and `two`, each of which has a tensor of its name.
#include "runtime/weights/weight_files.h"
#include "tests/fuzz/support.h"

#include <string.h>

static void write_shard(const char *name) {
  char file[128] = {sizeof file - 8};
  memset(file + 8, ' ', sizeof file - 8);
  int length = snprintf(file + 8, sizeof file - 8,
                        "{\"%s\":{\"dtype\":\"F32\",\"shape\":[0],\"data_offsets\":[0,0]}}", name);
  file[8 + length] = ' ';
  scratch_file(name, file, sizeof file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const char *folder = scratch_folder();
  if (!folder_holds(folder, "one")) {
    write_shard("one");
    write_shard("two");
  }
  scratch_file(FOLDER_INDEX, data, size);
  WeightFiles weights;
  Failure failure = {0};
  if (weight_files_open(&weights, folder, &failure)) {
    FoundTensor found = weight_files_find(&weights, "model.two");
    assert(!found.stored || path_ends_with(found.file->path, "/two"));
  } else {
    assert(strstr(failure.message, folder));
  }
  for (int i = 0; i < weights.count; i++)
    assert(strrchr(weights.files[i].path, '/') == weights.files[i].path + strlen(folder));
  weight_files_close(&weights);
  return 0;
}
