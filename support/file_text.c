#include "support/file_text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

// Returns 0 or an error number.
static int copy_text(FILE *file, FILE *copy, size_t limit) {
  struct stat status;
  if (fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) &&
      (size_t)status.st_size > limit)
    return EFBIG;
  char buffer[BUFSIZ];
  for (size_t count; (count = fread(buffer, 1, sizeof buffer, file)); limit -= count) {
    if (count > limit)
      return EFBIG;
    if (fwrite(buffer, 1, count, copy) != count)
      return ENOMEM;
    if (memchr(buffer, 0, count))
      break;
  }
  return ferror(file) ? errno : 0;
}

char *read_file_text(FILE *file, size_t limit, size_t *length) {
  char *text = NULL;
  FILE *copy = open_memstream(&text, length);
  int error = copy ? copy_text(file, copy, limit) : ENOMEM;
  if (copy)
    fclose(copy);
  fclose(file);
  if (text && !error)
    return text;
  free(text);
  errno = error ? error : ENOMEM;
  return NULL;
}

const char *past_byte_order_mark(const char *text) {
  return strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? text + 3 : text;
}

bool is_utf16(const char *text) {
  return strncmp(text, "\xFF\xFE", 2) == 0 || strncmp(text, "\xFE\xFF", 2) == 0;
}

const char *path_stem(const char *path, Arena *arena) {
  const char *slash = strrchr(path, '/');
  const char *name = slash ? slash + 1 : path, *dot = strrchr(name, '.');
  bool has_stem = dot && strspn(name, ".") < (size_t)(dot - name);
  return has_stem ? arena_strndup(arena, name, (size_t)(dot - name)) : name;
}
