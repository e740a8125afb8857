// manifest.json, which says what a checkpoint is, and the checksums that it holds for the files.
#ifndef MLC_RUNTIME_CHECKPOINT_MANIFEST_H
#define MLC_RUNTIME_CHECKPOINT_MANIFEST_H

#include "runtime/support/files.h"
#include "runtime/support/process_group.h"

#include <jansson.h>

enum { CHECKPOINT_VERSION = 1 };

typedef enum {
  VERDICT_SOUND,
  VERDICT_DAMAGED,   // an earlier checkpoint may take its place
  VERDICT_UNREADABLE // by this trainer, here and now; going back would throw good steps away
} Verdict;

// The CRC-32 of a file is the XOR of a term for each of its pieces. So ranks can sum what they hold
// in any order, and the result does not depend on the layout. Zero-initialised, it has no pieces.
typedef struct {
  uint32_t crc;
  int64_t end; // of the latest piece
} Checksum;

// Pieces come in the order of their offsets.
void checksum_add(Checksum *checksum, int64_t offset, const void *data, int64_t bytes);
uint32_t checksum_term(const Checksum *checksum, int64_t file_bytes);
// All ranks call it. Each reads a share of the file, and gets the CRC-32 of the whole.
uint32_t checksum_file(const ProcessGroup *world, const MappedFile *file);

json_t *manifest_new(int64_t step, json_t *origin, json_t *optional_names);
void manifest_add_file(json_t *manifest, const char *name, int64_t bytes, uint32_t crc);
// Writes and syncs it.
bool manifest_write(const json_t *manifest, const char *folder, Failure *failure);

// All ranks call it, and each reads a share of every file. They get the same verdict, and its cause
// in `why`. The caller releases the manifest, whatever the verdict.
Verdict checkpoint_verify(const ProcessGroup *world, const char *folder, int64_t step,
                          json_t **manifest, Failure *why);

#endif
