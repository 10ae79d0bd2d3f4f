// The vector layer for AVX2, with FMA and F16C and perhaps AVX-VNNI. reference.h describes each
// function.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace localspec {

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints nearest(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }
INLINE Floats widen_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

INLINE bool any(Ints truths) { return _mm256_movemask_ps(__m256(truths)); }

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

INLINE Words look_up(Words tables, Words indices) {
    return Words(_mm256_shuffle_epi8(__m256i(tables), __m256i(indices)));
}

// The gather instruction is slower than this on AMD's processors, and far slower on those of
// Intel's whose microcode mitigates Downfall.
INLINE Words gather(const uint32_t* table, const uint32_t* indices) {
    const auto pair = [=](int lane) INLINE_LAMBDA {
        const auto both = load<uint64_t>(indices + lane);
        return _mm256_blend_epi32(__m256i(load_everywhere(table + (both & UINT32_MAX))),
                                  __m256i(load_everywhere(table + (both >> 32))), 0xaa);
    };
    return Words(_mm256_blend_epi32(_mm256_blend_epi32(pair(0), pair(2), 0xcc),
                                    _mm256_blend_epi32(pair(4), pair(6), 0xcc), 0xf0));
}

#if defined(KERNELS_AVXVNNI)

constexpr bool kHasNarrowPartials = false;
constexpr int kSignedOffset = 128;

INLINE Ints partial_dot(Ints partial, Words weights, Words inputs) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(partial), __m256i(weights), __m256i(inputs)));
}

#else

// Partial sums stay in 16 bits, which saves a multiplication for every four weights.
constexpr bool kHasNarrowPartials = true;
constexpr int kSignedOffset = 0;

INLINE Ints partial_dot(Ints partial, Words weights, Words inputs) {
    // GCC would otherwise postpone the additions, and run out of registers.
    return Ints(in_register(Shorts(partial) +
                            Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)))));
}

// An offset would saturate the 16-bit pairs, so each weight's sign moves to its input.
INLINE Ints signed_dot(Ints partial, Words weights, Words inputs) {
    return partial_dot(partial, Words(_mm256_abs_epi8(__m256i(weights))),
                       Words(_mm256_sign_epi8(__m256i(inputs), __m256i(weights))));
}

INLINE int32_t make_partial(int32_t low, int32_t high) {
    return static_cast<int32_t>(static_cast<uint32_t>(high) << 16 | static_cast<uint16_t>(low));
}

INLINE Ints make_scale(Ints factors) {
    const Words low_halves = Words{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x01000100;
    return Ints(look_up(Words(factors), low_halves));
}

INLINE Ints add_scaled(Ints total, Ints partial, Ints scale) {
    return in_register(total + Ints(_mm256_madd_epi16(__m256i(partial), __m256i(scale))));
}

#endif

}  // namespace localspec
