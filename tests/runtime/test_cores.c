// How the ranks of a machine share its cores.
#include "tests/runtime/fixture.h"

#include "runtime/cpu/cores.h"
#include "runtime/support/host.h"
#include "runtime/support/numbers.h"

#include <omp.h>

static void gather_like_ranks(const ProcessGroup *world, const void *mine, void *all,
                              size_t bytes) {
  for (int i = 0; i < world->size; i++)
    memcpy((char *)all + i * bytes, mine, bytes);
}

static void gather_ranks_on_other_cores(const ProcessGroup *world, const void *mine, void *all,
                                        size_t bytes) {
  memcpy((char *)all + world->rank * bytes, mine, bytes);
}

static void ranks_on_the_same_cores_divide_them(void **state) {
  (void)state;
  omp_set_num_threads(CPU_SETSIZE);
  ProcessGroup world = {.rank = 1, .size = 2, .local_size = 2, .all_gather = gather_like_ranks};
  assert_int_equal(cores_share(&world).threads, max(host_cores() / 2, 1));
}

static void a_rank_keeps_the_cores_that_its_launcher_gave_it(void **state) {
  (void)state;
  omp_set_num_threads(CPU_SETSIZE);
  ProcessGroup world = {
      .rank = 1, .size = 2, .local_size = 2, .all_gather = gather_ranks_on_other_cores};
  assert_int_equal(cores_share(&world).threads, max(min(host_cores(), host_core_quota() / 2), 1));
}

static void only_ranks_that_fill_the_cores_are_pinned(void **state) {
  (void)state;
  cpu_set_t allowed, own;
  assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  int count = CPU_COUNT(&allowed), last = CPU_SETSIZE - 1;
  while (!CPU_ISSET(last, &allowed))
    last--;
  ProcessGroup world = {count - 1, count + 1, .local_size = count + 1,
                        .all_gather = gather_like_ranks};
  assert_int_equal(cores_share(&world).first, -1);

  world.size = world.local_size = count;
  Cores cores = cores_share(&world);
  cores_pin_threads(&cores);
  assert_int_equal(sched_getaffinity(0, sizeof own, &own), 0);
  assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
  assert_int_equal(CPU_COUNT(&own), 1);
  assert_true(CPU_ISSET(last, &own));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(ranks_on_the_same_cores_divide_them),
      cmocka_unit_test(a_rank_keeps_the_cores_that_its_launcher_gave_it),
      cmocka_unit_test(only_ranks_that_fill_the_cores_are_pinned),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
