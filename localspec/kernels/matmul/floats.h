// The floating-point types, taken in blocks of 32 weights. Their inputs are not rounded.
#pragma once

#include "matmul/panel.h"

namespace localspec {

struct FloatInput {
    float values[32];

    INLINE void fill(const float* from) { std::memcpy(values, from, sizeof values); }
};

// A format's `weight` gives one weight of each of the panel's rows.
template <class Format, class Value>
struct FloatBlocks : Layout<Value[32], 32> {
    using Input = FloatInput;
    static constexpr int kHeld = 8;  // So many weights of each row are in registers at once.

    static INLINE void add_block(PanelBlock<Format> block, const Input* inputs, int rows,
                                 Floats* sums) {
        UNROLLED
        for (int first = 0; first < 32; first += kHeld) {
            Floats weights[kHeld];
            block.prefetch(first / kHeld, 32 / kHeld);
            UNROLLED
            for (int i = 0; i < kHeld; i++) weights[i] = Format::weight(block, first + i);
            for (int r = 0; r < rows; r++) {
                // Two short chains keep the multipliers busy even when there is only one row.
                const float* values = inputs[r].values + first;
                Floats chains[2] = {weights[0] * values[0], weights[1] * values[1]};
                UNROLLED
                for (int i = 2; i < kHeld; i++)
                    chains[i % 2] = fma(weights[i], splat(values[i]), chains[i % 2]);
                sums[r] += chains[0] + chains[1];
            }
        }
    }
};

struct F32 : FloatBlocks<F32, float> {
    static INLINE Floats weight(PanelBlock<F32> block, int index) {
        return Floats(block.word(index));
    }
};

struct F16 : FloatBlocks<F16, uint16_t> {
    static constexpr bool kSplitsHalves = true;

    static INLINE Floats weight(PanelBlock<F16> block, int index) {
        return widen_halves(load<Halves>(block.data + index * sizeof(Halves)));
    }
};

struct BF16 : FloatBlocks<BF16, uint16_t> {
    static INLINE Floats weight(PanelBlock<BF16> block, int index) {
        const Words pair = block.word(index / 2);
        return Floats(index % 2 ? pair & 0xffff0000 : pair << 16);
    }
};

}  // namespace localspec
