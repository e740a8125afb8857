// AMX's instructions, on eight registers of 16 rows of 64 bytes. They are assembly because GCC's
// intrinsics do not tell it that they read memory.
#ifndef MLC_RUNTIME_CPU_TILE_AMX_UNIT_H
#define MLC_RUNTIME_CPU_TILE_AMX_UNIT_H

#include <stdint.h>

// While the core's other thread is busy, the unit is much slower on instructions that come back to
// back. The nops make it a third quicker there, and cost nothing on an idle core.
#define AMX_NOPS(count) "\n.rept " #count "\nnop\n.endr"

#define AMX_LOAD(to, square)                                                                       \
  __asm__ volatile("tileloadd (%0,%1), %%tmm" #to AMX_NOPS(36)::"r"(square), "r"(64L) : "memory")
#define AMX_MULTIPLY(sums, a, b)                                                                   \
  __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sums AMX_NOPS(12)::)
#define AMX_ZERO(sums) __asm__ volatile("tilezero %%tmm" #sums ::)
#define AMX_STORE(sums, to, pitch)                                                                 \
  __asm__ volatile("tilestored %%tmm" #sums ", (%0,%1)" ::"r"(to), "r"(pitch) : "memory")

static inline void amx_configure(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } squares = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" ::"m"(squares));
}

static inline void amx_release(void) {
  __asm__ volatile("tilerelease");
}

#endif
