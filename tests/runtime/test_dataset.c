// Token streams and files of examples, their order, and what is refused.
#include "tests/runtime/fixture.h"

#include "runtime/data/dataset.h"
#include "runtime/data/prefetch.h"
#include "runtime/data/shuffle.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A batch of 3 examples of 3 tokens, in microbatches of 2, with a padded fourth position.
static const MlcDim dims[] = {{"batch", 3, 2, {.step[MLC_AXIS_MICRO] = 2}}, {"seq", 3, 4, {0}}};
static MlcInput inputs[] = {{"tokens", DTYPE_I32, 1000, .rank = 2, .dims = dims},
                            {"targets", DTYPE_I32, 1000, .rank = 2, .dims = dims}};
static const MlcProgram program = {
    .batch = 3, .axis_size = {2}, .input_count = 2, .inputs = inputs};
static const uint16_t short_tokens[] = {100, 101, 102, 103, 104, 105, 106, 107};
static const int32_t long_tokens[] = {100, 101, 102, 103, 104, 105, 106, 107};

static bool open_files(Dataset *dataset, const char **paths, int count, TokenFormat format,
                       Failure *failure) {
  TrainerOptions options = {.data = paths, .data_count = count, .data_format = format};
  return dataset_open(dataset, &program, &options, failure) &&
         dataset_check_start(dataset, failure);
}

static void assert_microbatch(const Dataset *dataset, int input, int step, int microbatch,
                              const void *wanted) {
  int32_t got[8];
  assert_true(
      dataset_read(dataset, input, step, &(Place){.coordinate = {microbatch}}, got, &(Failure){0}));
  assert_memory_equal(got, wanted, sizeof got);
}

static void assert_reads_the_tokens(const char *path, TokenFormat format) {
  Dataset dataset;
  Failure failure = {0};
  open_files(&dataset, &path, 1, format, &failure);
  assert_string_equal(failure.message, "");
  assert_int_equal(dataset.examples, 2);
  assert_microbatch(&dataset, 0, 1, 0, (int32_t[]){100, 101, 102, -1, 103, 104, 105, -1});
  assert_microbatch(&dataset, 1, 1, 0, (int32_t[]){101, 102, 103, -1, 104, 105, 106, -1});
  dataset_close(&dataset);
}

static void assert_refused(const char *path, const char *cause) {
  Dataset dataset;
  Failure failure = {0};
  assert_false(open_files(&dataset, &path, 1, TOKENS_INFERRED, &failure));
  assert_contains(failure.message, cause);
  dataset_close(&dataset);
}

static void bare_streams(void **state) {
  (void)state;
  write_file("short.bin", short_tokens, sizeof short_tokens);
  assert_reads_the_tokens("short.bin", TOKENS_INFERRED);
  write_file("long.bin", long_tokens, sizeof long_tokens);
  assert_reads_the_tokens("long.bin", TOKENS_U32);
  assert_refused("long.bin", "looks like u32");
  write_file("text", "defghijk", 8);
  assert_reads_the_tokens("text", TOKENS_BYTES);
  assert_refused("text", "the vocabulary is 1000, not 256");

  inputs[0].limit = 70000;
  assert_reads_the_tokens("long.bin", TOKENS_INFERRED);
  inputs[0].limit = 1000;
}

static void bad_streams(void **state) {
  (void)state;
  write_file("bad.bin", "", 0);
  assert_refused("bad.bin", "bad.bin is empty");
  write_file("bad.bin", short_tokens, 6);
  assert_refused("bad.bin", "it has 3 tokens, and one example needs 4");
  write_file("bad.bin", short_tokens, 9);
  assert_refused("bad.bin", "no whole number of u16");
  write_file("bad.bin", (uint16_t[]){1, 2, 999, 1000}, 8);
  assert_refused("bad.bin",
                 "bad.bin: token 1000 at byte offset 6 is beyond the vocabulary of 1000");
}

// Both the token's number and its offset need more than 32 bits. The file takes no disk.
static void tokens_beyond_4_gib(void **state) {
  (void)state;
  const int64_t step = 500000001, offset = (step - 1) * 3 * 3 * 2;
  int descriptor = open("sparse.bin", O_WRONLY | O_CREAT, 0600);
  const uint16_t tokens[] = {1, 2, 3, 4, 5, 6, 7, 1000, 9, 10};
  Failure failure = {0};
  assert_true(file_write_at(descriptor, "sparse.bin", offset, tokens, sizeof tokens, &failure));
  close(descriptor);
  Dataset dataset;
  assert_true(open_files(&dataset, &(const char *){"sparse.bin"}, 1, TOKENS_INFERRED, &failure));
  assert_microbatch(&dataset, 1, step, 0, (int32_t[]){2, 3, 4, -1, 5, 6, 7, -1});
  int32_t got[8];
  assert_false(dataset_read(&dataset, 0, step, &(Place){.coordinate = {1}}, got, &failure));
  assert_contains(failure.message, "token 1000 at byte offset 9000000014");
  assert_memory_equal(got, ((int32_t[]){7, -1, 9, -1, -1, -1, -1, -1}), sizeof got);
  dataset_close(&dataset);
}

