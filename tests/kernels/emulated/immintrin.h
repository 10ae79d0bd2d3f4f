// This stands in for the compiler's header, so that a processor can test the instruction sets that
// it lacks. SIMDe has the intrinsics in plain C++, but for the few below.
#pragma once

#define SIMDE_NO_INLINE
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <cstring>

// Applies a function of 256 bits to each half of its argument.
template <class Result, class Half, class Whole, class Function>
Result by_halves(Whole whole, Function function) {
    Half halves[2];
    std::memcpy(halves, &whole, sizeof whole);
    const decltype(function(halves[0])) results[] = {function(halves[0]), function(halves[1])};
    Result result;
    std::memcpy(&result, results, sizeof result);
    return result;
}

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtepi8_epi32(bytes) \
    by_halves<__m512i, int64_t>(    \
        bytes, [](int64_t half) { return simde_mm256_cvtepi8_epi32(simde_mm_set1_epi64x(half)); })
#define _mm512_cvtph_ps(halves) by_halves<__m512, __m128i>(halves, simde_mm256_cvtph_ps)
#define _mm512_cvtps_epi32(values) by_halves<__m512i, __m256>(values, simde_mm256_cvtps_epi32)
#define _mm512_i32gather_epi32(indices, table, size)                                      \
    by_halves<__m512i, __m256i>(indices, [=](__m256i half) {                              \
        return simde_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), half, 4); \
    })

// SIMDe rounds the product as well, and attention depends on a single rounding.
template <class Vector>
Vector fused(Vector a, Vector b, Vector c) {
    for (size_t i = 0; i < sizeof c / sizeof c[0]; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps fused
#define _mm512_fmadd_ps fused
