// Reading safetensors files, slices of tensors, and the kernel cache.
#include "tests/runtime/fixture.h"

#include "runtime/support/cache.h"
#include "runtime/support/numbers.h"
#include "runtime/tensors/safetensors.h"
#include "runtime/tensors/slice.h"

#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define TENSOR(name, dtype, shape, offsets)                                                        \
  "'" name "':{'dtype':'" dtype "','shape':" shape ",'data_offsets':" offsets "}"

static const char zeros[16];

static void assert_refused(const char *path, const char *cause) {
  Safetensors file;
  Failure failure = {0};
  assert_false(safetensors_open(&file, path, &failure));
  assert_contains(failure.message, path);
  assert_contains(failure.message, cause);
  safetensors_close(&file);
}

static void damaged_headers_are_refused(void **state) {
  (void)state;
  static const struct {
    const char *header, *cause;
  } cases[] = {
      {"{'a':", "not valid JSON"},
      {"[1]", "no JSON object"},
      {"{'a':1}", "no valid dtype"},
      {"{" TENSOR("a", "F32", "[-4]", "[0,16]") "}", "no valid dtype"},
      {"{" TENSOR("a", "F32", "4", "[0,16]") "}", "no valid dtype"},
      {"{" TENSOR("a", "F32", "[4]", "[16,0]") "}", "no valid dtype"},
      {"{" TENSOR("a", "F32", "[5]", "[0,20]") "}", "truncated"},
      {"{" TENSOR("a", "F32", "[3]", "[0,16]") "}", "not the size of F32 [3]"},
      {"{" TENSOR("a", "F32", "[4611686018427387905,4]", "[0,16]") "}", "not the size"},
      {"{" TENSOR("a", "F32", "[3]", "[0,12]") "}", "4 bytes follow"},
      {"{" TENSOR("a", "F32", "[3]", "[4,16]") "}", "gap"},
      {"{" TENSOR("a", "U8", "[9]", "[0,9]") "," TENSOR("b", "U8", "[8]", "[8,16]") "}",
       "overlaps"},
      {"{" TENSOR("a", "U8", "[8]", "[0,8]") "," TENSOR("a", "U8", "[8]", "[8,16]") "}",
       "duplicate"},
  };
  for (int i = 0; i < COUNT(cases); i++) {
    write_safetensors("bad", cases[i].header, zeros, sizeof zeros);
    assert_refused("bad", cases[i].cause);
  }
  assert_refused("absent", "No such file");
  assert_refused(".", "a folder");
  assert_int_equal(mkfifo("pipe", 0600), 0);
  assert_refused("pipe", "regular file");
}

static void every_truncation_is_refused(void **state) {
  (void)state;
  write_safetensors("cut", "{" TENSOR("a", "F32", "[4]", "[0,16]") "}", zeros, sizeof zeros);
  struct stat status;
  assert_int_equal(stat("cut", &status), 0);
  for (off_t size = status.st_size - 1; size >= 0; size--) {
    assert_int_equal(truncate("cut", size), 0);
    assert_refused("cut", size == 0 ? "empty" : size < 8 ? "not a safetensors" : "truncated");
  }
}

static void any_order_and_any_unused_type_are_read(void **state) {
  (void)state;
  write_safetensors(
      "good",
      "{'__metadata__':{'format':'pt'}," TENSOR("scalar", "F64", "[]", "[8,16]") "," //
      TENSOR("empty", "F32", "[0,3]", "[8,8]") ","                                   //
      TENSOR("odd", "F8_E4M3", "[8]", "[0,8]") "} ",
      zeros, sizeof zeros);
  Safetensors file;
  Failure failure = {0};
  assert_true(safetensors_open(&file, "good", &failure));
  assert_int_equal(safetensors_find(&file, "scalar", &failure)->end, file.file.size);
  assert_null(safetensors_find(&file, "other", &failure));
  assert_contains(failure.message, "no tensor 'other', which the model needs; it holds 'empty', ");
  safetensors_close(&file);
}

