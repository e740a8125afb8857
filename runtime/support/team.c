// All that rank 0 sends or receives here grows with the number of ranks, and not with its square.
#include "runtime/support/team.h"

#include "runtime/support/host.h"

#include <stdlib.h>
#include <string.h>

// Only rank 0's result counts, unless the team gathers for all.
static void *gather(const Team *team, const void *mine, size_t bytes) {
  void *all = allocate_zeroed(team->rank == 0 || team->all_gather ? team->size : 0, bytes);
  if (team->size == 1)
    memcpy(all, mine, bytes);
  else
    (team->all_gather ? team->all_gather : team->gather)(team, mine, all, bytes);
  return all;
}

void *team_gather(const Team *team, const void *mine, size_t bytes) {
  void *all = gather(team, mine, bytes);
  if (team->rank == 0)
    return all;
  free(all);
  return NULL;
}

void team_broadcast(const Team *team, void *data, size_t bytes) {
  if (team->broadcast) {
    team->broadcast(team, data, bytes);
    return;
  }
  void *all = gather(team, data, bytes);
  memcpy(data, all, bytes);
  free(all);
}

void team_merge(const Team *team, void *data, size_t bytes) {
  unsigned char *all = gather(team, data, bytes), *merged = data;
  for (int rank = 0; (team->rank == 0 || team->all_gather) && rank < team->size; rank++)
    for (size_t i = 0; i < bytes; i++)
      merged[i] |= all[rank * bytes + i];
  free(all);
  if (team->broadcast)
    team->broadcast(team, data, bytes);
}

bool team_any(const Team *team, bool holds) {
  team_merge(team, &holds, sizeof holds);
  return holds;
}

void team_barrier(const Team *team) {
  team_any(team, false);
}

typedef struct {
  Failure failure;
  HostName machine;
} Complaint;

// On a cluster, what rank 0 does not share is often the fault of one machine.
static void adopt_first(const Team *team, const Complaint *complaints, Failure *failure) {
  int first = 0;
  while (!has_failed(&complaints[first].failure))
    first++;
  if (team->local_size < team->size)
    failure_set(failure, "rank %d on %s: %s", first, complaints[first].machine.text,
                complaints[first].failure.message);
  else
    *failure = complaints[first].failure;
}

bool ranks_agree(const Team *team, Failure *failure) {
  if (!team_any(team, has_failed(failure)))
    return true;
  Complaint mine = {*failure, host_name()}, *all = team_gather(team, &mine, sizeof mine);
  if (all && !has_failed(failure))
    adopt_first(team, all, failure);
  free(all);
  team_broadcast(team, failure, sizeof *failure);
  return false;
}
