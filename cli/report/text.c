// What the report takes from the user: names, paths and the model's text.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/report/sections.h"
#include "cli/summary.h"

enum { LONGEST_CHARACTER = 4, MAX_FILE_BYTES = 1 << 18 };

// 0 if the text does not start with a character in UTF-8.
static size_t character_bytes(const char *text) {
  for (size_t bytes = 1; bytes <= LONGEST_CHARACTER && text[bytes - 1]; bytes++) {
    json_t *valid = json_stringn(text, bytes);
    json_decref(valid);
    if (valid)
      return bytes;
  }
  return 0;
}

json_t *text_json(const char *text) {
  json_t *string = json_string(text);
  if (string)
    return string;
  char *mended = NULL;
  size_t length = 0;
  FILE *out = open_text(&mended, &length);
  while (*text) {
    size_t bytes = character_bytes(text);
    if (bytes)
      fwrite(text, 1, bytes, out);
    else
      fputs("\xef\xbf\xbd", out);
    text += bytes ? bytes : 1;
  }
  fclose(out);
  string = json_string(mended);
  free(mended);
  return string;
}

const char *name_pattern(const char *name, Arena *arena) {
  char *pattern = arena_strdup(arena, name), *end = pattern;
  for (const char *c = name; *c; c++) {
    if (!isdigit((unsigned char)c[0]))
      *end++ = *c;
    else if (!isdigit((unsigned char)c[1]))
      *end++ = '#';
  }
  *end = '\0';
  return pattern;
}

int file_number(Files *files, Source source) {
  if (!source.file)
    return -1;
  for (int i = 0; i < files->paths.count; i++)
    if (strcmp(files->paths.items[i], source.file) == 0)
      return i;
  LIST_PUSH(files->arena, files->paths, arena_strdup(files->arena, source.file));
  return files->paths.count - 1;
}

// NULL for a pipe, which has been read to its end, and for a file that would swamp the page.
static json_t *file_text_json(const char *path, Arena *arena) {
  struct stat status;
  if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > MAX_FILE_BYTES)
    return NULL;
  FILE *file = fopen(path, "r");
  if (!file)
    return NULL;
  char *text = arena_alloc(arena, (size_t)status.st_size + 1);
  bool whole = fread(text, 1, (size_t)status.st_size, file) == (size_t)status.st_size;
  fclose(file);
  return whole ? text_json(text) : NULL;
}

json_t *files_json(const Files *files) {
  json_t *all = json_array();
  for (int i = 0; i < files->paths.count; i++) {
    const char *path = files->paths.items[i];
    json_array_append_new(all, json_pack("{so so?}", "path", text_json(path), "text",
                                         file_text_json(path, files->arena)));
  }
  return all;
}
