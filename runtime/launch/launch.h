// The ways in which a trainer starts or joins several ranks. Each returns the trainer's exit
// status, and leaves in `failure` the one message to print, if there is one.
#ifndef MLC_RUNTIME_LAUNCH_H
#define MLC_RUNTIME_LAUNCH_H

#include "runtime/launch/launcher.h"
#include "runtime/rank.h"

// For GPUs: child processes, with no MPI. It returns in each child too, without a message.
int launch_forked(const Job *job, Failure *failure);

// For the CPU: mpirun, which runs this executable again for each rank.
int launch_mpirun(const Job *job, int argc, char **argv, Failure *failure);

// What launch_mpirun hands to its ranks. It passes through a private folder and not through mpirun,
// which would read some arguments as its own, and add pages of advice to any failure.
typedef struct {
  const char *folder; // NULL where this process was not started by launch_mpirun
  int terminal_columns;
  int argc;
  char **argv;
  char *text; // that argv points into, or NULL
} Handover;

// Leaves the handover as it is, unless launch_mpirun started this process.
bool handover_receive(Handover *handover, Failure *failure);
// Gives the launcher a failure to print, unless it has one. Where no launcher can be told, it
// prints the failure and returns false.
bool handover_report(const Handover *handover, const Failure *failure, bool is_death);
void handover_free(Handover *handover);

// As one of the ranks that a launcher has started. The job's options are parsed.
int launch_joined(Job *job, const Launcher *launcher, const Handover *handover, Failure *failure);
// Reports a failure that all ranks are likely to have, before the rendezvous. The launcher usually
// ends the others before they repeat it. Returns `status`.
int launch_give_up(const Launcher *launcher, const Handover *handover, int status,
                   Failure *failure);

#endif