static void short_floats_widen_and_round(void **state) {
  (void)state;
  const uint16_t halves[] = {0x3c00, 0xc100, 0x0001, 0x03ff, 0x7bff, 0x8000, 0xfc00, 0x7e00};
  const float wanted[] = {1, -2.5F, 0x1p-24F, 0x3ffp-24F, 65504, -0.0F, -INFINITY};
  float got[COUNT(halves)];
  elements_to_floats(DTYPE_F16, (const unsigned char *)halves, 0, COUNT(halves), got);
  assert_memory_equal(got, wanted, sizeof wanted);
  assert_true(isnan(got[COUNT(wanted)]));

  for (int bits = 0; bits < 0x7c00; bits++) {
    float value = widen_f16(bits), tie = (value + fminf(widen_f16(bits + 1), 0x1p16F)) / 2;
    assert_int_equal(round_to_f16(-value), bits | 0x8000);
    assert_int_equal(round_to_f16(nextafterf(tie, 0)), bits);
    assert_int_equal(round_to_f16(tie), bits + bits % 2);
    assert_int_equal(round_to_f16(nextafterf(tie, INFINITY)), bits + 1);
  }
  assert_int_equal(round_to_f16(1e30F), 0x7c00);
  assert_true(isnan(widen_f16(round_to_f16(nanf("1")))));
  assert_int_equal(round_to_bf16(1 + 0x1p-8F), 0x3f80);
  assert_int_equal(round_to_bf16(1 + 0x3p-8F), 0x3f82);
  assert_true(isnan(widen_bf16(round_to_bf16(nanf("0x3fffff")))));
}

// Over three ranks of each axis. Some hold only padding.
static void runs_cover_a_tensor_once(void **state) {
  (void)state;
  const MlcDim dims[] = {{"a", 2, 2, {0}},
                         {"b", 4, 2, {.step[MLC_AXIS_DP] = 2}},
                         {"c", 5, 2, {.step[MLC_AXIS_TP] = 2}},
                         {"d", 3, 3, {0}}};
  int seen[2 * 4 * 5 * 3] = {0};
  for (int rank = 0; rank < 9; rank++) {
    Slice slice = {
        dims, COUNT(dims), {.coordinate = {[MLC_AXIS_DP] = rank / 3, [MLC_AXIS_TP] = rank % 3}}};
    for (int64_t begin = 0, count = slice_elements(&slice); begin < count; begin += 5)
      for (SliceRun run = {.local = begin}; slice_next_run(&slice, min(begin + 5, count), &run);)
        for (int64_t i = run.local; i < run.local + run.count; i++) {
          int64_t b = rank / 3 * 2 + i / 6 % 2, c = rank % 3 * 2 + i / 3 % 2;
          assert_true(b < 4 && c < 5);
          assert_int_equal(run.whole + i - run.local, ((i / 12 * 4 + b) * 5 + c) * 3 + i % 3);
          seen[run.whole + i - run.local]++;
        }
  }
  for (int i = 0; i < COUNT(seen); i++)
    assert_int_equal(seen[i], 1);
}

// It can succeed only once for each `context`.
static bool make_once(void *context, const char *path, Failure *failure) {
  if (mkdir(context, 0700) != 0)
    return FAIL(failure, "made twice");
  usleep(50000);
  return file_write(path, "entry", 5, failure);
}

static bool is_found(const char *first, const char *second, const char *marker, Failure *failure) {
  char *path =
      cache_find((const char *[]){first, second, NULL}, "so", make_once, (void *)marker, failure);
  bool ok = path && strcmp(read_text(path), "entry") == 0;
  free(path);
  return ok;
}

static void a_cache_entry_is_made_once(void **state) {
  (void)state;
  for (int i = 0; i < 4; i++)
    if (fork() == 0)
      _exit(!is_found("ab", "c", "made", &(Failure){0}));
  for (int i = 0, status = 0; i < 4; i++) {
    assert_true(wait(&status) > 0);
    assert_int_equal(status, 0);
  }
  assert_false(is_found("a", "bc", "made", &(Failure){0}));
  assert_true(is_found("a", "bc", "made again", &(Failure){0}));
}

static void a_cache_that_others_can_write_is_refused(void **state) {
  (void)state;
  Failure failure = {0};
  assert_true(folder_make("cache", 0700, &failure));
  assert_int_equal(chmod("cache", 0777), 0);
  assert_false(is_found("ab", "c", "never made", &failure));
  assert_contains(failure.message, "only you can write");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(damaged_headers_are_refused),
      cmocka_unit_test(every_truncation_is_refused),
      cmocka_unit_test(any_order_and_any_unused_type_are_read),
      cmocka_unit_test(short_floats_widen_and_round),
      cmocka_unit_test(runs_cover_a_tensor_once),
      cmocka_unit_test(a_cache_entry_is_made_once),
      cmocka_unit_test(a_cache_that_others_can_write_is_refused),
  };
  return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
