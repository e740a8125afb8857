// Files and folders, with failures that name the path and the cause.
#ifndef MLC_RUNTIME_FILES_H
#define MLC_RUNTIME_FILES_H

#include "runtime/support/failure.h"

#include <stdint.h>
#include <sys/types.h>

typedef struct {
  const unsigned char *bytes; // NULL for an empty file
  int64_t size;
} MappedFile;

// Maps a regular file for reading.
bool file_map(const char *path, MappedFile *file, Failure *failure);
void file_unmap(MappedFile *file);
// Stops the pages read so far from counting as this process's memory. They can be read again.
void file_release_pages(const MappedFile *file);
// The whole file and a NUL, for the caller to free. NULL on failure.
char *file_read(const char *path, size_t *size, Failure *failure);
// False for a file that cannot be read.
bool file_starts_with(const char *path, const char *text);
// Creates or replaces a file.
bool file_write(const char *path, const void *data, size_t bytes, Failure *failure);
// Writes all of `data` to an open file. `path` is for the message.
bool file_write_at(int descriptor, const char *path, int64_t offset, const void *data, size_t bytes,
                   Failure *failure);
// Makes a folder and those above it, unless they exist.
bool folder_make(const char *path, mode_t mode, Failure *failure);
// Whether the folder has an entry of that name, even a link to nothing.
bool folder_holds(const char *folder, const char *name);
// Removes a folder with all that it holds, as far as it can. It follows no link.
void folder_remove(const char *path);
// Returns when what was written to an open file is on the disk. `path` is for the message.
bool file_sync(int descriptor, const char *path, Failure *failure);
// Returns when a file's content, or a folder's names, are on the disk.
bool path_sync(const char *path, Failure *failure);
bool path_is_folder(const char *path);
// Whether both exist, and are one file or folder.
bool paths_are_same(const char *a, const char *b);
bool path_ends_with(const char *path, const char *ending);
// The rest of `text`, or NULL if it does not begin with `prefix`.
const char *after_prefix(const char *text, const char *prefix);

#endif
