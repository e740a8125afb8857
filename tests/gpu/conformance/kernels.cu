// The suite's kernels. Each takes a pointer and a number.
typedef long long i64;

struct __align__(16) Four {
  float values[4];
};

extern "C" __global__ void store(float *out, i64 value) {
  out[threadIdx.x] = value;
}

// Takes long enough on a GPU that work which does not wait for it gets ahead. It stores `rounds`.
extern "C" __global__ void store_slowly(float *out, i64 rounds) {
  volatile float count = 0;
  for (i64 i = 0; i < rounds; i++)
    count = count + 1;
  *out = count;
}

extern "C" __global__ void __launch_bounds__(128) number_threads(float *out, i64 count) {
  i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count)
    out[i] = i + gridDim.x;
}

extern "C" __global__ void copy_four(Four *data, i64 from) {
  data[0] = data[from];
}

extern "C" __global__ void reverse(float *out, i64 with_barrier) {
  __shared__ float values[64];
  values[threadIdx.x] = threadIdx.x;
  if (with_barrier)
    __syncthreads();
  out[blockIdx.x * 64 + threadIdx.x] = values[63 - threadIdx.x];
}

// 32 KiB of static shared memory, and `count` floats of dynamic.
extern "C" __global__ void sum_shared(float *out, i64 count) {
  __shared__ float fixed[8192];
  extern __shared__ float dynamic[];
  for (i64 i = threadIdx.x; i < count; i += blockDim.x)
    dynamic[i] = 1;
  for (int i = threadIdx.x; i < 8192; i += blockDim.x)
    fixed[i] = i & 1;
  __syncthreads();
  if (threadIdx.x == 0) {
    float sum = 0;
    for (i64 i = 0; i < count; i++)
      sum += dynamic[i] + fixed[i % 8192];
    *out = sum;
  }
}

extern "C" __global__ void shuffle(int *out, i64 width) {
  int value = threadIdx.x;
  out += 6 * threadIdx.x;
  out[0] = __shfl_sync(~0u, value, 3, width);
  out[1] = __shfl_xor_sync(~0u, value, 5, width);
  out[2] = __shfl_up_sync(~0u, value, 2, width);
  out[3] = __shfl_down_sync(~0u, value, 2, width);
  out[4] = __ballot_sync(~0u, value % 32 < 4);
  out[5] = __syncthreads_count(value % 2);
}

extern "C" __global__ void count_atomically(float *out, i64 step) {
  atomicAdd(out, (float)step);
}

extern "C" __global__ void index_shared(float *out, i64 index) {
  __shared__ float values[64];
  values[threadIdx.x] = 1;
  __syncthreads();
  *out = values[index];
}

extern "C" __global__ void diverge(float *out, i64 first_half) {
  if (threadIdx.x < first_half) {
    __syncthreads();
    out[0] = 1;
  } else {
    __syncthreads();
    out[1] = 2;
  }
}

// The first block writes what the second reads.
extern "C" __global__ void pass_between_blocks(float *data, i64 value) {
  data[blockIdx.x] = blockIdx.x ? data[0] : value;
}

// Copies two floats to shared memory, each as a group, and waits for all but the last `pending`.
extern "C" __global__ void copy_in_groups(float *data, i64 pending) {
#ifndef __CUDACC__ // on a GPU, reading too soon may give anything
  extern __shared__ float copies[];
  for (int i = 0; i < 2; i++) {
    copies[i] = 0;
    ptx::cp_async<4>(&copies[i], &data[i], true);
    ptx::cp_async_commit();
  }
  pending ? ptx::cp_async_wait<1>() : ptx::cp_async_wait<0>();
  data[2] = copies[0];
  data[3] = copies[1];
#endif
}
