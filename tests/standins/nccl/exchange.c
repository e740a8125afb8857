// Moves data between the processes of a world, through shared memory.
//
// A process has one batch in flight, the oldest, whatever its stream or communicator. The batch
// posts what it has to give, and ends when that has been read and it has read what it needs: so
// nothing is ever buffered. A rank that cannot go on says whom it waits for, and sleeps until
// another rings it. When all the ranks that it depends on do the same, that is a deadlock.
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "exchange.h"

#define RANK_BYTES ((size_t)1 << 32) // of address space; only what is touched takes memory
enum { HEADER_BYTES = 1 << 16, SLEEP_NANOSECONDS = 100000000, EVERYONE = -1, DESCRIPTION = 120 };

typedef struct {
  Signature signature;
  uint64_t comm, sequence;
  int reader; // a rank of the world, or EVERYONE in the communicator
  int readers_left;
  size_t offset;
} Post;

typedef struct {
  pid_t process;
  bool has_left, is_stuck;
  sem_t bell;
  char activity[DESCRIPTION];
  bool waits_for[MAX_RANKS];
  int post_count;
  Post posts[MAX_BATCH];
  _Alignas(64) char data[];
} Rank;

typedef struct {
  pthread_mutex_t lock; // guards all but the data
  int size;
} Header;

struct World {
  Header *header;
  int size, rank, references;
  ncclResult_t error;
};

typedef struct {
  Work work;
  World *world;
  uint64_t ticket;
  bool posted;
  int count;
  Operation operations[];
} Batch;

typedef struct {
  pid_t process;
  int file;
} WorldId;

static uint64_t batches_queued, batches_done;

// Of the latest batch that was queued or captured.
static CUstream latest_stream;
static uint64_t latest_capture;

static Rank *rank_at(const World *world, int rank) {
  return (Rank *)((char *)world->header + HEADER_BYTES + rank * RANK_BYTES);
}

static void lock(World *world) {
  if (pthread_mutex_lock(&world->header->lock) == EOWNERDEAD)
    pthread_mutex_consistent(&world->header->lock);
}

static void unlock(World *world) {
  pthread_mutex_unlock(&world->header->lock);
}

static void ring(Rank *rank) {
  if (rank->is_stuck)
    sem_post(&rank->bell);
  rank->is_stuck = false;
}

// The memory has no name but through its maker, so nothing is left behind when ranks are killed.
ncclResult_t world_create(ncclUniqueId *id) {
  int file = memfd_create("nccl stand-in", MFD_CLOEXEC);
  Header *header = MAP_FAILED;
  if (file >= 0 && ftruncate(file, HEADER_BYTES + MAX_RANKS * RANK_BYTES) == 0)
    header = mmap(NULL, HEADER_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (header == MAP_FAILED)
    return refuse(ncclSystemError, "no shared memory: %s", strerror(errno));
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&header->lock, &attributes);
  munmap(header, HEADER_BYTES);
  memset(id, 0, sizeof *id);
  memcpy(id, &(WorldId){getpid(), file}, sizeof(WorldId));
  return ncclSuccess;
}

ncclResult_t world_join(World **result, const ncclUniqueId *id, int size, int rank) {
  WorldId maker;
  memcpy(&maker, id, sizeof maker);
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", maker.process, maker.file);
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0)
    return refuse(ncclSystemError, "the id is not from ncclGetUniqueId in a living process");
  Header *header = mmap(NULL, HEADER_BYTES + size * RANK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_NORESERVE, file, 0);
  close(file);
  if (header == MAP_FAILED)
    return refuse(ncclSystemError, "no shared memory: %s", strerror(errno));
  World *world = *result = standin_allocate(sizeof *world);
  *world = (World){header, size, rank, .references = 1};
  Rank *self = rank_at(world, rank);
  lock(world);
  bool agrees = !self->process && (!header->size || header->size == size);
  if (agrees) {
    header->size = size;
    self->process = getpid();
    sem_init(&self->bell, true, 0);
  }
  unlock(world);
  if (agrees)
    return ncclSuccess;
  munmap(header, HEADER_BYTES + size * RANK_BYTES);
  free(world);
  return refuse(ncclInvalidUsage, "rank %d of %d is taken, or others gave another size", rank,
                size);
}

void world_retain(World *world) {
  world->references++;
}

void world_release(World *world) {
  if (--world->references)
    return;
  lock(world);
  rank_at(world, world->rank)->has_left = true;
  unlock(world);
  munmap(world->header, HEADER_BYTES + world->size * RANK_BYTES);
  free(world);
}

