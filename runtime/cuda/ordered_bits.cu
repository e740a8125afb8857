// Turns floats into integers of the same order, and those back into the floats.
typedef long long i64;

// On the way there, a NaN becomes `nan`. On the way back, `nan` is 0.
extern "C" __global__ void order_bits(int *to, const int *from, i64 count, int nan) {
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += (i64)gridDim.x * blockDim.x) {
    const int bits = from[i];
    const bool is_nan = nan && (bits & 0x7FFFFFFF) > 0x7F800000;
    to[i] = is_nan ? nan : bits < 0 ? bits ^ 0x7FFFFFFF : bits;
  }
}
