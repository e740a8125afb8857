// Places in the source, and the messages that point at them.
//
// A mistake ends the front end's work: `fail` prints it and jumps back to frontend_elaborate.
// Everything on the way lives in an arena, so the jump leaks nothing.
#ifndef MLC_FRONTEND_DIAGNOSTIC_H
#define MLC_FRONTEND_DIAGNOSTIC_H

#include <setjmp.h>
#include <stdbool.h>
#include <stdio.h>

#include "support/arena.h"
#include "support/spelling.h"

typedef enum { SOURCE_MODEL, SOURCE_PRELUDE, SOURCE_DEFINE } SourceKind;

typedef struct {
  SourceKind kind;
  const char *path;
  const char *text;
  int length;
} SourceFile;

// A span on line 0 stands for its file as a whole.
typedef struct {
  const SourceFile *file;
  int offset, length, line;
} Span;

typedef struct Call {
  const struct Call *caller;
  const char *function;
  const char *label;     // in full; NULL where the call has none
  const char *parameter; // what the call optimizes, or NULL
  Span site;
} Call;

typedef struct {
  Arena *arena;
  FILE *stream;
  const Call *call; // the innermost one in progress
  bool define_at_fault;
  jmp_buf escape;
} Diagnostics;

// The message's first line is the error, and each further line a note.
_Noreturn void fail(Diagnostics *diagnostics, Span span, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

// The offset at which its first line begins.
int span_line_start(Span span);
// "file:line"
const char *span_place(Arena *arena, Span span);

// A note to end a message with, or "" where nothing came close.
const char *suggestion_note(Arena *arena, const Spelling *suggestion);

#endif