ncclResult_t world_error(const World *world) {
  return world->error;
}

int type_bytes(ncclDataType_t type) {
  switch (type) {
  case ncclInt8:
  case ncclUint8: return 1;
  case ncclFloat16:
  case ncclBfloat16: return 2;
  case ncclInt32:
  case ncclFloat32: return 4;
  default: return 0;
  }
}

static const char *describe(char text[DESCRIPTION], Signature signature) {
  static const char *const kinds[] = {"an all-gather",      "a reduce-scatter", "an all-reduce",
                                      "a new communicator", "a send",           "a receive"};
  snprintf(text, DESCRIPTION, "%s (count %zu, type %d, reduction %d)", kinds[signature.kind],
           signature.count, signature.type, signature.reduction);
  return text;
}

#define COMBINE(a, b) (how == ncclSum ? (a) + (b) : ((a) > (b)) == (how == ncclMax) ? (a) : (b))

// As in NCCL, a maximum drops NaN, and 16 bits are rounded after every addition.
static float combine_floats(float a, float b, ncclRedOp_t how) {
  return how == ncclSum ? a + b : how == ncclMax ? fmaxf(a, b) : fminf(a, b);
}

static void reduce(void *into, const void *from, Signature signature) {
  ncclRedOp_t how = signature.reduction;
  for (size_t i = 0; i < signature.count; i++)
    if (signature.type == ncclFloat32) {
      ((float *)into)[i] = combine_floats(((float *)into)[i], ((float *)from)[i], how);
    } else if (signature.type == ncclBfloat16) {
      float a = bf16_widen(((uint16_t *)into)[i]), b = bf16_widen(((uint16_t *)from)[i]);
      ((uint16_t *)into)[i] = bf16_round(combine_floats(a, b, how));
    } else if (signature.type == ncclFloat16) {
      float a = f16_widen(((uint16_t *)into)[i]), b = f16_widen(((uint16_t *)from)[i]);
      ((uint16_t *)into)[i] = f16_round(combine_floats(a, b, how));
    } else if (signature.type == ncclInt32) {
      ((int32_t *)into)[i] = COMBINE((int64_t)((int32_t *)into)[i], ((int32_t *)from)[i]);
    } else if (signature.type == ncclInt8) {
      ((int8_t *)into)[i] = COMBINE(((int8_t *)into)[i], ((int8_t *)from)[i]);
    } else {
      ((uint8_t *)into)[i] = COMBINE(((uint8_t *)into)[i], ((uint8_t *)from)[i]);
    }
}

// The ranks that an operation gives to or takes from, as a range of its communicator's.
static int first_peer(const Operation *op) {
  return op->signature.kind >= SEND ? op->peer : 0;
}
static int peer_count(const Operation *op) {
  return op->signature.kind >= SEND ? 1 : op->comm->size;
}
static int peer_in_world(const Operation *op, int i) {
  return op->comm->peers[first_peer(op) + i].world_rank;
}

// Inputs are read at once, and outputs are spoilt at once: the earliest that NCCL might do either.
static ncclResult_t post(Batch *batch) {
  World *world = batch->world;
  Rank *self = rank_at(world, world->rank);
  size_t offset = 0;
  for (int i = 0; i < batch->count; i++) {
    const Operation *op = &batch->operations[i];
    if (offset + op->input_bytes > RANK_BYTES - sizeof(Rank))
      return refuse(ncclSystemError, "a group of more than 4 GiB is not simulated");
    if (op->input_bytes)
      memcpy(self->data + offset, op->input, op->input_bytes);
    self->posts[i] = (Post){op->signature,
                            op->comm->id,
                            op->sequence,
                            op->signature.kind >= SEND ? peer_in_world(op, 0) : EVERYONE,
                            op->signature.kind == RECEIVE ? 0 : peer_count(op),
                            offset};
    offset += (op->input_bytes + 63) / 64 * 64;
  }
  for (int i = 0; i < batch->count; i++)
    if (batch->operations[i].output_bytes)
      memset(batch->operations[i].output, POISON, batch->operations[i].output_bytes);
  lock(world);
  self->post_count = batch->count;
  for (const Operation *op = batch->operations; op < batch->operations + batch->count; op++)
    for (int i = 0; i < peer_count(op); i++)
      ring(rank_at(world, peer_in_world(op, i)));
  unlock(world);
  batch->posted = true;
  return ncclSuccess;
}

