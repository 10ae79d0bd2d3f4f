// Inputs as the quantized kernels take them: 8-bit values with a scale for each block.
#pragma once

#include "simd/simd.h"

namespace localspec {

// A tile is the rows of a batch that take one pass over a panel together.
constexpr int kTileRows = 32;

// Stored weights differ from true ones by an offset, whose share of a dot product depends only on
// the sum of the inputs. Each group of inputs carries that share, in one of the following forms.

// Weights are kOffset too high, and the share starts a `partial_dot`.
template <int kOffset>
struct FixedOffset {
    using Share = int32_t;
    static Share share(int low, int high, float /*scale*/) {
        return make_partial(-kOffset * low, -kOffset * high);
    }
};

// Weights are signed, and the share starts a `signed_dot`.
struct Signed {
    using Share = int32_t;
    static Share share(int low, int high, float /*scale*/) { return -kSignedOffset * (low + high); }
};

// Each group of weights has a minimum of its own, which multiplies the share.
struct GroupMinimum {
    using Share = float;
    static Share share(int low, int high, float scale) {
        return scale * static_cast<float>(low + high);
    }
};

template <int kValues, int kGroupValues, class Offset>
struct QuantizedInput {
    int8_t values[kValues];
    float scale;  // It is not finite if any value was not, so that the result shows it.
    typename Offset::Share shares[kValues / kGroupValues];

    INLINE void fill(const float* from) {
        Ints sizes{};
        for (int i = 0; i < kValues; i += kLanes)
            sizes = larger(sizes, magnitude_bits(load<Floats>(from + i)));
        const auto largest = bit_cast<float>(largest_lane(sizes));
        scale = largest / 127;
        const float inverse = largest > 1e-30F ? 127 / largest : 0;
        for (int group = 0; group < kValues / kGroupValues; group++) {
            Words sums{};
            UNROLLED
            for (int i = 0; i < kGroupValues; i += kLanes) {
                const int at = group * kGroupValues + i;
                const Ints rounded = nearest(load<Floats>(from + at) * inverse);
                store_bytes(values + at, rounded);
                sums += Words(rounded);
            }
            // Lane 0 gets the sum of each word's bytes 0 and 1, and lane 2 that of bytes 2 and 3.
            sums = fold<(kLanes - 1) & ~2>(sums, [](Words a, Words b) { return a + b; });
            shares[group] =
                Offset::share(static_cast<int16_t>(sums[0]), static_cast<int16_t>(sums[2]), scale);
        }
    }
};

// Adds the products of kCount words of weights with as many words of inputs.
template <int kCount>
INLINE Ints partial_dot(Ints partial, const Words* weights, const int8_t* inputs) {
    UNROLLED
    for (int i = 0; i < kCount; i++) {
        partial = partial_dot(partial, weights[i], load_everywhere(inputs + 4 * i));
    }
    return partial;
}

INLINE Ints signed_dot(int32_t share, const Words (&weights)[8], const int8_t* inputs) {
    Ints total = kSignedOffset ? splat(share) : Ints{};
    UNROLLED
    for (int i = 0; i < 8; i++)
        total = signed_dot(total, weights[i], load_everywhere(inputs + 4 * i));
    return total;
}

// Takes kCount bits from each byte, starting at bit `from`, and leaves them at bit `to`.
template <int kCount>
INLINE Words byte_bits(Words words, int from, int to = 0) {
    const Words moved = from >= to ? words >> (from - to) : words << (to - from);
    return moved & (((1U << kCount) - 1) << to) * 0x01010101U;
}

// Unpacks 32 four-bit values from four words, of which the low nibbles hold the first 16.
template <class Block>
INLINE void unpack_nibbles(const Block& block, int first_word, Words (&weights)[8]) {
    UNROLLED
    for (int i = 0; i < 8; i++)
        weights[i] = byte_bits<4>(block.word(first_word + i % 4), i / 4 * 4);
}

// IQ4_NL and IQ4_XS index these values.
constexpr int8_t kNonlinearValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};

}  // namespace localspec
