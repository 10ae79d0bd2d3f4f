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

// Loads the same four bytes into every lane.
INLINE Words load_everywhere(const void* from) { return load<uint32_t>(from) - Words{}; }

INLINE int unsigned_byte(uint32_t word, int index) {
    return static_cast<uint8_t>(word >> 8 * index);
}
INLINE int signed_byte(uint32_t word, int index) { return static_cast<int8_t>(word >> 8 * index); }

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Words look_up(const int8_t* table, Words indices) {
    Words result{};
    for (int i = 0; i < kLanes; i++) {
        for (int b = 0; b < 4; b++) {
            result[i] |= uint32_t{static_cast<uint8_t>(table[unsigned_byte(indices[i], b)])}
                         << 8 * b;
        }
    }
    return result;
}

// Adds the four products of each lane's bytes, for weights from 0 to 127 and signed inputs.
//
// The result is a partial sum, which only `add_scaled` may read. An instruction set may keep it as
// two 16-bit halves, one for bytes 0 and 1 and one for bytes 2 and 3. Each half must therefore end
// within 16 bits, though it may wrap on the way.
INLINE Ints partial_dot(Ints partial, Words weights, Words inputs) {
    for (int i = 0; i < kLanes; i++) {
        for (int b = 0; b < 4; b++) {
            partial[i] += signed_byte(weights[i], b) * signed_byte(inputs[i], b);
        }
    }
    return partial;
}

// Makes one lane of a partial sum from its two halves.
INLINE int32_t make_partial(int32_t low, int32_t high) { return low + high; }

// Prepares 16-bit factors for `add_scaled`.
INLINE Ints make_scale(Ints factors) { return factors; }

INLINE Ints add_scaled(Ints total, Ints partial, Ints scale) { return total + partial * scale; }

// Adds the four products of each lane's signed bytes, after adding kSignedOffset to each weight.
// No input is -128. The result is an ordinary sum.
constexpr int kSignedOffset = 0;
INLINE Ints signed_dot(Ints total, Words weights, Words inputs) {
    return partial_dot(total, weights, inputs);
}

}  // namespace localspec