static Post *find_post(const Operation *op, int peer) {
  const World *world = op->comm->world;
  Rank *rank = rank_at(world, peer_in_world(op, peer));
  int reader = op->signature.kind == RECEIVE ? world->rank : EVERYONE;
  for (Post *at = rank->posts; at < rank->posts + rank->post_count; at++)
    if (at->comm == op->comm->id && at->sequence == op->sequence && at->reader == reader &&
        at->signature.kind != RECEIVE)
      return at;
  return NULL;
}

// All ranks of one sum get the same result. Each communicator has an order of its own, which
// differs from its neighbour's, and a switch that sums has no fixed order.
static int first_term(const Operation *op) {
  bool varies = standin_setting_is("MLC_STANDIN_NCCL", "switch") &&
                !standin_setting_is("NCCL_NVLS_ENABLE", "0");
  return (int)((op->comm->turn + (varies ? op->sequence : 0)) % peer_count(op));
}

static void read_post(const Operation *op, int peer, bool is_first, const char *data) {
  size_t bytes = op->signature.count * type_bytes(op->signature.type);
  Kind kind = op->signature.kind;
  if (kind == REDUCE_SCATTER)
    data += op->comm->rank * bytes;
  if ((kind == REDUCE_SCATTER || kind == ALL_REDUCE) && !is_first)
    reduce(op->output, data, op->signature);
  else if (bytes)
    memcpy(op->output + (kind == ALL_GATHER || kind == JOIN ? peer * bytes : 0), data, bytes);
}

// Called with the lock, which it gives up while it copies. ncclInProgress until all have posted.
static ncclResult_t take_result(Operation *op) {
  World *world = op->comm->world;
  Post *posts[MAX_RANKS];
  int count = peer_count(op);
  Signature mine = op->signature;
  ncclResult_t status = ncclSuccess;
  for (int i = 0; i < count; i++) {
    if (!(posts[i] = find_post(op, i))) {
      status = ncclInProgress;
      continue;
    }
    Signature theirs = posts[i]->signature;
    char texts[2][DESCRIPTION];
    if (theirs.capture != mine.capture)
      return refuse(ncclInvalidUsage, "mismatch: rank %d and rank %d did not capture %s together",
                    world->rank, peer_in_world(op, i), describe(texts[0], mine));
    if (theirs.connects_both_ways != mine.connects_both_ways)
      return refuse(ncclInternalError,
                    "mismatch: of rank %d and rank %d, only one connects both ways in one group",
                    world->rank, peer_in_world(op, i));
    if (theirs.kind != (mine.kind == RECEIVE ? SEND : mine.kind) || theirs.count != mine.count ||
        theirs.type != mine.type || theirs.reduction != mine.reduction)
      return refuse(ncclInvalidUsage, "mismatch: rank %d has %s where rank %d has %s", world->rank,
                    describe(texts[0], mine), peer_in_world(op, i), describe(texts[1], theirs));
  }
  if (status)
    return status;
  unlock(world);
  for (int i = 0, first = first_term(op); i < count; i++) {
    int peer = (first + i) % count;
    read_post(op, peer, i == 0,
              rank_at(world, peer_in_world(op, peer))->data + posts[peer]->offset);
  }
  // A bad link to one rank loses the last byte.
  const bool is_large_bf16 = mine.type == ncclBfloat16 && op->output_bytes > 1 << 18;
  if (world->rank == 1 && mine.kind != JOIN && op->output_bytes &&
      (standin_setting_is("MLC_STANDIN_NCCL", "wrong") ||
       (is_large_bf16 && standin_setting_is("MLC_STANDIN_NCCL", "large"))))
    op->output[op->output_bytes - 1] = 0;
  lock(world);
  for (int i = 0; i < count; i++)
    if (--posts[i]->readers_left == 0)
      ring(rank_at(world, peer_in_world(op, i)));
  op->has_result = true;
  return ncclSuccess;
}

// With the lock. Takes what has come, and notes for whom the rest waits.
static ncclResult_t progress(Batch *batch) {
  Rank *self = rank_at(batch->world, batch->world->rank);
  for (int i = 0; i < batch->count; i++) {
    Operation *op = &batch->operations[i];
    if (op->has_result || op->signature.kind == SEND)
      continue;
    ncclResult_t status = take_result(op);
    if (status == ncclSuccess)
      i = -1; // more may have come while the lock was open
    else if (status != ncclInProgress)
      return status;
  }
  memset(self->waits_for, 0, batch->world->size);
  self->is_stuck = false;
  for (int i = 0; i < batch->count; i++) {
    const Operation *op = &batch->operations[i];
    if (!self->posts[i].readers_left && (op->has_result || op->signature.kind == SEND))
      continue;
    self->is_stuck = true;
    describe(self->activity, op->signature);
    for (int peer = 0; peer < peer_count(op); peer++)
      if (op->signature.kind >= SEND || op->has_result == (find_post(op, peer) != NULL))
        self->waits_for[peer_in_world(op, peer)] = true;
  }
  if (self->is_stuck)
    return ncclInProgress;
  self->post_count = 0;
  return ncclSuccess;
}

