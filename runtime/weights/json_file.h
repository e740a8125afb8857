// Reads a file of JSON, with failures that name the path and the cause.
#ifndef MLC_RUNTIME_WEIGHTS_JSON_FILE_H
#define MLC_RUNTIME_WEIGHTS_JSON_FILE_H

#include "runtime/support/failure.h"

#include <jansson.h>

// The object that the file holds, for the caller to release. NULL on failure.
json_t *json_file_read(const char *path, Failure *failure);

#endif
