// The vector layer that every kernel is written over: one instruction set, and what follows from
// it.
#pragma once

#include <type_traits>
#include <utility>

#if defined(KERNELS_AVX512)
#include "simd/avx512.h"
#elif defined(KERNELS_AVX2) || defined(KERNELS_AVXVNNI)
#include "simd/avx2.h"
#elif defined(KERNELS_NEON)
#include "simd/neon.h"
#else
#include "simd/reference.h"
#endif

namespace localspec {

#if !defined(KERNELS_AVX2)

// This is `partial_dot` for signed weights, to each of which it adds kSignedOffset. No input is
// -128.
INLINE Ints signed_dot(Ints partial, Words weights, Words inputs) {
    return partial_dot(partial, weights ^ kSignedOffset * 0x01010101U, inputs);
}

// Makes one lane of a partial sum from its two halves.
INLINE int32_t make_partial(int32_t low, int32_t high) { return low + high; }

// Prepares 16-bit factors for `add_scaled`.
INLINE Ints make_scale(Ints factors) { return factors; }

INLINE Ints add_scaled(Ints total, Ints partial, Ints scale) { return total + partial * scale; }

#endif

template <class Vector>
INLINE Vector larger(Vector a, Vector b) {
    return a > b ? a : b;
}

// These integers order as the magnitudes do, with infinity and then NaN above all others.
INLINE Ints magnitude_bits(Floats values) { return Ints(values) & INT32_MAX; }
constexpr int32_t kInfinityBits = 0x7f800000;

template <int (*kSource)(int), class Vector, int... kLane>
INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...> /*lanes*/) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
    using Indices = std::conditional_t<std::is_same_v<Vector, Shorts>, Shorts, Ints>;
    return __builtin_shuffle(a, b, Indices{kSource(kLane)...});
#endif
}

// Lane i of the result is lane kSource(i) of `a` followed by `b`.
template <int (*kSource)(int), class Vector>
INLINE Vector shuffle(Vector a, Vector b) {
    return shuffle<kSource>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int kDistance>
constexpr int partner(int lane) {
    return lane ^ kDistance;
}

// Combines the lanes whose numbers differ only in the bits of kBits. Each of them gets the result.
template <int kBits = kLanes - 1, class Vector, class Combine>
INLINE Vector fold(Vector values, Combine combine) {
    if constexpr (kBits == 0) {
        return values;
    } else {
        const Vector others = shuffle<partner<kBits & -kBits>>(values, values);
        return fold<kBits&(kBits - 1)>(combine(values, others), combine);
    }
}

template <class Vector>
INLINE auto largest_lane(Vector values) {
    return fold(values, [](Vector a, Vector b) { return larger(a, b); })[0];
}

template <int kOdd>
constexpr int alternate_lanes(int lane) {
    return (lane & 2 ? kLanes : 0) + (lane & ~3) + lane % 2 * 2 + kOdd;
}

template <int kOdd>
constexpr int alternate_quads(int lane) {
    return (lane / 4 * 2 + kOdd) * 4 + lane % 4;
}

// Sums vectors in pairs, until each quad has a sum of its own lanes from each of four vectors.
INLINE Floats sum_within_quads(const Floats (&vectors)[4]) {
    const auto add = [](Floats a, Floats b) INLINE_LAMBDA {
        return shuffle<alternate_lanes<0>>(a, b) + shuffle<alternate_lanes<1>>(a, b);
    };
    return add(add(vectors[0], vectors[1]), add(vectors[2], vectors[3]));
}

// Quad i of the result is the sum of vector i's quads. Every vector is summed in the same order.
INLINE Floats sum_quads(Floats (&vectors)[kLanes / 4]) {
    UNROLLED
    for (int count = kLanes / 8; count > 0; count /= 2) {
        UNROLLED
        for (int i = 0; i < count; i++) {
            const Floats a = vectors[2 * i];
            const Floats b = vectors[2 * i + 1];
            vectors[i] = shuffle<alternate_quads<0>>(a, b) + shuffle<alternate_quads<1>>(a, b);
        }
    }
    return vectors[0];
}

constexpr int low_halves_first(int half) { return half % kLanes * 2 + half / kLanes; }

// Moves the low 16 bits of all lanes to the first half of the vector, and the high ones after them.
INLINE Words split_halves(Words words) {
    return Words(shuffle<low_halves_first>(Shorts(words), Shorts(words)));
}

// Widens the low (0) or the high (1) 16-bit float of each lane.
INLINE Floats widen_half(Words words, int which) {
    const Words split = split_halves(words);
    return widen_halves(
        load<Halves>(reinterpret_cast<const char*>(&split) + which * sizeof(Halves)));
}

// Replaces each x, which is at most 0, with e to that power. It is exactly 0 below -40, and for
// NaN. The vectors take each step together, since every step waits for the one before.
template <int kCount>
INLINE void exponentiate(Floats (&x)[kCount]) {
    // Adding this constant leaves the nearest integer in the low bits.
    const Floats rounder = splat(0x1.8p23F);
    Floats shifted[kCount], rest[kCount], series[kCount];
    const auto each = [](auto step) INLINE_LAMBDA {
        UNROLLED
        for (int i = 0; i < kCount; i++) step(i);
    };
    each([&](int i)
             INLINE_LAMBDA { shifted[i] = in_register(fma(x[i], splat(1.44269504F), rounder)); });
    // ln 2 comes in two parts, of which the first multiplies exactly.
    each([&](int i) INLINE_LAMBDA {
        const Floats exponent = shifted[i] - rounder;
        rest[i] = in_register(
            fma(exponent, splat(2.12194440e-4F), fma(exponent, splat(-0.693359375F), x[i])));
        series[i] = splat(1.0F / 720);
    });
    constexpr float kTerms[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
    UNROLLED
    for (const float term : kTerms)
        each([&](int i)
                 INLINE_LAMBDA { series[i] = in_register(fma(series[i], rest[i], splat(term))); });
    each([&](int i) INLINE_LAMBDA {
        x[i] = Floats((Words(series[i]) + (Words(shifted[i]) << 23)) & Words(x[i] > -40.0F));
    });
}

INLINE Floats tanh(Floats x) {
    Floats powers[] = {Floats(magnitude_bits(x)) * -2.0F};
    exponentiate(powers);
    const Floats decay = powers[0];
    const Floats size = (1.0F - decay) / (1.0F + decay);
    return Floats(Ints(size) | (Ints(x) & INT32_MIN));
}

}  // namespace localspec
