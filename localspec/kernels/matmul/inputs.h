// Inputs as the quantized kernels take them: 8-bit values with a scale for each block.
#pragma once

#include "simd/simd.h"

namespace localspec {

// Stored weights differ from true ones by an offset, whose share of a dot product depends only on
// the sum of the inputs. Each run of inputs carries that share, in one of the following forms.
// kLargest is the largest size of a weight, less its offset if the share starts the partial sum.

// Weights lie between 0 and 2 * kOffset, and are kOffset too high.
template <int kOffset, int kLargestSize = kOffset>
struct FixedOffset {
    using Share = int32_t;
    static constexpr int kLargest = kLargestSize;
    static constexpr bool kStartsPartial = true, kIsSigned = false, kHasMinimums = false;

    static Share share(int low, int high, float /*scale*/) {
        return make_partial(-kOffset * low, -kOffset * high);
    }
};

struct Signed : FixedOffset<kSignedOffset, 128> {
    static constexpr bool kStartsPartial = kSignedOffset != 0, kIsSigned = true;
};

// Each group of weights has a minimum of its own, which multiplies the share.
template <int kLargestWeight>
struct GroupMinimum {
    using Share = float;
    static constexpr int kLargest = kLargestWeight;
    static constexpr bool kStartsPartial = false, kIsSigned = false, kHasMinimums = true;

    static Share share(int low, int high, float scale) {
        return scale * static_cast<float>(low + high);
    }
};

// Some formats give the bytes of a word to weights that are kStride apart, and so must the inputs.
template <int kValues, int kRunValues, class Offset, int kStride = 1>
struct QuantizedInput {
    int8_t values[kValues];
    float scale;  // It is not finite if any value was not, so that the result shows it.
    typename Offset::Share shares[kValues / kRunValues];

    INLINE void fill(const float* from) {
        float reordered[kValues];
        if constexpr (kStride > 1) {
            for (int i = 0; i < kValues; i++)
                reordered[i] = from[i - i % (4 * kStride) + i % 4 * kStride + i / 4 % kStride];
            from = reordered;
        }
        Ints sizes{};
        for (int i = 0; i < kValues; i += kLanes)
            sizes = larger(sizes, magnitude_bits(load<Floats>(from + i)));
        const auto largest = bit_cast<float>(largest_lane(sizes));
        scale = largest / 127;
        const float inverse = largest > 1e-30F ? 127 / largest : 0;
        for (int run = 0; run < kValues / kRunValues; run++) {
            Words sums{};
            UNROLLED
            for (int i = 0; i < kRunValues; i += kLanes) {
                const int at = run * kRunValues + i;
                const Ints rounded = nearest(load<Floats>(from + at) * inverse);
                store_bytes(values + at, rounded);
                sums += Words(rounded);
            }
            // Lane 0 gets the sum of each word's bytes 0 and 1, and lane 2 that of bytes 2 and 3.
            sums = fold<(kLanes - 1) & ~2>(sums, [](Words a, Words b) { return a + b; });
            shares[run] =
                Offset::share(static_cast<int16_t>(sums[0]), static_cast<int16_t>(sums[2]), scale);
        }
    }
};

}  // namespace localspec
