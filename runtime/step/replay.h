// Which steps a back end captures once as a graph and then replays, as with CUDA graphs.
#ifndef MLC_RUNTIME_STEP_REPLAY_H
#define MLC_RUNTIME_STEP_REPLAY_H

#include "runtime/rank.h"

// All ranks come to the same decisions, since a captured collective only matches captured ones.
typedef struct {
  int period;          // steps that lie this far apart share a graph; 0 where there are none
  int64_t inbox_bytes; // for all that a step loads
  char *inbox;
  bool is_recorded[MAX_GRAPHS];
} Replay;

// All ranks call it together.
Replay replay_plan(const Rank *rank);
// Ends the capture, and gives up on all graphs if it has failed on any rank.
void replay_keep(Replay *replay, const Rank *rank, int number, Failure *cause);

// The bytes that a task brings from the trainer, and the room that they take in the inbox.
int64_t load_bytes(const MlcProgram *program, const MlcTask *task);
int64_t inbox_room(int64_t bytes);

#endif