static void llmc_headers(void **state) {
  (void)state;
  int32_t file[256 + 8] = {20240801, 7, 8};
  memcpy(file + 256, long_tokens, sizeof long_tokens);
  write_file("llmc.bin", file, sizeof file);
  assert_reads_the_tokens("llmc.bin", TOKENS_INFERRED);
  write_file("llmc.bin", file, sizeof file - 4);
  assert_refused("llmc.bin", "counts 8 tokens, and it holds 7");

  file[0] = 20240520, file[1] = 1;
  memcpy(file + 256, short_tokens, sizeof short_tokens);
  write_file("llmc.bin", file, 1024 + sizeof short_tokens);
  assert_reads_the_tokens("llmc.bin", TOKENS_U16);
  file[0] = 20240522;
  write_file("llmc.bin", file, sizeof file);
  assert_refused("llmc.bin", "not a token stream");
}

static void megatron_indices(void **state) {
  (void)state;
  const struct __attribute__((packed)) {
    char magic[9];
    uint64_t version;
    uint8_t type;
    uint64_t sequences, documents;
    int32_t lengths[2];
    int64_t offsets[2], starts[3];
  } index = {"MMIDIDX", 1, 4, 2, 3, {5, 3}, {0, 20}, {0, 1, 2}};
  write_file("corpus.idx", &index, sizeof index);
  write_file("corpus.bin", long_tokens, sizeof long_tokens);
  assert_reads_the_tokens("corpus", TOKENS_INFERRED);
  assert_reads_the_tokens("corpus.bin", TOKENS_INFERRED);
  assert_reads_the_tokens("corpus.idx", TOKENS_INFERRED);
  Dataset dataset;
  const char *both[] = {"corpus.bin", "corpus.idx"};
  assert_true(open_files(&dataset, both, COUNT(both), TOKENS_INFERRED, &(Failure){0}));
  assert_int_equal(dataset.examples, 2);
  dataset_close(&dataset);
  write_file("corpus.bin", long_tokens, sizeof long_tokens - 4);
  assert_refused("corpus", "does not have the size");
  for (size_t size = 34; size < sizeof index; size++) {
    write_file("corpus.idx", &index, size);
    assert_refused("corpus", "truncated");
  }
}

// More than a process may usually have open.
static void thousands_of_shards(void **state) {
  (void)state;
  enum { SHARDS = 2100 };
  char names[SHARDS][16];
  const char *paths[SHARDS];
  for (int i = 0; i < SHARDS; i++) {
    snprintf(names[i], sizeof names[i], "%d.bin", i);
    write_file(paths[i] = names[i], (uint16_t[]){i / 1000, i % 1000, 2, 3}, 8);
  }
  Dataset dataset;
  assert_true(open_files(&dataset, paths, SHARDS, TOKENS_U16, &(Failure){0}));
  for (int i = 0; i < SHARDS; i += 3)
    assert_microbatch(
        &dataset, 0, i / 3 + 1, 0,
        (int32_t[]){i / 1000, i % 1000, 2, -1, (i + 1) / 1000, (i + 1) % 1000, 2, -1});
  dataset_close(&dataset);
}

// By the top bit of the page's entry in the process's page map.
static bool is_present(const unsigned char *address) {
  uint64_t entry = 0;
  int descriptor = open("/proc/self/pagemap", O_RDONLY);
  off_t offset = (off_t)((uintptr_t)address / sysconf(_SC_PAGESIZE) * sizeof entry);
  assert_int_equal(pread(descriptor, &entry, sizeof entry, offset), sizeof entry);
  close(descriptor);
  return entry >> 63;
}

