// Warns of options that have no effect, such as --chunks without --pp.
#include "cli/idle_options.h"

#include <inttypes.h>
#include <string.h>

#include "support/numbers.h"

static bool any_tensor_has(const Module *model, const Dim *dim) {
  for (int i = 0; i < model->nodes.count; i++)
    if (node_has(model->nodes.items[i], dim))
      return true;
  return false;
}

static void warn_of_list(const Module *model, const char *axis, const char *list, int ways,
                         FILE *out) {
  if (ways == 1) {
    fprintf(out, "mlc: warning: --shard %s=%s has no effect without a --%s of 2 or more\n", axis,
            list, axis);
    return;
  }
  Arena scratch = {0};
  for (char *rest = arena_strdup(&scratch, list); rest;) {
    const char *name = strsep(&rest, ",");
    if (!any_tensor_has(model, module_find_dim(model, name)))
      fprintf(out, "mlc: warning: --shard names '%s', which no tensor has\n", name);
  }
  arena_free(&scratch);
}

static void warn_of_pipeline(const CommandLine *line, FILE *out) {
  const Options *given = &line->options;
  if (is_pinned(line->pins, CHOICE_CHUNKS) && given->chunks > 1)
    fprintf(out, "mlc: warning: --chunks %d has no effect without a --pp of 2 or more\n",
            given->chunks);
  if (given->schedule == SCHEDULE_INTERLEAVED || given->schedule == SCHEDULE_ZERO_BUBBLE)
    fprintf(out, "mlc: warning: --schedule %s has no effect without a --pp of 2 or more\n",
            schedule_names[given->schedule]);
}

void warn_of_idle_options(const CommandLine *line, const Module *model, FILE *out) {
  const Options *given = &line->options, *options = &model->options;
  if (line->ir_path && (line->gpus || line->pins)) {
    fputs("mlc: warning: --ir takes the layout from the dump, and not from the options\n", out);
    return;
  }
  const int ways[SHARD_COUNT] = {
      [SHARD_TP] = options->tp, [SHARD_CP] = options->cp, [SHARD_EP] = options->ep};
  for (ShardList list = 0; list < SHARD_COUNT; list++)
    if (given->shard[list])
      warn_of_list(model, shard_names[list], given->shard[list], ways[list], out);
  if (options->pp == 1)
    warn_of_pipeline(line, out);
  if (is_pinned(line->pins, CHOICE_ZERO) && given->zero && data_ranks(options) * options->cp == 1)
    fprintf(out,
            "mlc: warning: --zero %d has no effect without a --dp, --ep or --cp of 2 or more\n",
            given->zero);
  int64_t examples = divide_up(model->batch->size, data_ranks(options));
  if (given->microbatch > examples)
    fprintf(out,
            "mlc: warning: --microbatch %" PRId64 " becomes %" PRId64
            ", which is all that a rank has of a batch of %" PRId64 "\n",
            given->microbatch, examples, model->batch->size);
}
