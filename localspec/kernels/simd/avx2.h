// The vector layer for AVX2, with FMA and F16C. reference.h describes each function.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace localspec {

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints nearest(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }
INLINE Floats widen_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

INLINE Ints load_bytes(const void* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

INLINE void store_bytes(int8_t* to, Ints values) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)),
                                           _mm256_extracti128_si256(__m256i(values), 1));
    store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

INLINE Words load_quads(const char* from, size_t stride) {
    return Words(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}

INLINE Words load_everywhere(const void* from) { return load<uint32_t>(from) - Words{}; }

INLINE Words look_up(const int8_t* table, Words indices) {
    const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
    return Words(_mm256_shuffle_epi8(entries, __m256i(indices)));
}

// Partial sums stay in 16 bits, which saves a multiplication for every four weights.
INLINE Ints partial_dot(Ints partial, Words weights, Words inputs) {
    return Ints(Shorts(partial) + Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
}

INLINE int32_t make_partial(int32_t low, int32_t high) {
    return static_cast<int32_t>(static_cast<uint32_t>(high) << 16 | static_cast<uint16_t>(low));
}

INLINE Ints make_scale(Ints factors) {
    return Ints(Words(factors) << 16 | (Words(factors) & 0xffff));
}

INLINE Ints add_scaled(Ints total, Ints partial, Ints scale) {
    return total + Ints(_mm256_madd_epi16(__m256i(partial), __m256i(scale)));
}

// An offset would saturate the 16-bit pairs, so each weight's sign moves to its input.
constexpr int kSignedOffset = 0;
INLINE Ints signed_dot(Ints total, Words weights, Words inputs) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)),
                                               _mm256_sign_epi8(__m256i(inputs), __m256i(weights)));
    return add_scaled(total, Ints(pairs), make_scale(splat(1)));
}

}  // namespace localspec