static void the_next_batch_is_in_memory_before_its_step(void **state) {
  (void)state;
  write_file("large.bin", "", 0);
  assert_int_equal(truncate("large.bin", (int64_t)1 << 34), 0);
  TrainerOptions options = {.data = &(const char *){"large.bin"}, .data_count = 1, .shuffle = true};
  Dataset dataset;
  assert_true(dataset_open(&dataset, &program, &options, &(Failure){0}));
  const MlcStage stage = {.task_count = 1, .tasks = &(MlcTask){.kind = MLC_TASK_INPUT}};
  Prefetch prefetch = {&dataset, .stage = &stage};
  prefetch_begin(&prefetch, 2);
  prefetch_wait(&prefetch);
  for (int position = 0; position < 9; position++) {
    int64_t offset = shuffled_example(0, position, dataset.examples) * 3 * 2;
    assert_int_equal(is_present(dataset.sources->file.bytes + offset), position / 3 == 1);
  }
  dataset_close(&dataset);
}

static void write_examples(const char *tokens_dtype, const char *targets) {
  static const int16_t data[] = {1, 2, 3, 7, -100, 9};
  char *header = allocate_text("{'tokens':{'dtype':'%s','shape':[1,3],'data_offsets':[0,6]},"
                               "%s,'data_offsets':[6,12]}}",
                               tokens_dtype, targets);
  write_safetensors("examples.safetensors", header, data, sizeof data);
  free(header);
}

static void files_follow_each_other_and_wrap(void **state) {
  (void)state;
  write_file("short.bin", short_tokens, sizeof short_tokens);
  write_examples("U16", "'targets':{'dtype':'I16','shape':[1,3]");
  Dataset dataset;
  const char *paths[] = {"examples.safetensors", "short.bin", "examples.safetensors"};
  assert_true(open_files(&dataset, paths, COUNT(paths), TOKENS_INFERRED, &(Failure){0}));
  assert_microbatch(&dataset, 1, 1, 0, (int32_t[]){7, -100, 9, -1, 101, 102, 103, -1});
  assert_microbatch(&dataset, 0, 1, 1, (int32_t[]){103, 104, 105, -1, -1, -1, -1, -1});
  assert_microbatch(&dataset, 0, 2, 0, (int32_t[]){1, 2, 3, -1, 1, 2, 3, -1});
  inputs[0].dtype = DTYPE_F32;
  assert_microbatch(&dataset, 0, 2, 1, (float[]){100, 101, 102, 0, 0, 0, 0, 0});
  inputs[0].dtype = DTYPE_I32;
  dataset_close(&dataset);
}

static void bad_examples(void **state) {
  (void)state;
  write_examples("F16", "'targets':{'dtype':'I16','shape':[1,3]");
  assert_refused("examples.safetensors", "'tokens' has dtype F16");
  write_examples("U16", "'labels':{'dtype':'I16','shape':[1,3]");
  assert_refused("examples.safetensors", "no tensor 'targets'");
  write_examples("U16", "'targets':{'dtype':'I16','shape':[3]");
  assert_refused("examples.safetensors", "has shape [3], and the model needs [examples, 3]");
  write_examples("U16", "'targets':{'dtype':'U8','shape':[2,3]");
  assert_refused("examples.safetensors", "'targets' has 2 examples, but 'tokens' has 1");
  write_examples("U16", "'targets':{'dtype':'U16','shape':[1,3]");
  assert_refused("examples.safetensors", "token 65436");
}

static void each_epoch_is_another_permutation(void **state) {
  (void)state;
  for (int count = 1; count <= 70; count++) {
    int seen[70] = {0};
    for (int position = 0; position < 2 * count; position++)
      assert_int_equal(seen[shuffled_example(5, position, count)]++, position / count);
  }
  int unmoved = 0, same_next_epoch = 0, same_next_seed = 0;
  for (int position = 0; position < 1000; position++) {
    int64_t example = shuffled_example(0, position, 1000);
    unmoved += example == position;
    same_next_epoch += example == shuffled_example(0, position + 1000, 1000);
    same_next_seed += example == shuffled_example(1, position, 1000);
  }
  assert_in_range(unmoved + same_next_epoch + same_next_seed, 0, 12);
  assert_in_range(shuffled_example(0, 0, (int64_t)1 << 50), (int64_t)1 << 32, (int64_t)1 << 50);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(bare_streams),
      cmocka_unit_test(bad_streams),
      cmocka_unit_test(tokens_beyond_4_gib),
      cmocka_unit_test(llmc_headers),
      cmocka_unit_test(megatron_indices),
      cmocka_unit_test(files_follow_each_other_and_wrap),
      cmocka_unit_test(thousands_of_shards),
      cmocka_unit_test(the_next_batch_is_in_memory_before_its_step),
      cmocka_unit_test(bad_examples),
      cmocka_unit_test(each_epoch_is_another_permutation),
  };
  return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
