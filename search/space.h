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

// A search is for the fastest plan that fits, or for any that does. The second fixes every choice
// that only trades time for memory: the smallest microbatch, full recomputation and the simplest
// schedule. That leaves it the mesh, ZeRO and offload.
typedef enum { GOAL_SPEED, GOAL_MEMORY } Goal;

typedef struct {
  Options asked;
  Pins pins;
  int64_t batch;
  int64_t max_ways[MESH_CHOICES]; // beyond which an axis finds nothing more to split
  Goal goal;
} Space;

OptionsList list_meshes(const Space *space, int gpus, Arena *arena);
// Each of these varies some choices of `base`, simplest first, and keeps the others.
OptionsList list_microbatches(const Space *space, const Options *base, Arena *arena); // and overlap
OptionsList list_memory_savers(const Space *space, const Options *base,
                               Arena *arena); // ZeRO, offload
OptionsList list_schedules(const Space *space, const Options *base, Arena *arena);

// Of the loop over microbatches. In an estimate, a pair stands for one microbatch of twice the
// size.
int count_iterations(const Space *space, const Options *options);
// Whether the compiler would accept that many microbatches.
bool has_few_enough_microbatches(const Space *space, const Options *options);

#endif
