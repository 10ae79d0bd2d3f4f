// The vector layer in plain C++. It defines what the other instruction sets must compute.
#pragma once

#include <cmath>

#include "simd/vector.h"

namespace localspec {

// Computes a * b + c with one rounding.
INLINE Floats fma(Floats a, Floats b, Floats c) {
    for (int i = 0; i < kLanes; i++) c[i] = std::fma(a[i], b[i], c[i]);
    return c;
}

// Rounds to the nearest integer. A value that no integer holds gives an unspecified result.
INLINE Ints nearest(Floats values) {
    Ints result{};
    for (int i = 0; i < kLanes; i++) result[i] = static_cast<int32_t>(std::lrint(values[i]));
    return result;
}

INLINE Floats widen_halves(Halves halves) {
    Floats result{};
    for (int i = 0; i < kLanes; i++) {
        const int exponent = halves[i] >> 10 & 31;
        const int fraction = halves[i] & 1023;
        float size = std::ldexp(static_cast<float>(fraction), -24);
        if (exponent) size = std::ldexp(static_cast<float>(1024 + fraction), exponent - 25);
        if (exponent == 31) size = fraction ? NAN : INFINITY;
        result[i] = halves[i] >> 15 ? -size : size;
    }
    return result;
}

// Tells whether a comparison held in any lane.
INLINE bool any(Ints truths) { return truths[0] | truths[1] | truths[2] | truths[3]; }

// Loads one signed byte into each lane.
INLINE Ints load_bytes(const void* from) {
    Ints result{};
    for (int i = 0; i < kLanes; i++) result[i] = +static_cast<const int8_t*>(from)[i];
    return result;
}

// Stores one signed byte from each lane.
INLINE void store_bytes(int8_t* to, Ints values) {
    for (int i = 0; i < kLanes; i++) to[i] = static_cast<int8_t>(values[i]);
}

// Loads each quad, a group of four lanes, from `stride` bytes after the one before it.
INLINE Words load_quads(const char* from, size_t /*stride*/) { return load<Words>(from); }

// Replaces each byte, which is below 16, with that byte of the same quad of `tables`.
INLINE Words look_up(Words tables, Words indices) {
    Bytes result{};
    for (int i = 0; i < kVectorBytes; i++) result[i] = Bytes(tables)[Bytes(indices)[i]];
    return Words(result);
}

// Each lane gets the entry that its own index names.
INLINE Words gather(const uint32_t* table, const uint32_t* indices) {
    Words result{};
    for (int i = 0; i < kLanes; i++) result[i] = table[indices[i]];
    return result;
}

// An instruction set may keep a partial sum as two 16-bit halves, one for bytes 0 and 1 and one for
// bytes 2 and 3. Each half must then end within 16 bits, though it may wrap on the way. It defines
// the functions at the start of simd.h for itself.
constexpr bool kHasNarrowPartials = false;
// An instruction set that multiplies only unsigned weights adds this to signed ones.
constexpr int kSignedOffset = 0;

// Adds the four products of each lane's bytes, for weights from 0 to 127 and signed inputs. The
// result is a partial sum, which only `add_scaled` may read.
INLINE Ints partial_dot(Ints partial, Words weights, Words inputs) {
    for (int i = 0; i < kVectorBytes; i++)
        partial[i / 4] += SignedBytes(weights)[i] * SignedBytes(inputs)[i];
    return partial;
}

}  // namespace localspec
