// A rank's notes on itself, and how they are read together with its device's marks.
#include "runtime/support/whereabouts.h"

void whereabouts_enter(Whereabouts *whereabouts, Activity activity, int64_t step) {
  if (!whereabouts)
    return;
  pthread_mutex_lock(&whereabouts->lock);
  whereabouts->host.activity = activity;
  whereabouts->host.step = step;
  pthread_mutex_unlock(&whereabouts->lock);
}

void whereabouts_wait(Whereabouts *whereabouts, int wait) {
  if (!whereabouts)
    return;
  pthread_mutex_lock(&whereabouts->lock);
  whereabouts->host.wait = wait;
  whereabouts->host.moves++;
  pthread_mutex_unlock(&whereabouts->lock);
}

void whereabouts_go_on(Whereabouts *whereabouts) {
  whereabouts_wait(whereabouts, WAIT_NONE);
}

void whereabouts_follow(Whereabouts *whereabouts, const volatile uint32_t *marks, int task_count) {
  if (!whereabouts)
    return;
  pthread_mutex_lock(&whereabouts->lock);
  whereabouts->marks = marks;
  whereabouts->task_count = task_count;
  pthread_mutex_unlock(&whereabouts->lock);
}

uint32_t whereabouts_mark(int task, int task_count, uint64_t serial) {
  return 1 + task + (uint32_t)(serial % (UINT32_MAX / task_count)) * task_count;
}

Sighting whereabouts_look(Whereabouts *whereabouts) {
  pthread_mutex_lock(&whereabouts->lock);
  Sighting sighting = whereabouts->host;
  for (int stream = 0; whereabouts->marks && stream < MLC_STREAMS; stream++) {
    uint32_t mark = whereabouts->marks[stream];
    sighting.moves += (uint64_t)mark << 32;
    if (mark && sighting.wait == WAIT_NONE)
      sighting.wait = (int32_t)((mark - 1) % whereabouts->task_count);
  }
  pthread_mutex_unlock(&whereabouts->lock);
  return sighting;
}
