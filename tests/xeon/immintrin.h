// Stands in for the compiler's header, and for runtime/cpu/tile/amx_unit.h: the instructions that
// the tiles use, as plain functions.
#ifndef MLC_TESTS_XEON_IMMINTRIN_H
#define MLC_TESTS_XEON_IMMINTRIN_H

#include <stddef.h>
#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64), may_alias));
typedef long long __m512i __attribute__((vector_size(64), may_alias));
typedef long long __m256i __attribute__((vector_size(32), may_alias));
typedef __m512i __m512bh;
typedef uint16_t __mmask16;
typedef uint32_t __mmask32;

enum { _CMP_UNORD_Q = 3 };

#define _mm512_setr_epi64(...) ((__m512i){__VA_ARGS__})
__m512 _mm512_set1_ps(float x);
__m256i _mm256_maskz_loadu_epi16(__mmask16 lanes, const void *from);
__m512i _mm512_maskz_loadu_epi16(__mmask32 lanes, const void *from);
__m512i _mm512_loadu_si512(const void *from);
void _mm512_storeu_si512(void *to, __m512i x);
void _mm512_mask_storeu_epi16(void *to, __mmask32 lanes, __m512i x);
__m512i _mm512_cvtepu16_epi32(__m256i x);
__m512i _mm512_slli_epi32(__m512i x, unsigned count);
__m512i _mm512_permutexvar_epi64(__m512i indices, __m512i x);
__m512i _mm512_unpacklo_epi16(__m512i a, __m512i b);
__m512i _mm512_unpackhi_epi16(__m512i a, __m512i b);
__mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int comparison);
__m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low);
__m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b);

#define MLC_RUNTIME_CPU_TILE_AMX_UNIT_H
void amx_configure(void);
void amx_release(void);
void AMX_LOAD(int to, const void *square);
void AMX_MULTIPLY(int sums, int a, int b);
void AMX_ZERO(int sums);
void AMX_STORE(int sums, void *to, size_t pitch);

#endif
