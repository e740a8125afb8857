// CUDA's built-in names, for kernels compiled by the host's C++ compiler. Like NVRTC, it brings in
// no standard header.
extern "C" {
#include "grid.h"
}

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (standin_running.thread)
#define blockIdx (standin_running.block)
#define blockDim (standin_running.block_size)
#define gridDim (standin_running.grid_size)
constexpr int warpSize = 32;
typedef __SIZE_TYPE__ size_t;

// Follows each __shared__ declaration. The first thread of a block to come by poisons the variable.
#define STANDIN_POISON(variable)                                                                   \
  {                                                                                                \
    static unsigned long long poisoned_for;                                                        \
    if (poisoned_for != standin_running.block_serial)                                              \
      __builtin_memset((void *)&variable, 0xff, sizeof variable);                                  \
    poisoned_for = standin_running.block_serial;                                                   \
  }

#define STANDIN_VECTORS(name, T)                                                                   \
  struct alignas(2 * sizeof(T)) name##2 {                                                          \
    T x, y;                                                                                        \
  };                                                                                               \
  struct alignas(4 * sizeof(T)) name##4 {                                                          \
    T x, y, z, w;                                                                                  \
  };                                                                                               \
  inline name##2 make_##name##2(T x, T y) {                                                        \
    return {x, y};                                                                                 \
  }                                                                                                \
  inline name##4 make_##name##4(T x, T y, T z, T w) {                                              \
    return {x, y, z, w};                                                                           \
  }
STANDIN_VECTORS(float, float)
STANDIN_VECTORS(int, int)
STANDIN_VECTORS(uint, unsigned)
STANDIN_VECTORS(ushort, unsigned short)
STANDIN_VECTORS(uchar, unsigned char)

#define STANDIN_INLINE static inline __attribute__((always_inline))

template <class To, class From> STANDIN_INLINE To standin_bits(From from) {
  To to = To();
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

// Barriers and warp operations

#define __syncthreads() ((void)standin_meet_block(__LINE__, 0))
#define __syncthreads_count(vote) ((int)standin_meet_block(__LINE__, (vote) != 0).votes)
#define __syncthreads_or(vote) (__syncthreads_count(vote) != 0)
#define __syncthreads_and(vote) (__syncthreads_count(!(vote)) == 0)
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __syncwarp(unsigned mask = ~0u) {
  standin_meet_warp(mask, 0, 0);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return standin_meet_warp(mask, vote != 0, 0)->ballot;
}
inline int __any_sync(unsigned mask, int vote) {
  return __ballot_sync(mask, vote) != 0;
}
inline int __all_sync(unsigned mask, int vote) {
  return __ballot_sync(mask, !vote) == 0;
}

template <class T> STANDIN_INLINE T standin_shuffle(unsigned mask, T value, unsigned source) {
  auto bits = standin_bits<unsigned long long>(value);
  return standin_bits<T>(standin_meet_warp(mask, bits, source)->value);
}
template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return standin_shuffle(mask, value, (standin_running.lane & -width) | (source & (width - 1)));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  unsigned lane = standin_running.lane, source = (lane ^ bits) & 31;
  return standin_shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  unsigned lane = standin_running.lane;
  return standin_shuffle(mask, value, lane + delta <= (lane | (width - 1)) ? lane + delta : lane);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  unsigned lane = standin_running.lane;
  return standin_shuffle(mask, value, (lane & (width - 1)) >= delta ? lane - delta : lane);
}

// The instructions that kernels write in PTX where CUDA compiles them

namespace ptx {
inline void mma_bf16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  standin_mma(sums, a, b0, b1, true);
}
inline void mma_f16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  standin_mma(sums, a, b0, b1, false);
}
inline void ldmatrix(unsigned (&to)[4], const void *row) {
  standin_ldmatrix(to, row, false);
}
inline void ldmatrix_trans(unsigned (&to)[4], const void *row) {
  standin_ldmatrix(to, row, true);
}
template <int BYTES> void cp_async(void *to, const void *from, bool is_there) {
  standin_copy_async(to, from, BYTES, is_there);
}
inline void cp_async_commit() {
  standin_commit_copies();
}
template <int PENDING> void cp_async_wait() {
  standin_await_copies(PENDING);
}
} // namespace ptx

// Atomics: only one thread runs at a time

#define STANDIN_ATOMIC(name, result)                                                               \
  template <class T> T name(T *address, decltype(T()) value) {                                     \
    T old = *address;                                                                              \
    *address = result;                                                                             \
    return old;                                                                                    \
  }
STANDIN_ATOMIC(atomicAdd, old + value)
STANDIN_ATOMIC(atomicMax, old > value ? old : value)
STANDIN_ATOMIC(atomicMin, old < value ? old : value)
STANDIN_ATOMIC(atomicOr, old | value)
STANDIN_ATOMIC(atomicExch, value)
template <class T> T atomicCAS(T *address, decltype(T()) expected, decltype(T()) value) {
  return atomicExch(address, *address == expected ? value : *address);
}

// Bits and maths

template <class T> STANDIN_INLINE T __ldg(const T *address) {
  return *address;
}
STANDIN_INLINE unsigned __float_as_uint(float x) {
  return standin_bits<unsigned>(x);
}
STANDIN_INLINE int __float_as_int(float x) {
  return standin_bits<int>(x);
}
STANDIN_INLINE float __uint_as_float(unsigned x) {
  return standin_bits<float>(x);
}
STANDIN_INLINE float __int_as_float(int x) {
  return standin_bits<float>(x);
}
inline unsigned __umulhi(unsigned a, unsigned b) {
  return (unsigned long long)a * b >> 32;
}
inline int __popc(unsigned x) {
  return __builtin_popcount(x);
}
inline int __clz(int x) {
  return x ? __builtin_clz(x) : 32;
}
inline int __ffs(int x) {
  return __builtin_ffs(x);
}
inline int __float2int_rz(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x < -0x1p31f ? -0x7fffffff - 1 : (int)x;
}

