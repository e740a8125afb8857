#include "support/arena.h"

#include <sanitizer/asan_interface.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 64 << 10, ALIGNMENT = alignof(max_align_t) };

struct ArenaBlock {
  ArenaBlock *next;
  size_t used, capacity;
  alignas(max_align_t) char data[];
};

static ArenaBlock *add_block(ArenaBlock **link, size_t capacity) {
  ArenaBlock *block = calloc(1, sizeof *block + capacity);
  if (!block) {
    fputs("mlc: error: out of memory\n", stderr);
    exit(1);
  }
  block->capacity = capacity;
  block->next = *link;
  *link = block;
  ASAN_POISON_MEMORY_REGION(block->data, capacity);
  return block;
}

void *arena_alloc(Arena *arena, size_t bytes) {
  // At least one spare byte, so that ASan sees an overrun.
  size_t rounded = (bytes + ALIGNMENT) / ALIGNMENT * ALIGNMENT;
  ArenaBlock *block = arena->blocks;
  if (block && rounded > BLOCK_BYTES / 4)
    block = add_block(&block->next, rounded); // behind the first, which still has room
  else if (!block || block->used + rounded > block->capacity)
    block = add_block(&arena->blocks, rounded > BLOCK_BYTES ? rounded : BLOCK_BYTES);
  char *memory = block->data + block->used;
  block->used += rounded;
  arena->bytes += rounded;
  ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
  return memory;
}

void arena_free(Arena *arena) {
  for (ArenaBlock *block = arena->blocks, *next; block; block = next) {
    next = block->next;
    free(block);
  }
  *arena = (Arena){0};
}

char *arena_strndup(Arena *arena, const char *text, size_t length) {
  return memcpy(arena_alloc(arena, length + 1), text, length);
}

char *arena_strdup(Arena *arena, const char *text) {
  return arena_strndup(arena, text, strlen(text));
}

char *arena_vprintf(Arena *arena, const char *format, va_list arguments) {
  va_list copy;
  va_copy(copy, arguments);
  size_t bytes = (size_t)vsnprintf(NULL, 0, format, copy) + 1;
  va_end(copy);
  char *text = arena_alloc(arena, bytes);
  vsnprintf(text, bytes, format, arguments);
  return text;
}

char *arena_printf(Arena *arena, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char *text = arena_vprintf(arena, format, arguments);
  va_end(arguments);
  return text;
}

void *list_grow(Arena *arena, void *items, int count, int *capacity, size_t item_bytes) {
  *capacity = count ? 2 * count : 4;
  void *larger = arena_alloc(arena, item_bytes * (size_t)*capacity);
  return count ? memcpy(larger, items, item_bytes * (size_t)count) : larger;
}
