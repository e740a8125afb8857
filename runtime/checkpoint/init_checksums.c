// The CRC-32 of each --init's files. Every byte counts, since fine-tuning may change as little as
// one row of one tensor. The texts are part of the checkpoint format.
#include "runtime/checkpoint/init_checksums.h"

#include "runtime/checkpoint/manifest.h"
#include "runtime/weights/weight_files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <zlib.h>

typedef struct {
  int64_t bytes;
  unsigned long crc;
} Sum;

static bool add_weights(const ProcessGroup *world, const char *path, Sum *sum) {
  WeightFiles weights;
  bool ok = !process_group_any(world, !weight_files_open(&weights, path, &(Failure){0}));
  int count = weights.count;
  process_group_broadcast(world, &count, sizeof count);
  ok = ok && !process_group_any(world, count != weights.count);
  for (int i = 0; ok && i < count; i++) {
    const MappedFile *file = &weights.files[i].file;
    sum->crc = crc32_combine(sum->crc, checksum_file(world, file), file->size);
    sum->bytes += file->size;
  }
  weight_files_close(&weights);
  return ok;
}

json_t *init_checksums(const Rank *rank) {
  const TrainerOptions *options = &rank->job->options;
  json_t *section = json_object();
  for (int i = 0; i < options->init_count; i++) {
    Sum sum = {0};
    const char *prefix = options->inits[i].prefix;
    char *name = allocate_text("--init %d", i + 1);
    if (add_weights(rank->world, options->inits[i].path, &sum))
      json_object_set_new(section, name,
                          json_sprintf("%s%s%" PRId64 " bytes of weights with checksum %08lx",
                                       prefix, *prefix ? "=" : "", sum.bytes, sum.crc));
    free(name);
  }
  return section;
}