#define STANDIN_UNARY(name)                                                                        \
  STANDIN_INLINE float name##f(float x) {                                                          \
    return __builtin_##name##f(x);                                                                 \
  }                                                                                                \
  STANDIN_INLINE double name(double x) {                                                           \
    return __builtin_##name(x);                                                                    \
  }
#define STANDIN_BINARY(name)                                                                       \
  STANDIN_INLINE float name##f(float x, float y) {                                                 \
    return __builtin_##name##f(x, y);                                                              \
  }                                                                                                \
  STANDIN_INLINE double name(double x, double y) {                                                 \
    return __builtin_##name(x, y);                                                                 \
  }
// clang-format off
STANDIN_UNARY(exp) STANDIN_UNARY(exp2) STANDIN_UNARY(expm1) STANDIN_UNARY(log) STANDIN_UNARY(log2)
STANDIN_UNARY(log1p) STANDIN_UNARY(sqrt) STANDIN_UNARY(sin) STANDIN_UNARY(cos) STANDIN_UNARY(tan)
STANDIN_UNARY(tanh) STANDIN_UNARY(erf) STANDIN_UNARY(erfc) STANDIN_UNARY(fabs) STANDIN_UNARY(floor)
STANDIN_UNARY(ceil) STANDIN_UNARY(trunc) STANDIN_UNARY(rint) STANDIN_UNARY(round)
STANDIN_BINARY(pow) STANDIN_BINARY(fmod) STANDIN_BINARY(fmax) STANDIN_BINARY(fmin)
STANDIN_BINARY(copysign) STANDIN_BINARY(atan2)
    // clang-format on

    STANDIN_INLINE float fmaf(float x, float y, float z) {
  return __builtin_fmaf(x, y, z);
}
STANDIN_INLINE double fma(double x, double y, double z) {
  return __builtin_fma(x, y, z);
}
inline float rsqrtf(float x) {
  return 1 / sqrtf(x);
}
inline float __expf(float x) {
  return expf(x);
}
inline float __logf(float x) {
  return logf(x);
}
inline float __log2f(float x) {
  return log2f(x);
}
inline float __sinf(float x) {
  return sinf(x);
}
inline float __cosf(float x) {
  return cosf(x);
}
inline float __fdividef(float x, float y) {
  return x / y;
}
inline float __frcp_rn(float x) {
  return 1 / x;
}
inline float sinpif(float x) {
  return sin(3.14159265358979323846 * x);
}
inline float cospif(float x) {
  return cos(3.14159265358979323846 * x);
}
inline void sincospif(float x, float *s, float *c) {
  *s = sinpif(x), *c = cospif(x);
}
inline bool isnan(double x) {
  return x != x;
}
inline bool isinf(double x) {
  return __builtin_isinf(x);
}
inline bool isfinite(double x) {
  return __builtin_isfinite(x);
}
inline int abs(int x) {
  return x < 0 ? -x : x;
}
inline float min(float a, float b) {
  return fminf(a, b);
}
inline float max(float a, float b) {
  return fmaxf(a, b);
}
template <class A, class B> STANDIN_INLINE auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B> STANDIN_INLINE auto max(A a, B b) {
  return a > b ? a : b;
}

// Describes a kernel to the driver, from its type.

template <class T> constexpr bool standin_is_pointer = false;
template <class T> constexpr bool standin_is_pointer<T *> = true;

template <auto kernel> struct StandinEntry;
template <class... Parameters, void (*kernel)(Parameters...)> struct StandinEntry<kernel> {
  static_assert(((sizeof(Parameters) <= 8) && ...), "larger parameters are not simulated");
  static constexpr unsigned char bytes[] = {sizeof(Parameters)..., 0};
  static constexpr unsigned char pointers[] = {standin_is_pointer<Parameters>..., 0};

  struct Call { // braces evaluate their arguments in order
    Call(Parameters... values) {
      kernel(values...);
    }
  };
  __attribute__((no_sanitize("alignment"))) static void run(const void *parameters) {
    auto *next = (const unsigned long long *)parameters;
    Call{standin_bits<Parameters>(*next++)...};
  }
  static constexpr HostKernel entry = {run, sizeof...(Parameters), bytes, pointers, false};
};

// A kernel whose one parameter is a struct of 8-byte words.
template <class Words, void (*kernel)(Words)> struct StandinTableEntry {
  static void run(const void *parameters) {
    kernel(*(const Words *)parameters);
  }
  static constexpr HostKernel entry = {run, sizeof(Words) / 8, nullptr, nullptr, true};
};

template <auto kernel, class Words> constexpr HostKernel standin_entry(void (*)(Words)) {
  if constexpr (__is_class(Words))
    return StandinTableEntry<Words, kernel>::entry;
  else
    return StandinEntry<kernel>::entry;
}
template <auto kernel> constexpr HostKernel standin_entry(...) {
  return StandinEntry<kernel>::entry;
}

#define STANDIN_KERNEL(name)                                                                       \
  extern "C" __attribute__((visibility("default"))) const HostKernel standin_kernel_##name =       \
      standin_entry<name>(name);
