// Reads the first batches in shuffled order, and the last example.
#include "tests/fuzz/examples.h"

#include "runtime/data/dataset.h"
#include "tests/fuzz/support.h"

#include <string.h>

enum { LENGTH = 3, INPUTS = 2 };

static void read_step(const Dataset *dataset, int64_t step, Failure *failure) {
  for (int input = 0; input < INPUTS; input++) {
    int32_t indices[LENGTH];
    dataset_read(dataset, input, step, &(Place){0}, indices, failure);
    for (int i = 0; i < LENGTH; i++)
      assert(indices[i] < dataset->program->inputs[input].limit);
  }
}

void read_examples(const char *path, TokenFormat format, int64_t vocabulary) {
  static const MlcDim dims[] = {{.name = "batch", .size = 1, .extent = 1},
                                {.name = "seq", .size = LENGTH, .extent = LENGTH}};
  const MlcInput inputs[INPUTS] = {{"tokens", DTYPE_I32, vocabulary, .rank = 2, .dims = dims},
                                   {"targets", DTYPE_I32, vocabulary, .rank = 2, .dims = dims}};
  const MlcProgram program = {.batch = 1, .input_count = INPUTS, .inputs = inputs};
  TrainerOptions options = {.data = &path, .data_count = 1, .data_format = format, .shuffle = true};
  Dataset dataset;
  Failure failure = {0};
  if (dataset_open(&dataset, &program, &options, &failure)) {
    for (int step = 1; step <= 3; step++)
      read_step(&dataset, step, &failure);
    dataset.shuffle = false;
    read_step(&dataset, dataset.examples, &failure);
    dataset_check_start(&dataset, &failure);
  } else {
    assert(has_failed(&failure));
  }
  assert(!has_failed(&failure) || strstr(failure.message, scratch_folder()));
  dataset_close(&dataset);
}
