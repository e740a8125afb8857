// Writes manifests, and verifies a checkpoint's files against them. A manifest is JSON whose first
// line holds the CRC-32 of all the other lines. Every version will keep that line and the key
// "version", so that damage is never taken for a later format.
#include "runtime/checkpoint/manifest.h"

#include "runtime/checkpoint/folder.h"
#include "runtime/support/files.h"
#include "runtime/support/numbers.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

enum { BYTES_AT_A_TIME = 4 << 20 };

static const char manifest_name[] = "manifest.json";

void checksum_add(Checksum *checksum, int64_t offset, const void *data, int64_t bytes) {
  checksum->crc =
      crc32_combine(checksum->crc, crc32_z(0, data, bytes), offset + bytes - checksum->end);
  checksum->end = offset + bytes;
}

uint32_t checksum_term(const Checksum *checksum, int64_t file_bytes) {
  return crc32_combine(checksum->crc, 0, file_bytes - checksum->end);
}

json_t *manifest_new(int64_t step, json_t *origin, json_t *optional_names) {
  return json_pack("{s:i, s:I, s:{}, s:O, s:O}", "version", CHECKPOINT_VERSION, "step",
                   (json_int_t)step, "files", "optional", optional_names, "origin", origin);
}

void manifest_add_file(json_t *manifest, const char *name, int64_t bytes, uint32_t crc) {
  json_object_set_new(
      json_object_get(manifest, "files"), name,
      json_pack("{s:I, s:I}", "bytes", (json_int_t)bytes, "crc32", (json_int_t)crc));
}

static char *first_line(const char *rest, size_t bytes) {
  return allocate_text("{ \"crc32\": %lu,\n", crc32_z(0, (const Bytef *)rest, bytes));
}

bool manifest_write(const json_t *manifest, const char *folder, Failure *failure) {
  size_t size = json_dumpb(manifest, NULL, 0, JSON_INDENT(2));
  char *body = allocate_zeroed(size + 2, 1);
  json_dumpb(manifest, body, size, JSON_INDENT(2));
  body[size] = '\n';
  const char *rest = body + strlen("{\n");
  char *line = first_line(rest, strlen(rest)), *text = allocate_text("%s%s", line, rest);
  Path path = path_in(folder, manifest_name);
  bool ok = file_write(path.text, text, strlen(text), failure) && path_sync(path.text, failure);
  free(text);
  free(line);
  free(body);
  return ok;
}

static Verdict map_file(const char *path, MappedFile *file, Failure *why) {
  if (file_map(path, file, why))
    return VERDICT_SOUND;
  bool is_gone = access(path, F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR);
  return is_gone ? VERDICT_DAMAGED : VERDICT_UNREADABLE;
}

static json_t *parse_if_sound(const MappedFile *file) {
  const char *text = (const char *)file->bytes;
  const char *end = text ? memchr(text, '\n', file->size) : NULL;
  if (!end)
    return NULL;
  size_t length = end + 1 - text;
  char *line = first_line(end + 1, file->size - length);
  bool is_sound = strlen(line) == length && memcmp(line, text, length) == 0;
  free(line);
  return is_sound ? json_loadb(text, file->size, JSON_REJECT_DUPLICATES, NULL) : NULL;
}

static bool has_every_key(json_t *manifest, int64_t step) {
  json_t *files = json_object_get(manifest, "files"), *entry = NULL;
  const char *name = NULL;
  json_object_foreach(files, name, entry) {
    json_int_t bytes = 0, crc = 0;
    if (strchr(name, '/') || json_unpack(entry, "{s:I, s:I}", "bytes", &bytes, "crc32", &crc) != 0)
      return false;
  }
  return json_object_size(files) && json_integer_value(json_object_get(manifest, "step")) == step &&
         json_is_array(json_object_get(manifest, "optional")) &&
         json_is_object(json_object_get(manifest, "origin"));
}

