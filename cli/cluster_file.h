// A cluster as JSON: an object with `name` and the fields of ir/cluster.h. With `base`, the name
// of a preset, it needs only the fields that differ.
#ifndef MLC_CLI_CLUSTER_FILE_H
#define MLC_CLI_CLUSTER_FILE_H

#include <stdio.h>

#include "ir/cluster.h"
#include "support/arena.h"

// Whether --cluster takes this word for a path, and not for a misspelt preset.
bool names_cluster_file(const char *word);
// False after complaining of every field that is wrong.
bool cluster_read(const char *path, Cluster *cluster);
void cluster_print_json(const Cluster *cluster, FILE *out);
const char **cluster_preset_names(Arena *arena);

#endif
