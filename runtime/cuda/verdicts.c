// Keeps verdicts in the kernel cache, and brings the ranks of a stage to one choice.
//
// An entry is the subject on a line, and a line for each candidate: "right" and its milliseconds,
// "wrong", or "refused".
#include "runtime/cuda/trial.h"

#include "runtime/support/cache.h"
#include "runtime/support/files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A later candidate must win by this factor, so that noise does not decide between equals.
static const float clear_win = 0.99F;

typedef struct {
  Device *device;
  const Trial *trial;
} Hearing;

static bool write_entry(void *context, const char *path, Failure *failure) {
  const Hearing *hearing = context;
  Verdict verdict = {0};
  if (!trial_hold(hearing->device, hearing->trial, &verdict))
    return false;
  char *text = allocate_text("%s\n", hearing->trial->subject);
  for (int i = 0; i < hearing->trial->count; i++) {
    char *longer =
        verdict.right & candidate_bit(i)
            ? allocate_text("%sright %.6f\n", text, verdict.milliseconds[i])
            : allocate_text("%s%s\n", text, verdict.wrong & candidate_bit(i) ? "wrong" : "refused");
    free(text);
    text = longer;
  }
  const bool ok = file_write(path, text, strlen(text), failure);
  free(text);
  return ok;
}

static bool parse_entry(const char *text, int count, Verdict *verdict) {
  for (int i = 0; i < count; i++) {
    text = strchr(text, '\n');
    if (!text++)
      return false;
    const char *time = after_prefix(text, "right ");
    if (time) {
      verdict->right |= candidate_bit(i);
      verdict->milliseconds[i] = strtof(time, NULL);
    } else if (after_prefix(text, "wrong\n")) {
      verdict->wrong |= candidate_bit(i);
    } else if (!after_prefix(text, "refused\n")) {
      return false;
    }
  }
  return true;
}

// Another build of the back end may ask the libraries for something else, or judge otherwise.
static uint64_t own_fingerprint(void) {
  static uint64_t hash;
  MappedFile file;
  if (!hash && file_map(nvidia_library_path((void (*)(void))trial_decide), &file, &(Failure){0})) {
    for (int64_t i = 0; i < file.size; i++)
      hash = (hash ^ file.bytes[i]) * 0x100000001b3;
    file_unmap(&file);
  }
  return hash;
}

static char *find_entry(Device *device, const Trial *trial) {
  int driver = 0;
  if (!DRIVER(device, cuDriverGetVersion, &driver))
    return NULL;
  char *conditions = allocate_text(
      "%llx, %s, driver %d at %s, %lld bytes of workspace, %d candidates, timed %d",
      (unsigned long long)own_fingerprint(), device->name, driver,
      nvidia_library_path((void (*)(void))device->nvidia.cuInit),
      (long long)device->setup.stage->workspace_bytes, trial->count, trial->is_worth_timing);
  const char *key[] = {conditions, trial->key, NULL};
  char *path =
      cache_find(key, "verdict", write_entry, &(Hearing){device, trial}, device->setup.failure);
  free(conditions);
  return path;
}

// An entry that cannot be read proves nothing, so the trial is held again.
bool trial_decide(Device *device, Trial *trial, Verdict *verdict) {
  trial->is_worth_timing &= !device->setup.deterministic;
  char *path = find_entry(device, trial);
  size_t bytes;
  char *text = path ? file_read(path, &bytes, &(Failure){0}) : NULL;
  bool ok = text && parse_entry(text, trial->count, verdict);
  if (path && !ok) {
    unlink(path);
    *verdict = (Verdict){0};
    ok = trial_hold(device, trial, verdict);
  }
  verdict->subject = trial->subject;
  free(trial->key);
  free(text);
  free(path);
  return ok;
}

void verdict_free(Verdict *verdict) {
  free(verdict->subject);
}

static int quickest(const Verdict *verdict) {
  const float *times = verdict->milliseconds;
  int best = NO_CANDIDATE;
  for (int i = 0; i < MOST_CANDIDATES; i++)
    if ((verdict->right & candidate_bit(i)) && (best < 0 || times[i] < times[best] * clear_win))
      best = i;
  return best;
}

static void warn_of_wrong(const Verdict *verdict) {
  const int wrong = __builtin_popcountll(verdict->wrong);
  fprintf(stderr,
          "warning: %s gave wrong results on noise in %d of %d ways to run it, which will not be "
          "used\n",
          verdict->subject, wrong, wrong + __builtin_popcountll(verdict->right));
}

typedef struct {
  uint64_t unproven, wrong;
} Objections;

// Each stage has a row of the tables that all ranks merge.
void verdicts_agree(Device *device, Verdict *const *verdicts, int count) {
  const Team *team = device->setup.team;
  const int stages = device->setup.program->stage_count, stage_ranks = team->size / stages;
  const size_t cells = (size_t)stages * count, row = (size_t)(team->rank / stage_ranks) * count;
  if (!count)
    return;
  Objections *objections = allocate_zeroed(cells, sizeof *objections);
  int8_t *choices = allocate_zeroed(cells, sizeof *choices);
  for (int i = 0; i < count; i++)
    objections[row + i] = (Objections){~verdicts[i]->right, verdicts[i]->wrong};
  team_merge(team, objections, cells * sizeof *objections);
  for (int i = 0; i < count; i++) {
    verdicts[i]->right = ~objections[row + i].unproven;
    verdicts[i]->wrong = objections[row + i].wrong;
    if (team->rank % stage_ranks)
      continue;
    choices[row + i] = (int8_t)quickest(verdicts[i]);
    if (verdicts[i]->wrong && verdicts[i]->subject)
      warn_of_wrong(verdicts[i]);
  }
  team_merge(team, choices, cells * sizeof *choices);
  for (int i = 0; i < count; i++)
    verdicts[i]->chosen = (int)choices[row + i];
  free(choices);
  free(objections);
}
