// Turns [outer][inner][width] into [inner][outer][width], in units of one type.
typedef long long i64;

struct alignas(16) Sixteen {
  unsigned words[4];
};

template <typename Unit>
__device__ void swap_dimensions(Unit *to, const Unit *from, i64 outer, i64 inner, i64 width) {
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < outer * inner * width;
       i += (i64)gridDim.x * blockDim.x) {
    const i64 row = i / width;
    to[(row % inner * outer + row / inner) * width + i % width] = from[i];
  }
}

// `width` is in bytes.
extern "C" __global__ void interleave(char *to, const char *from, i64 outer, i64 inner, i64 width) {
  const i64 bits = (i64)to | (i64)from | width;
  if (bits % 16 == 0)
    swap_dimensions((Sixteen *)to, (const Sixteen *)from, outer, inner, width / 16);
  else if (bits % 4 == 0)
    swap_dimensions((unsigned *)to, (const unsigned *)from, outer, inner, width / 4);
  else
    swap_dimensions(to, from, outer, inner, width);
}
