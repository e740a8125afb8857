// The folder of a fine-tuning run, and its record of what each of its files was made from. A
// command makes a file again only if it would make it from something else.
#ifndef MLC_CLI_FINETUNE_RUN_FOLDER_H
#define MLC_CLI_FINETUNE_RUN_FOLDER_H

#include <jansson.h>

#include "cli/commands.h"

typedef struct {
  const char *path;
  json_t *record; // texts by name
  Arena *arena;
} RunFolder;

// Makes the folder if need be. The caller releases `record`. Each function that returns false has
// said why.
bool folder_open(RunFolder *folder, const char *path, Arena *arena);
const char *folder_file(const RunFolder *folder, const char *name);
bool folder_has(const RunFolder *folder, const char *name);
// To NAME-old-N, if it exists.
bool folder_move_aside(const RunFolder *folder, const char *name);
// The file appears whole, or not at all.
bool folder_write(const RunFolder *folder, const char *name, const char *text);

// "" for what was never recorded.
const char *folder_recall(const RunFolder *folder, const char *key);
bool folder_record(RunFolder *folder, const char *key, const char *text);

const char *checksum_of_text(const char *text, Arena *arena);
// "" if it cannot be read.
const char *checksum_of_file(const char *path, Arena *arena);
// A text that changes when the file does, or any file directly in the folder. For a pipe it is new
// each time.
const char *stamp_of(const char *path, Arena *arena);

#endif
