// What the two halves of the stand-in for NCCL share: calls.c checks each call and gathers them
// into batches, and exchange.c plays a batch against the other processes.
#ifndef MLC_STANDIN_EXCHANGE_H
#define MLC_STANDIN_EXCHANGE_H

#define __CUDA_BF16_TYPES_EXIST__ // or older headers leave ncclBfloat16 out of C
#include <nccl.h>

#include "../standin.h"

enum { MAX_RANKS = 4096, MAX_BATCH = 2 * MAX_RANKS };

// The memory that the processes of one ncclUniqueId share.
typedef struct World World;

struct ncclComm {
  World *world;
  uint64_t id; // the same on all its ranks
  int rank, size;
  int turn; // the number of those that its split made before it
  uint64_t collectives;
  unsigned kinds_used; // a bit for each
  struct Peer {
    int world_rank;
    uint64_t sends, receives;
    bool is_connected[2]; // from it, and to it
  } peers[];
};

typedef enum { ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, JOIN, SEND, RECEIVE } Kind;

// What the ranks of an operation must agree on.
typedef struct {
  Kind kind;
  ncclDataType_t type;
  ncclRedOp_t reduction;
  size_t count;
  uint64_t capture; // the number of the one that it is in, or 0
  bool connects_both_ways;
} Signature;

typedef struct {
  Signature signature;
  ncclComm_t comm;
  int peer; // of a send or a receive
  int step; // of its group
  uint64_t sequence;
  const char *input;
  char *output;
  size_t input_bytes, output_bytes;
  bool has_result;
} Operation;

int type_bytes(ncclDataType_t type); // 0 for one that is not simulated

ncclResult_t world_create(ncclUniqueId *id);
ncclResult_t world_join(World **world, const ncclUniqueId *id, int size, int rank);
void world_retain(World *world);
void world_release(World *world);
ncclResult_t world_error(const World *world);

// Queues operations of one world that progress together.
void exchange_enqueue(CUstream stream, const Operation *operations, int count);
// Whether an operation on this stream could run beside one that was queued on another.
bool exchange_is_busy_elsewhere(CUstream stream);
bool exchange_uses(const Work *work, const void *comm);

// Says why, keeps that for ncclGetLastError, and returns `status`.
ncclResult_t refuse(ncclResult_t status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
