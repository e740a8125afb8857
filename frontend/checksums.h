// Tells whether a function, or one that it calls, has been edited since its checksum was taken.
// Only tokens count, so comments and white space may change. Released model files hold these
// checksums, so the way of taking them must stay.
#ifndef MLC_FRONTEND_CHECKSUMS_H
#define MLC_FRONTEND_CHECKSUMS_H

#include "frontend/program.h"

// Of the model's own functions that `root` reaches, itself included, with spaces between. A
// function with an `export` statement is passed over, since it says itself what its change means
// for a file.
const char *function_checksums(Diagnostics *diagnostics, Program *program, const char *root);
// The name of the first of those functions whose checksum is not in the list, or "".
const char *first_edited_function(Diagnostics *diagnostics, Program *program, const char *root,
                                  const char *checksums);

#endif
