// What the checks of a plan share. They know what tasks mean, and nothing of how a plan is made.
#ifndef MLC_PLAN_CHECKS_H
#define MLC_PLAN_CHECKS_H

#include "plan/plan.h"

typedef struct {
  const Module *module;
  const Storage *storage;
  const NodeList *users;
  const Buffer **buffers; // by the owner's id
  const char **names;     // made when a message first needs one
  Arena arena;
  FILE *errors;
  int stage; // in hand
} Checker;

// Says what is wrong with the stage in hand, and returns false.
bool plan_fault(Checker *checker, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *checked_name(Checker *checker, const Node *node);

// Whether the stage's offsets mean something: sizes that saturated leave them all equal.
bool stage_is_placed(const Module *module, const Stage *stage);

// Checks that the tasks of the stage in hand reach the host's buffers only in ways that they can.
bool check_residence(Checker *checker);

// Simulates the stage in hand on its arena. Its tasks, buffers and timeline must be well formed.
bool check_arena(Checker *checker);

// For a task of several kernels.
bool check_multi_tensor(Checker *checker, const Stage *stage, const Task *task);

#endif