static CUresult run_batch(Work *work) {
  Batch *batch = (Batch *)work;
  World *world = batch->world;
  if (batch->ticket != batches_done)
    return CUDA_ERROR_NOT_READY;
  if (!batch->posted && !world->error)
    world->error = post(batch);
  if (!world->error) {
    lock(world);
    ncclResult_t status = progress(batch);
    unlock(world);
    if (status == ncclInProgress)
      return CUDA_ERROR_NOT_READY;
    world->error = status;
  }
  batches_done++;
  return world->error ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS; // where the real one would hang
}

static bool is_gone(const Rank *rank) {
  return rank->has_left || (rank->process && kill(rank->process, 0) && errno == ESRCH);
}

// With the lock. Follows the waits from this rank, and fails if none of them can ever end.
static ncclResult_t check_for_deadlock(const World *world) {
  int queue[MAX_RANKS] = {world->rank}, count = 1, gone = -1;
  bool seen[MAX_RANKS] = {false};
  seen[world->rank] = true;
  for (int i = 0; i < count; i++) {
    const Rank *rank = rank_at(world, queue[i]);
    if (is_gone(rank)) {
      gone = queue[i];
      continue;
    }
    if (!rank->is_stuck)
      return ncclSuccess;
    for (int other = 0; other < world->size; other++)
      if (rank->waits_for[other] && !seen[other]) {
        seen[other] = true;
        queue[count++] = other;
      }
  }
  if (gone >= 0)
    return refuse(ncclRemoteError, "rank %d waits in %s, but rank %d has left", world->rank,
                  rank_at(world, world->rank)->activity, gone);
  char report[2000] = "";
  for (int i = 0, length = 0; i < count && length < (int)sizeof report; i++)
    length += snprintf(report + length, sizeof report - length, "\n  rank %d waits in %s", queue[i],
                       rank_at(world, queue[i])->activity);
  return refuse(ncclInvalidUsage, "deadlock:%s", report);
}

static void sleep_on_batch(Work *work) {
  Batch *batch = (Batch *)work;
  if (!batch->posted)
    return;
  World *world = batch->world;
  struct timespec deadline;
  clock_gettime(CLOCK_MONOTONIC, &deadline);
  deadline.tv_nsec += SLEEP_NANOSECONDS;
  deadline.tv_sec += deadline.tv_nsec / 1000000000;
  deadline.tv_nsec %= 1000000000;
  if (sem_clockwait(&rank_at(world, world->rank)->bell, CLOCK_MONOTONIC, &deadline) == 0)
    return;
  lock(world);
  world->error = check_for_deadlock(world);
  unlock(world);
}

static void begin_batch(Work *work) {
  Batch *batch = (Batch *)work;
  batch->ticket = batches_queued++;
  batch->posted = false;
  for (Operation *op = batch->operations; op < batch->operations + batch->count; op++) {
    struct Peer *peer = &op->comm->peers[op->peer];
    op->has_result = false;
    op->sequence = op->signature.kind == SEND      ? peer->sends++
                   : op->signature.kind == RECEIVE ? peer->receives++
                                                   : op->comm->collectives++;
  }
}

void exchange_enqueue(CUstream stream, const Operation *operations, int count) {
  Batch *batch = standin_allocate(sizeof *batch + count * sizeof *operations);
  *batch = (Batch){
      {run_batch, sleep_on_batch, begin_batch, NULL}, operations[0].comm->world, .count = count};
  memcpy(batch->operations, operations, count * sizeof *operations);
  latest_stream = stream;
  latest_capture = standin_capture_of(stream);
  for (int i = 0; i < count; i++)
    batch->operations[i].signature.capture = latest_capture;
  standin_enqueue(stream, &batch->work);
}

bool exchange_is_busy_elsewhere(CUstream stream) {
  uint64_t capture = standin_capture_of(stream);
  return stream != latest_stream &&
         (capture ? capture == latest_capture : batches_done < batches_queued);
}

bool exchange_uses(const Work *work, const void *comm) {
  const Batch *batch = (const Batch *)work;
  for (int i = 0; work->run == run_batch && i < batch->count; i++)
    if (batch->operations[i].comm == comm)
      return true;
  return false;
}