static Verdict read_manifest(const char *folder, int64_t step, json_t **manifest, Failure *why) {
  Path path = path_in(folder, manifest_name);
  MappedFile file;
  Verdict verdict = map_file(path.text, &file, why);
  if (verdict != VERDICT_SOUND)
    return verdict;
  *manifest = parse_if_sound(&file);
  file_unmap(&file);
  json_int_t version = json_integer_value(json_object_get(*manifest, "version"));
  if (version > CHECKPOINT_VERSION) {
    failure_set(why,
                "%s has format version %lld, and this trainer reads up to version %d; compile it "
                "with a later mlc",
                path.text, version, CHECKPOINT_VERSION);
    return VERDICT_UNREADABLE;
  }
  if (!*manifest)
    failure_set(why, "%s does not match its checksum", path.text);
  else if (version < 1 || !has_every_key(*manifest, step))
    failure_set(why, "%s is not the manifest of a checkpoint of step %" PRId64, path.text, step);
  return has_failed(why) ? VERDICT_DAMAGED : VERDICT_SOUND;
}

// Rank 0's verdict counts. Where only other ranks fail, they do not see the same folder.
static Verdict agree(const ProcessGroup *world, Verdict verdict, Failure *why) {
  process_group_broadcast(world, &verdict, sizeof verdict);
  if (verdict == VERDICT_SOUND && has_failed(why)) {
    Failure cause = *why;
    *why = (Failure){0};
    failure_set(why, "rank %d: %s; all ranks must see the run's folder", world->rank,
                cause.message);
  }
  return !ranks_agree(world, why) && verdict == VERDICT_SOUND ? VERDICT_UNREADABLE : verdict;
}

uint32_t checksum_file(const ProcessGroup *world, const MappedFile *file) {
  int64_t share = divide_up(file->size, world->size);
  int64_t end = min(share * (world->rank + 1), file->size);
  Checksum checksum = {0};
  for (int64_t at = share * world->rank; at < end; at += BYTES_AT_A_TIME) {
    checksum_add(&checksum, at, file->bytes + at, min(BYTES_AT_A_TIME, end - at));
    file_release_pages(file);
  }
  uint32_t crc = 0, mine = checksum_term(&checksum, file->size);
  uint32_t *terms = process_group_gather(world, &mine, sizeof mine);
  for (int i = 0; terms && i < world->size; i++)
    crc ^= terms[i];
  free(terms);
  process_group_broadcast(world, &crc, sizeof crc);
  return crc;
}

static Verdict verify_file(const ProcessGroup *world, const char *path, const json_t *entry,
                           Failure *why) {
  int64_t bytes = json_integer_value(json_object_get(entry, "bytes"));
  MappedFile file;
  Verdict verdict = map_file(path, &file, why);
  if (verdict == VERDICT_SOUND && file.size != bytes) {
    failure_set(why, "%s has %" PRId64 " bytes, and was written with %" PRId64, path, file.size,
                bytes);
    verdict = VERDICT_DAMAGED;
  }
  verdict = agree(world, verdict, why);
  if (verdict == VERDICT_SOUND &&
      checksum_file(world, &file) != json_integer_value(json_object_get(entry, "crc32"))) {
    failure_set(why, "%s does not match its checksum", path);
    verdict = VERDICT_DAMAGED;
  }
  file_unmap(&file);
  return verdict;
}

Verdict checkpoint_verify(const ProcessGroup *world, const char *folder, int64_t step,
                          json_t **manifest, Failure *why) {
  *manifest = NULL;
  Verdict verdict = agree(world, read_manifest(folder, step, manifest, why), why);
  json_t *files = json_object_get(*manifest, "files"), *entry = NULL;
  const char *name = NULL;
  json_object_foreach(files, name, entry) {
    if (verdict == VERDICT_SOUND)
      verdict = verify_file(world, path_in(folder, name).text, entry, why);
  }
  return verdict;
}
