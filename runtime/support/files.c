// Files and folders, with failures that name the path and the cause.
#include "runtime/support/files.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// A mapping ends with a whole page, where ASan would not otherwise see an overrun.
static size_t rest_of_page(const MappedFile *file) {
  size_t page = sysconf(_SC_PAGESIZE);
  return (page - file->size % page) % page;
}

static bool map_descriptor(int descriptor, const char *path, MappedFile *file, Failure *failure) {
  struct stat status;
  if (fstat(descriptor, &status) != 0)
    return FAIL(failure, "cannot read %s: %s", path, strerror(errno));
  if (!S_ISREG(status.st_mode))
    return FAIL(failure, "%s is %s; name a regular file", path,
                S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
  if (status.st_size == 0)
    return true;
  void *bytes = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (bytes == MAP_FAILED)
    return FAIL(failure, "cannot map %s: %s", path, strerror(errno));
  *file = (MappedFile){bytes, status.st_size};
  ASAN_POISON_MEMORY_REGION(file->bytes + file->size, rest_of_page(file));
  return true;
}

bool file_map(const char *path, MappedFile *file, Failure *failure) {
  *file = (MappedFile){0};
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0)
    return FAIL(failure, "cannot open %s: %s", path, strerror(errno));
  bool ok = map_descriptor(descriptor, path, file, failure);
  close(descriptor);
  return ok;
}

void file_unmap(MappedFile *file) {
  if (file->bytes) {
    ASAN_UNPOISON_MEMORY_REGION(file->bytes + file->size, rest_of_page(file));
    munmap((void *)file->bytes, file->size);
  }
  *file = (MappedFile){0};
}

void file_release_pages(const MappedFile *file) {
  madvise((void *)file->bytes, file->size, MADV_DONTNEED);
}

char *file_read(const char *path, size_t *size, Failure *failure) {
  MappedFile file;
  if (!file_map(path, &file, failure))
    return NULL;
  char *text = allocate_zeroed(file.size + 1, 1);
  if (file.bytes)
    memcpy(text, file.bytes, file.size);
  *size = file.size;
  file_unmap(&file);
  return text;
}

bool file_starts_with(const char *path, const char *text) {
  MappedFile file;
  size_t length = strlen(text);
  bool starts = file_map(path, &file, &(Failure){0}) && file.bytes && (size_t)file.size >= length &&
                memcmp(file.bytes, text, length) == 0;
  file_unmap(&file);
  return starts;
}

bool file_write_at(int descriptor, const char *path, int64_t offset, const void *data, size_t bytes,
                   Failure *failure) {
  for (size_t done = 0; done < bytes;) {
    ssize_t count =
        pwrite(descriptor, (const char *)data + done, bytes - done, offset + (int64_t)done);
    if (count >= 0)
      done += count;
    else if (errno != EINTR)
      return FAIL(failure, "cannot write %s: %s", path, strerror(errno));
  }
  return true;
}

bool file_write(const char *path, const void *data, size_t bytes, Failure *failure) {
  int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0)
    return FAIL(failure, "cannot create %s: %s", path, strerror(errno));
  bool ok = file_write_at(descriptor, path, 0, data, bytes, failure);
  if (close(descriptor) != 0)
    return FAIL(failure, "cannot write %s: %s", path, strerror(errno));
  return ok;
}

bool folder_make(const char *path, mode_t mode, Failure *failure) {
  char *parent = allocate_text("%s", path);
  // Whatever stops a parent from being made also stops the folder itself, which reports it.
  for (char *slash = strchr(parent, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(parent, mode);
    *slash = '/';
  }
  free(parent);
  if (mkdir(path, mode) != 0 && errno != EEXIST)
    return FAIL(failure, "cannot make the folder %s: %s", path, strerror(errno));
  if (!path_is_folder(path))
    return FAIL(failure, "cannot make the folder %s: a file has that name", path);
  return true;
}

bool folder_holds(const char *folder, const char *name) {
  char *path = allocate_text("%s/%s", folder, name);
  struct stat status;
  bool exists = lstat(path, &status) == 0;
  free(path);
  return exists;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
  (void)status, (void)type, (void)walk;
  remove(path);
  return 0;
}

void folder_remove(const char *path) {
  nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

// EINVAL is a file system that has nothing to sync.
bool file_sync(int descriptor, const char *path, Failure *failure) {
  return fsync(descriptor) == 0 || errno == EINVAL ||
         FAIL(failure, "cannot write %s: %s", path, strerror(errno));
}

bool path_sync(const char *path, Failure *failure) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0)
    return FAIL(failure, "cannot write %s: %s", path, strerror(errno));
  bool ok = file_sync(descriptor, path, failure);
  close(descriptor);
  return ok;
}

bool path_is_folder(const char *path) {
  struct stat status;
  return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool paths_are_same(const char *a, const char *b) {
  struct stat first, second;
  return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

bool path_ends_with(const char *path, const char *ending) {
  size_t length = strlen(path), ending_length = strlen(ending);
  return length >= ending_length && strcmp(path + length - ending_length, ending) == 0;
}

const char *after_prefix(const char *text, const char *prefix) {
  size_t length = strlen(prefix);
  return strncmp(text, prefix, length) == 0 ? text + length : NULL;
}
