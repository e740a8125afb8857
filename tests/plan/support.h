// Fused modules made for planning. They have the dependences of real ones, and no layouts.
#ifndef MLC_TESTS_PLAN_SUPPORT_H
#define MLC_TESTS_PLAN_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "plan/plan.h"

typedef struct {
  int stages, microbatches;
  Schedule schedule;
  int layers;       // on each stage; 1 if 0
  int64_t elements; // of each value; 1024 if 0
  bool relays;      // the stages between the first and the last only pass values on
  int chunks;       // 1 if 0; each has `layers`
} Toy;

// Layer L has the parameter wL, with the 16-bit copy cL and the state mL. Forward it gathers its
// input to gL and makes hL; backward it makes dL and adds to sumL, which the epilogue all-reduces
// to rL. The last stage reports `loss`.
Module *toy_module(Toy toy);
// Any dependences that the IR allows, idle stages and transfers in the epilogue among them.
Module *random_module(uint64_t seed);
int random_below(uint64_t *state, int limit);

// Schedules and places the module, which must pass the checks after each.
Module *planned(Module *module);

// From malloc. What plan_check says is empty if it passes.
char *module_text(const Module *module);
char *check_messages(const Module *module);
void assert_has(const char *text, const char *phase);

Node *find_node(const Module *module, const char *name);
Buffer *find_buffer(const Module *module, const char *name);
// The index of the task of that value.
int find_task(const TaskList *tasks, const char *name);

#endif
