// Reads and writes files of JSON, with failures that name the path and the cause.
#ifndef MLC_RUNTIME_WEIGHTS_JSON_FILE_H
#define MLC_RUNTIME_WEIGHTS_JSON_FILE_H

#include "runtime/support/failure.h"

#include <jansson.h>

// The object that the file holds, for the caller to release. NULL on failure.
json_t *json_file_read(const char *path, Failure *failure);
json_t *json_file_read_in(const char *folder, const char *name, Failure *failure);
// These return when the file is on the disk.
bool json_file_write(const char *folder, const char *name, const json_t *json, Failure *failure);
bool text_file_write(const char *folder, const char *name, const char *text, Failure *failure);

#endif
