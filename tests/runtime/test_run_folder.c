// Which checkpoints of a run count, stay and go.
#include "tests/runtime/fixture.h"

#include "runtime/checkpoint/folder.h"
#include "runtime/support/files.h"

#include <dirent.h>
#include <dlfcn.h>

static int listings;

// Counts the runtime's calls.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved
int scandir(const char *path, struct dirent ***entries, int (*select)(const struct dirent *),
            int (*compare)(const struct dirent **, const struct dirent **)) {
  listings++;
  return ((__typeof__(scandir) *)dlsym(RTLD_NEXT, "scandir"))(path, entries, select, compare);
}

// Their names get a seventh digit on the way, and so do not sort as their steps do.
enum { FIRST = 999951, LAST = 1000050 };

static void make_run(const char *run) {
  for (int step = FIRST; step <= LAST; step++)
    assert_true(folder_make(checkpoint_path(run, step).text, 0700, &(Failure){0}));
  assert_true(folder_make(path_in(run, "checkpoints/step-7.mine").text, 0700, &(Failure){0}));
  listings = 0;
}

static void assert_run_has(const char *run, int first, int last) {
  for (int step = FIRST; step <= LAST; step++)
    assert_int_equal(path_is_folder(checkpoint_path(run, step).text),
                     step >= first && step <= last);
  assert_true(folder_holds(run, "checkpoints/step-7.mine"));
  assert_int_equal(run_latest_step(run, INT64_MAX, &(Failure){0}), last);
  assert_int_equal(run_latest_step(run, last, &(Failure){0}), last - 1);
  assert_int_equal(run_latest_step(run, first, &(Failure){0}), 0);
}

static void one_listing_finds_the_newest_to_keep(void **state) {
  (void)state;
  make_run("kept");
  assert_true(run_keep("kept", (Retention){.newest = 60}, 0, &(Failure){0}));
  assert_int_equal(listings, 1);
  assert_run_has("kept", LAST - 59, LAST);
}

static void one_listing_finds_the_damaged(void **state) {
  (void)state;
  make_run("damaged");
  assert_true(run_mark_damaged("damaged", LAST - 2, &(Failure){0}));
  assert_int_equal(listings, 1);
  assert_run_has("damaged", FIRST, LAST - 2);
  assert_true(folder_holds("damaged", "checkpoints/step-1000049.damaged-1"));
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(one_listing_finds_the_newest_to_keep),
                                     cmocka_unit_test(one_listing_finds_the_damaged)};
  return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
