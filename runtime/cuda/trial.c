// Holds a trial: runs each candidate once, and judges what it wrote.
#include "runtime/cuda/trial.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

// A library may refuse to launch what it has itself proposed. But a lack of memory says nothing
// about the candidate, and must not reach the cache.
static bool launches(Device *device, const Trial *trial, int candidate) {
  Failure *failure = device->setup.failure, refusal = {0};
  device->setup.failure = &refusal;
  const bool ok = trial->run(trial->context, candidate);
  device->setup.failure = failure;
  if (nvidia_lacked_memory(&refusal))
    failure_set(failure, "%s", refusal.message);
  return ok;
}

static bool judge(Device *device, const Trial *trial, const Expectation *expectation, int candidate,
                  Verdict *verdict) {
  if (!trial_reset_results(device, expectation))
    return false;
  if (!launches(device, trial, candidate))
    return !has_failed(device->setup.failure);
  bool is_right = false;
  if (!trial_compare(device, expectation, &is_right))
    return false;
  *(is_right ? &verdict->right : &verdict->wrong) |= candidate_bit(candidate);
  return true;
}

static bool has_several(uint64_t candidates) {
  return candidates & (candidates - 1);
}

typedef struct {
  Device *device;
  const Trial *trial;
} Hearing;

static bool hold(void *context, Verdict *verdict) {
  Device *device = ((Hearing *)context)->device;
  const Trial *trial = ((Hearing *)context)->trial;
  Expectation expectation = {0};
  bool ok = trial_kernels_load(device) && trial->prepare(trial->context, &expectation);
  for (int candidate = 0; candidate < trial->count && ok; candidate++)
    ok = trial->absent & candidate_bit(candidate) ||
         judge(device, trial, &expectation, candidate, verdict);
  free(expectation.samples.items);
  if (ok && trial->is_worth_timing && has_several(verdict->right))
    ok = trial_time(device, trial, verdict);
  if (!ok) {
    const Failure cause = *device->setup.failure;
    *device->setup.failure = (Failure){0};
    failure_set(device->setup.failure, "in the trial of %s: %s", trial->subject, cause.message);
  }
  return ok;
}

// A verdict holds for one GPU, since another of the same model may be faulty.
static char *describe(const Device *device, const Trial *trial) {
  int driver = 0;
  device->nvidia.cuDriverGetVersion(&driver);
  uint64_t uuid[2];
  memcpy(uuid, &device->uuid, sizeof uuid);
  return allocate_text("%s %016" PRIx64 "%016" PRIx64 ", driver %d at %s, %" PRId64
                       " bytes of workspace, %d candidates, timed %d: %s",
                       device->name, uuid[0], uuid[1], driver,
                       nvidia_library_path((void (*)(void))device->nvidia.cuInit),
                       device->setup.stage->workspace_bytes, trial->count, trial->is_worth_timing,
                       trial->key);
}

// Only the times of a stage's first rank decide, so the others take none.
bool trial_decide(Device *device, Trial *trial, Verdict *verdict) {
  const DeviceSetup *setup = &device->setup;
  const int stage_ranks = setup->team->size / setup->program->stage_count;
  trial->is_worth_timing &= !setup->deterministic && setup->team->rank % stage_ranks == 0;
  char *key = describe(device, trial);
  *verdict = (Verdict){.subject = trial->subject};
  const bool ok = verdict_find(verdict, key, trial->count, hold, &(Hearing){device, trial},
                               device->setup.failure);
  free(key);
  free(trial->key);
  return ok;
}

bool trials_conclude(Device *device) {
  return !device->trial_kernels ||
         DRIVER(device, cuMemsetD8Async, (CUdeviceptr)device->arena, 0,
                device->setup.stage->arena_bytes, device->streams[MLC_STREAM_COMPUTE]);
}
