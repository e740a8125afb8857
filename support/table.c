#include "support/table.h"

#include <string.h>

struct TableEntry {
  const void *key;
  size_t key_bytes;
  uint64_t hash;
  void *value;
};

uint64_t hash_bytes(const void *bytes, size_t count) {
  uint64_t hash = 0xcbf29ce484222325U;
  for (size_t i = 0; i < count; i++)
    hash = (hash ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3U;
  return hash;
}

// The key's entry, or the empty one where it belongs.
static TableEntry *probe(const Table *table, const void *key, size_t key_bytes, uint64_t hash) {
  for (size_t i = hash ^ (hash >> 32);; i++) {
    TableEntry *entry = &table->entries[i & (table->capacity - 1)];
    if (!entry->key || (entry->hash == hash && entry->key_bytes == key_bytes &&
                        memcmp(entry->key, key, key_bytes) == 0))
      return entry;
  }
}

static void grow(Table *table) {
  Table old = *table;
  table->capacity = old.capacity ? 2 * old.capacity : 16;
  table->entries = ARENA_ARRAY(table->arena, TableEntry, table->capacity);
  for (const TableEntry *entry = old.entries; old.capacity--; entry++)
    if (entry->key)
      *probe(table, entry->key, entry->key_bytes, entry->hash) = *entry;
}

void **table_slot(Table *table, const void *key, size_t key_bytes) {
  if (2 * table->count >= table->capacity)
    grow(table);
  uint64_t hash = hash_bytes(key, key_bytes);
  TableEntry *entry = probe(table, key, key_bytes, hash);
  if (!entry->key) {
    *entry = (TableEntry){arena_strndup(table->arena, key, key_bytes), key_bytes, hash, NULL};
    table->count++;
  }
  return &entry->value;
}

void *table_find(const Table *table, const void *key, size_t key_bytes) {
  return table->count ? probe(table, key, key_bytes, hash_bytes(key, key_bytes))->value : NULL;
}

void table_put(Table *table, const char *name, void *value) {
  *table_slot(table, name, strlen(name)) = value;
}

void *table_get(const Table *table, const char *name) {
  return table_find(table, name, strlen(name));
}
