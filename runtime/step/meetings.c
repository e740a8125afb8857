// A plan is free of deadlock if each transfer of a run progresses by itself. A back end may instead
// take them in an order of its own, and a run may hold a send together with the answer to it. So
// the stages are played against each other here. Each comes to its next run, and all the transfers
// that then have a partner are one meeting, in which none depends on another.
#include "runtime/step/meetings.h"

#include "runtime/support/failure.h"

#include <stdlib.h>

typedef struct {
  int peer, meeting; // the latter from 1; 0 until it has met its partner
  bool is_send, opens_run;
} Posting;

typedef struct {
  Posting *postings;
  int count;
  int first, end; // the run in hand, without those at its start that have met
} Player;

// Counts the transfers, and lists them too if there is room.
static int list_postings(const MlcProgram *program, const MlcStage *stage, Play play,
                         Posting *postings) {
  const Turns turns = turns_of(stage, play);
  int count = 0;
  bool after_work = true;
  for (const MlcTurn *turn = turns.first; turn < turns.end; turn++) {
    for (int i = 0; i < turn->task_count && turn_is_due(turn, play); i++) {
      const MlcTask *task = &stage->tasks[turn->first_task + i];
      if (!task_is_due(program, turn, task))
        continue;
      if (postings && task_is_transfer(task))
        postings[count] = (Posting){task->index, 0, task->kind == MLC_TASK_SEND, after_work};
      count += task_is_transfer(task);
      after_work = !task_is_transfer(task);
    }
  }
  return count;
}

static void advance(Player *player) {
  while (player->first < player->end && player->postings[player->first].meeting)
    player->first++;
  while (player->end < player->count &&
         (player->end == player->first || !player->postings[player->end].opens_run))
    player->end++;
}

static Posting *waiting_receive(const Player *receiver, int sender) {
  for (int i = receiver->first; i < receiver->end; i++) {
    Posting *posting = &receiver->postings[i];
    if (!posting->meeting && !posting->is_send && posting->peer == sender)
      return posting;
  }
  return NULL;
}

// Returns whether anything met.
static bool hold_meeting(Player *players, int stage_count, int meeting) {
  bool met = false;
  for (int stage = 0; stage < stage_count; stage++)
    advance(&players[stage]);
  for (int stage = 0; stage < stage_count; stage++) {
    for (int i = players[stage].first; i < players[stage].end; i++) {
      Posting *send = &players[stage].postings[i];
      Posting *receive =
          send->is_send && !send->meeting ? waiting_receive(&players[send->peer], stage) : NULL;
      if (receive) {
        send->meeting = receive->meeting = meeting;
        met = true;
      }
    }
  }
  return met;
}

int *meetings_find(const MlcProgram *program, int stage, Play play) {
  Player *players = allocate_zeroed(program->stage_count, sizeof *players);
  for (int i = 0; i < program->stage_count; i++) {
    players[i].count = list_postings(program, &program->stages[i], play, NULL);
    players[i].postings = allocate_zeroed(players[i].count, sizeof(Posting));
    list_postings(program, &program->stages[i], play, players[i].postings);
  }
  for (int meeting = 1; hold_meeting(players, program->stage_count, meeting);)
    meeting++;
  int *meetings = allocate_zeroed(players[stage].count, sizeof *meetings);
  for (int i = 0; i < players[stage].count; i++)
    meetings[i] = players[stage].postings[i].meeting;
  for (int i = 0; i < program->stage_count; i++)
    free(players[i].postings);
  free(players);
  return meetings;
}
