// What `mlc compile` says about a plan: plan.json for programs, and a summary for people.
#ifndef MLC_CLI_SUMMARY_H
#define MLC_CLI_SUMMARY_H

#include <jansson.h>
#include <stdio.h>

#include "cost/estimate.h"

typedef struct {
  const Module *module; // placed
  int ranks;
  int64_t parameters; // one that two stages hold counts once
  MemoryUse memory;
  StepTime time;
} Summary;

int64_t count_parameters(const Module *module);
Summary summarise(const Module *module);
void summary_print_json(const Summary *summary, FILE *out);
void summary_print(const Summary *summary, FILE *out);

json_t *layout_json(const Options *options);
json_t *memory_json(const MemoryUse *use);
// Gives up the reference to the value.
void print_json(json_t *value, FILE *out);

#endif
