// `mlc doctor`: what this machine has, and how fast it is.
#ifndef MLC_CLI_DOCTOR_DOCTOR_H
#define MLC_CLI_DOCTOR_DOCTOR_H

#include "cli/link.h"
#include "runtime/cuda/survey.h"

// False, with the cause in the driver's failure, if the CUDA back end itself cannot be loaded.
bool survey_cuda(const Runtime *runtime, CudaSurvey *survey, Arena *arena);
// One at the most without NCCL.
int usable_gpus(const CudaSurvey *survey);
// Gives the cluster the name, memory and number of the GPUs. Unless it has a base, it starts from
// the preset of the same kind of GPU. Returns whether there was either.
bool describe_gpus(Cluster *cluster, const CudaSurvey *survey, bool has_base);
// Whether several ranks can run on the CPU.
bool has_mpi(const Runtime *runtime, Arena *arena);

// Trains small models on this machine, and finds the cluster that predicts their times. False after
// complaining.
bool measure_machine(const Runtime *runtime, const CommandLine *line, Cluster *cluster);

// A step that was timed, and the field of a cluster that it depends on most.
typedef struct {
  Module *module;
  const ClusterField *field;
  double seconds;
} Timed;

// Changes those fields until the cluster predicts those times, or comes as near as it can.
void solve_cluster(const Timed *steps, int count, Cluster *cluster);

#endif
