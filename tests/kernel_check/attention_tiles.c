// Counts the tiles that attention visits on tensor cores, in one head of a large model. The kernels
// are the compiler's own, with tile_counter.cu in place of their arithmetic.
#include <string.h>

#include "support/numbers.h"
#include "tests/kernel_check/attention_trial.h"
#include "tests/kernel_check/checks.h"

extern const char tile_counter_text[];

#define MAX_WASTE 1.3

#define HEAD_OF_LLAMA(length) {1, 1, 1, length, length, 128, 128}, .causal = true, .bf16 = ~BIT(LSE)

static const Case cases[] = {
    {"documents of 512", HEAD_OF_LLAMA(8192), .document = 512},
    {"documents of 500", HEAD_OF_LLAMA(8192), .document = 500},
    {"a window of 1024", HEAD_OF_LLAMA(8192), .window = 1024},
    {"65536 positions on 8 ranks", HEAD_OF_LLAMA(65536), .striped = true, .ranks = 8},
};

// A block loads tiles of rows x step, and a warp computes tiles of band x step.
typedef struct {
  int rows, band, step, loaded, computed;
} Count;

// By the definition: how many tiles of queries x keys hold a score that is not masked.
static int64_t tiles_needed(const Trial *trial, int queries, int keys) {
  const Case *c = trial->of;
  int64_t needed = 0, next = 0; // the first tile of this row of them that is not yet counted
  for (int at[DIMS] = {0}; at[POSITIONS] < trial->extent[POSITIONS]; at[POSITIONS]++) {
    const int last = trial_position(trial, POSITIONS, at);
    const int64_t first =
        max(c->document ? last - last % c->document : 0, c->window ? last - c->window + 1 : 0);
    next = max(at[POSITIONS] % queries ? next : 0, first / keys);
    needed += last / keys + 1 - next;
    next = last / keys + 1;
  }
  return needed;
}

static bool judge(const Trial *trial, Role result, const char *pass) {
  Count count;
  memcpy(&count, trial->memory + trial->offsets[result], sizeof count);
  const int rows[2] = {count.rows, count.band}, visited[2] = {count.loaded, count.computed};
  double waste[2];
  bool right = true;
  for (int i = 0; i < 2; i++) {
    waste[i] = visited[i] / (double)(result == DK ? tiles_needed(trial, count.step, rows[i])
                                                  : tiles_needed(trial, rows[i], count.step));
    right &= waste[i] >= 1 && waste[i] <= MAX_WASTE;
  }
  // Tiles that are too large would pass that.
  const double scores =
      (double)count.computed * count.band * count.step / (double)tiles_needed(trial, 1, 1);
  right &= scores <= MAX_WASTE;
  printf("%s tiles: %s, %s: loads %.3f and computes %.3f of the tiles needed, %.3f of the scores\n",
         right ? "ok" : "FAILED", trial->of->name, pass, waste[0], waste[1], scores);
  return right;
}

static void fill_segments(Trial *trial) {
  const int length = trial->of->document;
  for (int i = 0; length && i < trial->extent[KEYS]; i++)
    for (Role role = QUERY_SEGMENTS; role <= KEY_SEGMENTS; role++)
      ((int32_t *)(trial->memory + trial->offsets[role]))[i] = i / length;
}

static const char *counting_source(const char *source, bool is_first, Arena *arena) {
  static const char real[] = "tensor_core::", counting[] = "tile_counts::";
  char *text = arena_strdup(arena, source);
  for (char *at = text; (at = strstr(at, real));)
    memcpy(at, counting, sizeof counting - 1);
  return arena_printf(arena, "%s%s", is_first ? tile_counter_text : "", text);
}

bool check_attention_tiles(const Target *target) {
  Arena arena = {0};
  KernelSet set = {0};
  Trial trials[COUNT_OF(cases)];
  int64_t bytes = 0;
  for (int i = 0; i < COUNT_OF(cases); i++) {
    trial_prepare(&trials[i], &cases[i], &set, &arena);
    bytes = max(bytes, trials[i].offsets[ROLES]);
  }
  for (int i = 0; i < set.kernels.count; i++)
    set.kernels.items[i].cuda_source =
        counting_source(set.kernels.items[i].cuda_source, i == 0, &arena);
  Rig *rig = rig_open(target, &set, bytes, 0, &arena);
  bool right = true;
  for (Trial *trial = trials; trial < trials + COUNT_OF(cases); trial++) {
    trial->memory = arena_alloc(&arena, trial->offsets[ROLES]);
    fill_segments(trial);
    trial_launch(trial, rig, &trial->forward, &arena);
    trial_launch(trial, rig, &trial->backward, &arena);
    right &= judge(trial, OUTPUT, "forward");
    right &= judge(trial, DQ, "dq");
    right &= judge(trial, DK, "dk and dv");
    module_free(trial->module);
  }
  rig_close(rig);
  arena_free(&arena);
  return right;
}
