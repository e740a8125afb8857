// Memory that is freed all at once, and the growing lists that live in it.
// Running out of memory ends the process with a message, so no caller checks for NULL.
#ifndef MLC_SUPPORT_ARENA_H
#define MLC_SUPPORT_ARENA_H

#include <stdarg.h>
#include <stddef.h>

typedef struct ArenaBlock ArenaBlock;

// Zero-initialised, an arena is empty and ready.
typedef struct {
  ArenaBlock *blocks;
  size_t bytes; // handed out so far
} Arena;

// Returns zeroed memory.
void *arena_alloc(Arena *arena, size_t bytes) __attribute__((returns_nonnull));
void arena_free(Arena *arena);
char *arena_strdup(Arena *arena, const char *text);
char *arena_strndup(Arena *arena, const char *text, size_t length);
char *arena_printf(Arena *arena, const char *format, ...) __attribute__((format(printf, 2, 3)));
char *arena_vprintf(Arena *arena, const char *format, va_list arguments);

#define ARENA_NEW(arena, type) ((type *)arena_alloc(arena, sizeof(type)))
#define ARENA_ARRAY(arena, type, count) ((type *)arena_alloc(arena, sizeof(type) * (size_t)(count)))

#define LIST(type)                                                                                 \
  struct {                                                                                         \
    type *items; /* NOLINT(bugprone-macro-parentheses): a type */                                  \
    int count, capacity;                                                                           \
  }

// Returns a larger copy of `items`, which is full.
void *list_grow(Arena *arena, void *items, int count, int *capacity, size_t item_bytes)
    __attribute__((returns_nonnull));

#define LIST_PUSH(arena, list, ...)                                                                \
  do {                                                                                             \
    if ((list).count >= (list).capacity)                                                           \
      (list).items =                                                                               \
          list_grow(arena, (list).items, (list).count, &(list).capacity, sizeof *(list).items);    \
    (list).items[(list).count] = (__VA_ARGS__);                                                    \
    (list).count++;                                                                                \
  } while (0)

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

#endif
