// Detects the processor's instruction sets. MLC_AMX=0 turns AMX off.
#include "runtime/cpu/instructions.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// Linux lends AMX's registers to a process that asks. Older headers lack these numbers.
static bool obtain_amx(void) {
  enum { FEATURES = 7, AMX_BF16 = 1 << 22, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  const char *setting = getenv("MLC_AMX");
  if (setting && strcmp(setting, "0") == 0)
    return false;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(FEATURES, 0, &eax, &ebx, &ecx, &edx) && edx & AMX_BF16 &&
         syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

Instructions best_instructions(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    if (!__builtin_cpu_supports("avx512bf16"))
      return INSTRUCTIONS_AVX512;
    return obtain_amx() ? INSTRUCTIONS_AMX : INSTRUCTIONS_AVX512_BF16;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return INSTRUCTIONS_AVX2;
#endif
  return INSTRUCTIONS_PORTABLE;
}

unsigned processor_signature(void) {
  unsigned signature = 0;
#ifdef __x86_64__
  unsigned ebx, ecx, edx;
  __get_cpuid_count(1, 0, &signature, &ebx, &ecx, &edx);
#endif
  return signature;
}
