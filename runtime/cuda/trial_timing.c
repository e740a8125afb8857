// Times the candidates that were right, under the conditions of a step.
//
// There an operation finds little of its data in the cache, and the GPU has been busy for long and
// is held back by its power limit. So the operands are noise, which draws more power than zeros;
// the cache is emptied before each run; and after a short first round (the heat), the candidates
// near the lead alternate in long bursts, whose mean counts.
#include "runtime/cuda/trial.h"

#include <math.h>

enum { HEAT_RUNS = 2, MAX_FINALISTS = 3, FINAL_ROUNDS = 2, MAX_RUNS = 16 };

static const float burst_milliseconds = 6, near_the_lead = 1.08F, far_behind = 1.3F;

typedef struct {
  Device *device;
  const Trial *trial;
  int *running;
  CUevent starts[MAX_RUNS], ends[MAX_RUNS];
} Clock;

// The eviction also keeps the GPU busy while the host queues the run.
static bool time_burst(const Clock *clock, int candidate, int runs, float *mean) {
  Device *device = clock->device;
  CUstream stream = device->streams[MLC_STREAM_COMPUTE];
  *clock->running = candidate;
  bool ok = true;
  for (int run = 0; run < runs && ok; run++)
    ok = trial_evict(device) && DRIVER(device, cuEventRecord, clock->starts[run], stream) &&
         clock->trial->run(clock->trial->context, candidate) &&
         DRIVER(device, cuEventRecord, clock->ends[run], stream);
  ok = ok && device_await(device, NULL, MLC_STREAM_COMPUTE);
  *mean = 0;
  for (int run = 0; run < runs && ok; run++) {
    float milliseconds = 0;
    ok = DRIVER(device, cuEventElapsedTime, &milliseconds, clock->starts[run], clock->ends[run]);
    *mean += milliseconds / (float)runs;
  }
  return ok;
}

// One run rules out a candidate that is far behind.
static bool run_heat(const Clock *clock, Verdict *verdict) {
  float lead = INFINITY;
  for (int run = 0; run < HEAT_RUNS; run++) {
    for (int candidate = 0; candidate < clock->trial->count; candidate++) {
      float *minimum = &verdict->milliseconds[candidate], time = 0;
      if (!(verdict->right & candidate_bit(candidate)) || *minimum > far_behind * lead)
        continue;
      if (!time_burst(clock, candidate, 1, &time))
        return false;
      *minimum = run ? fminf(*minimum, time) : time;
      lead = fminf(lead, time);
    }
  }
  return true;
}

// From the quickest on.
static int pick_finalists(const Verdict *verdict, int *finalists) {
  const float *times = verdict->milliseconds;
  int count = 0;
  for (uint64_t left = verdict->right; left && count < MAX_FINALISTS; count++) {
    int best = NO_CANDIDATE;
    for (int candidate = 0; candidate < MAX_CANDIDATES; candidate++)
      if ((left & candidate_bit(candidate)) && (best < 0 || times[candidate] < times[best]))
        best = candidate;
    if (count && times[best] > near_the_lead * times[finalists[0]])
      break;
    finalists[count] = best;
    left &= ~candidate_bit(best);
  }
  return count;
}

// Every other round goes backwards, so that a drift in the clock rate favours nobody. A hot GPU is
// slower, so the times are scaled to those of the heat, with which the others stay.
static bool run_final(const Clock *clock, Verdict *verdict) {
  int finalists[MAX_FINALISTS] = {0};
  const int count = pick_finalists(verdict, finalists);
  if (count < 2)
    return true;
  const float lead = verdict->milliseconds[finalists[0]];
  const int runs = (int)fminf(ceilf(burst_milliseconds / lead), MAX_RUNS);
  float totals[MAX_FINALISTS] = {0};
  for (int turn = 0; turn < FINAL_ROUNDS * count; turn++) {
    const int place = turn / count % 2 ? count - 1 - turn % count : turn % count;
    float mean = 0;
    if (!time_burst(clock, finalists[place], runs, &mean))
      return false;
    totals[place] += mean;
  }
  for (int place = 1; place < count && totals[0] > 0; place++)
    verdict->milliseconds[finalists[place]] = lead * totals[place] / totals[0];
  return true;
}

bool trial_time(Device *device, const Trial *trial, Verdict *verdict, int *running) {
  Clock clock = {.device = device, .trial = trial};
  clock.running = running;
  bool ok = true;
  for (int run = 0; run < MAX_RUNS && ok; run++)
    ok = DRIVER(device, cuEventCreate, &clock.starts[run], 0) &&
         DRIVER(device, cuEventCreate, &clock.ends[run], 0);
  ok = ok && run_heat(&clock, verdict) && run_final(&clock, verdict);
  for (int run = 0; run < MAX_RUNS; run++) {
    if (clock.starts[run])
      device->nvidia.cuEventDestroy(clock.starts[run]);
    if (clock.ends[run])
      device->nvidia.cuEventDestroy(clock.ends[run]);
  }
  return ok;
}
