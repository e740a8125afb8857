// What the verifier's files share. A check returns false once it has reported a fault.
#ifndef MLC_IR_VERIFY_CHECKER_H
#define MLC_IR_VERIFY_CHECKER_H

#include <stdio.h>

#include "ir/ir.h"

typedef struct {
  int count;
  const Node *last;
} Uses;

typedef struct {
  const Module *module;
  FILE *errors;
  Arena arena;
  const Node *node;   // the one being checked
  const char **names; // by id, once a message has needed them
  Uses *uses;         // by id
  AxisSet *unequal;   // by id; see node_unequal_axes
} Checker;

// Reports a fault of the current node, and shows its line and its operands'. Returns false.
bool reject(Checker *checker, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *name_of(Checker *checker, const Node *node);

bool check_operation(Checker *checker);
bool check_layout(Checker *checker);

// Regions, stages, kernels and the order of effects: a walk that is shown each node in turn.
typedef struct Walk Walk;
Walk *walk_begin(Checker *checker);
bool check_structure(Walk *walk);
bool walk_end(Walk *walk);

#endif
