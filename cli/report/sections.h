// The report's data, a function for each section of the page.
#ifndef MLC_CLI_REPORT_SECTIONS_H
#define MLC_CLI_REPORT_SECTIONS_H

#include <jansson.h>

#include "cli/plan.h"
#include "cost/time/time.h"

// The best plan's step, as the cost model simulates it.
typedef struct {
  const Module *module;
  const StageTimes *times;
  SpanList *spans; // by stage
  double seconds;
  LIST(int) shown; // the stages that the charts have room for
} Simulated;

// For how long a task keeps the compute stream busy in this action, and all of the action's tasks.
double task_busy_seconds(const Simulated *simulated, const ActionSpan *span, int task);
double action_busy_seconds(const Simulated *simulated, const ActionSpan *span);

// The model's files, numbered as they are met.
typedef struct {
  WordList paths;
  Arena *arena;
} Files;

Simulated simulate_winner(const Module *module, Arena *arena);

json_t *candidates_json(const Answer *answer);
json_t *timeline_json(const Simulated *simulated);
json_t *memory_profile_json(const Simulated *simulated);
json_t *line_times_json(const Simulated *simulated, Files *files);
json_t *collectives_json(const Simulated *simulated);
json_t *parameters_json(const Module *module, Files *files);
// Compiles the plan once more. NULL after saying why that failed.
json_t *passes_json(const Module *model, const Options *options, Files *files);

// -1 for what the compiler added.
int file_number(Files *files, Source source);
// Each file's path and, if it can still be read, its text.
json_t *files_json(const Files *files);

// A string of any bytes: those that are not UTF-8 become U+FFFD.
json_t *text_json(const char *text);
// The name with each run of digits as one "#", which is the same for every layer.
const char *name_pattern(const char *name, Arena *arena);

#endif
