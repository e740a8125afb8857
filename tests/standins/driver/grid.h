// Between the stand-in driver and kernels compiled for the host. Valid as C and as C++, and free
// of the standard headers, whose names a kernel's source may define for itself.
#ifndef MLC_STANDIN_GRID_H
#define MLC_STANDIN_GRID_H

typedef struct {
  unsigned x, y, z;
} Dim3;

typedef struct {
  Dim3 thread, block, block_size, grid_size;
  unsigned lane;
  unsigned long long block_serial; // differs for every block that the process runs
} Running;

// `parameters` holds 8 bytes for each.
typedef struct {
  void (*run)(const void *parameters);
  int parameter_count;
  const unsigned char *parameter_bytes, *is_pointer;
  int is_table; // then the words come as one struct, and any may be a pointer
} HostKernel;

typedef struct {
  unsigned long long value; // what the source lane gave, or poison if it took no part
  unsigned ballot;          // the lanes that gave something other than 0
} WarpResult;

typedef struct {
  unsigned threads, votes;
} BarrierResult;

extern Running standin_running;
extern char standin_shared_memory[];
enum { DYNAMIC_SHARED_OFFSET = 16 }; // no better alignment is promised

const WarpResult *standin_meet_warp(unsigned mask, unsigned long long value, unsigned source_lane);
BarrierResult standin_meet_block(int line, int vote);

// Instructions for tensor cores. Each lane of a warp calls the first two with its own registers.
void standin_mma(float sums[4], const unsigned a[4], unsigned b0, unsigned b1, int is_bf16);
void standin_ldmatrix(unsigned to[4], const void *row, int transposed);
void standin_copy_async(void *to, const void *from, unsigned bytes, int is_there);
void standin_commit_copies(void);
void standin_await_copies(unsigned pending_groups);

#endif
