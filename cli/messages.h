// The text that every command writes for people.
#ifndef MLC_CLI_MESSAGES_H
#define MLC_CLI_MESSAGES_H

#include <stdbool.h>
#include <stdio.h>

#include "support/arena.h"

// Prints "mlc: error: ..." on standard error, and returns false.
bool complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
// "; did you mean 'NAME'?" for a name that is close to the word, or else "".
const char *suggestion(const char *word, const char *const *names, int count, Arena *arena);
// "a, b or c".
const char *joined(const char *const *names, int count, Arena *arena);
// open_memstream, which ends the process if that fails.
FILE *open_text(char **text, size_t *length);
// As one word for a POSIX shell.
void print_shell_word(const char *word, FILE *out);

#endif
