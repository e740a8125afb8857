// A play is what all stages do between two times at which their streams are idle.
#ifndef MLC_RUNTIME_STEP_PLAYS_H
#define MLC_RUNTIME_STEP_PLAYS_H

#include "runtime/mlc_program.h"

// A step's play has a bit for each kind of turn that is due besides its own.
typedef int Play;
enum { PLAY_FILL = 1, PLAY_AHEAD = 2, PLAY_INIT = 4, PLAY_EVALUATION, PLAYS };

typedef struct {
  const MlcTurn *first, *end;
} Turns;

// With those that are not due.
static inline Turns turns_of(const MlcStage *stage, Play play) {
  if (play == PLAY_INIT)
    return (Turns){&stage->init, &stage->init + 1};
  if (play == PLAY_EVALUATION)
    return (Turns){stage->evaluation_turns, stage->evaluation_turns + stage->evaluation_turn_count};
  return (Turns){stage->turns, stage->turns + stage->turn_count};
}

static inline bool turn_is_due(const MlcTurn *turn, Play play) {
  return play >= PLAY_INIT || turn->timing == MLC_TURN_OWN ||
         play & (turn->timing == MLC_TURN_FILL ? PLAY_FILL : PLAY_AHEAD);
}

static inline bool task_is_due(const MlcProgram *program, const MlcTurn *turn,
                               const MlcTask *task) {
  return (!task->first_microbatch_only || turn->microbatch == 0) &&
         (!task->last_microbatch_only ||
          turn->microbatch == program->axis_size[MLC_AXIS_MICRO] - 1);
}

static inline bool task_is_transfer(const MlcTask *task) {
  return task->kind == MLC_TASK_SEND || task->kind == MLC_TASK_RECEIVE;
}

#endif
