// The vector layer for AVX-512 F, BW, DQ and VL with VNNI. reference.h describes each function.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace localspec {

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints nearest(Floats values) { return Ints(_mm512_cvtps_epi32(values)); }
INLINE Floats widen_halves(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }
INLINE bool any(Ints truths) { return _mm512_movepi32_mask(__m512i(truths)); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(int8_t* to, Ints values) {
    store(to, _mm512_cvtsepi32_epi8(__m512i(values)));
}

INLINE Words load_quads(const char* from, size_t stride) {
    __m512i quads = _mm512_castsi128_si512(load<__m128i>(from));
    quads = _mm512_inserti32x4(quads, load<__m128i>(from + stride), 1);
    quads = _mm512_inserti32x4(quads, load<__m128i>(from + 2 * stride), 2);
    return Words(_mm512_inserti32x4(quads, load<__m128i>(from + 3 * stride), 3));
}

INLINE Words look_up(Words tables, Words indices) {
    return Words(_mm512_shuffle_epi8(__m512i(tables), __m512i(indices)));
}

INLINE Words gather(const uint32_t* table, const uint32_t* indices) {
    return Words(_mm512_i32gather_epi32(load<__m512i>(indices), table, sizeof *table));
}

constexpr bool kHasNarrowPartials = false;
constexpr int kSignedOffset = 128;

INLINE Ints partial_dot(Ints partial, Words weights, Words inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(partial), __m512i(weights), __m512i(inputs)));
}

}  // namespace localspec
