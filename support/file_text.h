// Reads the files that people give to mlc: models, dumps and JSON. Each may be a pipe.
#ifndef MLC_SUPPORT_FILE_TEXT_H
#define MLC_SUPPORT_FILE_TEXT_H

#include <stdbool.h>
#include <stdio.h>

#include "support/arena.h"

// Reads and closes the file. The caller frees the text. NULL sets errno, to EFBIG if there are more
// than `limit` bytes. Reading stops soon after a NUL byte, which leaves strlen less than `length`.
char *read_file_text(FILE *file, size_t limit, size_t *length);

const char *past_byte_order_mark(const char *text);
// Whether it starts with the byte-order mark of UTF-16, as what PowerShell's `>` writes does.
bool is_utf16(const char *text);
// A file's name without its folder and its extension.
const char *path_stem(const char *path, Arena *arena);

#endif
