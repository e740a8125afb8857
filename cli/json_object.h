// JSON files that people write, or save from an editor.
#ifndef MLC_CLI_JSON_OBJECT_H
#define MLC_CLI_JSON_OBJECT_H

#include <jansson.h>
#include <stdio.h>

// Reads an object under jansson's `flags`, past any byte-order mark, and closes the file. NULL
// after complaining.
json_t *read_json_object(FILE *file, const char *path, size_t flags);

#endif
