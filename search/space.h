// The options that the search goes through, under the pins.
#ifndef MLC_SEARCH_SPACE_H
#define MLC_SEARCH_SPACE_H

#include "search/search.h"

int *axis_ways(Options *options, Choice axis);
// SHARD_COUNT for an axis with no list of dimensions.
ShardList axis_list(Choice axis);
// Whether another pin means nothing unless this axis has several ranks.
bool axis_is_needed(const Options *options, Pins pins, Choice axis);

enum { MAX_CHUNKS_TRIED = 8 };

typedef LIST(Options) OptionsList;

typedef struct {
  Options asked;
  Pins pins;
  int64_t batch;
  int64_t max_ways[MESH_CHOICES]; // beyond which an axis finds nothing more to split
} Space;

// Each varies some choices of `base`, and keeps the others.
OptionsList list_meshes(const Space *space, int gpus, Arena *arena);
OptionsList list_zero_and_offload(const Space *space, const Options *base, Arena *arena);
OptionsList list_schedules(const Space *space, const Options *base, Arena *arena);

typedef LIST(int64_t) SizeList;
// Rising.
SizeList list_microbatches(const Space *space, const Options *base, Arena *arena);
// With pairs and without, for a setting that has its microbatch.
OptionsList list_overlaps(const Space *space, const Options *base, Arena *arena);

// Of each loop. In an estimate, a pair stands for one microbatch of twice the size.
int count_iterations(const Space *space, const Options *options);
// Whether the compiler would accept that many microbatches.
bool has_few_enough_microbatches(const Space *space, const Options *options);

#endif
