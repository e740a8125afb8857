// A thread first asks for all of a step's pages, so that the reads overlap and the kernel does not
// read around each shuffled example. Then it touches them, which waits for them and maps them.
#include "runtime/data/prefetch.h"

#include "runtime/support/host.h"

#include <sys/mman.h>
#include <unistd.h>

static void request_pages(const unsigned char *bytes, int64_t size) {
  uintptr_t before = (uintptr_t)bytes % sysconf(_SC_PAGESIZE);
  madvise((void *)(bytes - before), before + size, MADV_WILLNEED);
}

static void touch_pages(const unsigned char *bytes, int64_t size) {
  const volatile unsigned char *first = bytes;
  for (int64_t at = 0, page = sysconf(_SC_PAGESIZE); at < size; at += page)
    (void)first[at];
  (void)first[size - 1];
}

static bool stage_reads(const MlcStage *stage, int input) {
  for (int i = 0; i < stage->task_count; i++)
    if (stage->tasks[i].kind == MLC_TASK_INPUT && stage->tasks[i].index == input)
      return true;
  return false;
}

static void visit_step(const Prefetch *prefetch, ExampleVisitor *visitor) {
  const MlcProgram *program = prefetch->dataset->program;
  Place place = prefetch->place;
  for (int input = 0; input < program->input_count; input++) {
    int microbatches = stage_reads(prefetch->stage, input) ? program->axis_size[MLC_AXIS_MICRO] : 0;
    for (int microbatch = 0; microbatch < microbatches; microbatch++) {
      place.coordinate[MLC_AXIS_MICRO] = microbatch;
      dataset_visit(prefetch->dataset, input, prefetch->step, &place, visitor);
    }
  }
}

static void *fetch(void *prefetch) {
  visit_step(prefetch, request_pages);
  visit_step(prefetch, touch_pages);
  return NULL;
}

// If no thread can be started, the step reads its pages itself.
void prefetch_begin(Prefetch *prefetch, int64_t step) {
  prefetch_wait(prefetch);
  prefetch->step = step;
  prefetch->is_running = host_start_thread(&prefetch->thread, fetch, prefetch) == 0;
}

void prefetch_wait(Prefetch *prefetch) {
  if (prefetch->is_running)
    pthread_join(prefetch->thread, NULL);
  prefetch->is_running = false;
}
