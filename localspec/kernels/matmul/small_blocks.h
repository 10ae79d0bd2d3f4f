// The quantized types with blocks of 32 weights.
//
// Each format's `add_block` unpacks one block of a panel into registers, and then adds its product
// with each row's inputs to that row's sums.
#pragma once

#include "ggml_api.h"
#include "matmul/inputs.h"
#include "matmul/panel.h"

namespace localspec {

// Multiplies by weights that are unsigned, and within 16 of their offset.
template <class Input>
INLINE void add_offset_block(const Words (&weights)[8], Floats scale, const Input* inputs, int rows,
                             Floats* sums) {
    for (int r = 0; r < rows; r++) {
        const Ints partial =
            partial_dot<8>(Ints(load_everywhere(inputs[r].shares)), weights, inputs[r].values);
        const Ints total = add_scaled(Ints{}, partial, make_scale(splat(1)));
        sums[r] = fma(to_floats(total), scale * inputs[r].scale, sums[r]);
    }
}

template <class Input>
INLINE void add_signed_block(const Words (&weights)[8], Floats scale, const Input* inputs, int rows,
                             Floats* sums) {
    for (int r = 0; r < rows; r++) {
        const Ints total = signed_dot(inputs[r].shares[0], weights, inputs[r].values);
        sums[r] = fma(to_floats(total), scale * inputs[r].scale, sums[r]);
    }
}

// Multiplies by weights below 32, whose scale and minimum are the halves of one word.
template <class Input>
INLINE void add_minimum_block(const Words (&weights)[8], Words halves, const Input* inputs,
                              int rows, Floats* sums) {
    const Floats scale = widen_half(halves, 0);
    const Floats minimum = widen_half(halves, 1);
    for (int r = 0; r < rows; r++) {
        Ints total{};
        UNROLLED
        for (int i = 0; i < 8; i += 4) {
            const Ints partial = partial_dot<4>(Ints{}, weights + i, inputs[r].values + 4 * i);
            total = add_scaled(total, partial, make_scale(splat(1)));
        }
        const Floats sum = fma(minimum, splat(inputs[r].shares[0]), sums[r]);
        sums[r] = fma(to_floats(total), scale * inputs[r].scale, sum);
    }
}

// Bit k of `bits` becomes the fifth bit of weight k.
INLINE void add_fifth_bits(Words bits, Words (&weights)[8]) {
    // The product holds four copies of a nibble, each seven bits above the last.
    UNROLLED
    for (int i = 0; i < 8; i++) weights[i] |= (bits >> 4 * i & 15) * 0x02040810U & 0x10101010U;
}

struct Q4_0 : Layout<block_q4_0, 32> {
    using Input = QuantizedInput<32, 32, FixedOffset<8>>;

    static INLINE void add_block(PanelBlock<Q4_0> block, const Input* inputs, int rows,
                                 Floats* sums) {
        Words weights[8];
        block.prefetch();
        unpack_nibbles(block, 0, weights);
        add_offset_block(weights, block.odd_half(), inputs, rows, sums);
    }
};

struct Q4_1 : Layout<block_q4_1, 32> {
    using Input = QuantizedInput<32, 32, GroupMinimum>;

    static INLINE void add_block(PanelBlock<Q4_1> block, const Input* inputs, int rows,
                                 Floats* sums) {
        Words weights[8];
        block.prefetch();
        unpack_nibbles(block, 1, weights);
        add_minimum_block(weights, block.word(0), inputs, rows, sums);
    }
};

struct Q5_0 : Layout<block_q5_0, 32> {
    using Input = QuantizedInput<32, 32, FixedOffset<16>>;

    static INLINE void add_block(PanelBlock<Q5_0> block, const Input* inputs, int rows,
                                 Floats* sums) {
        Words weights[8];
        block.prefetch();
        unpack_nibbles(block, 1, weights);
        add_fifth_bits(block.word(0), weights);
        add_offset_block(weights, block.odd_half(), inputs, rows, sums);
    }
};

struct Q5_1 : Layout<block_q5_1, 32> {
    using Input = QuantizedInput<32, 32, GroupMinimum>;

    static INLINE void add_block(PanelBlock<Q5_1> block, const Input* inputs, int rows,
                                 Floats* sums) {
        Words weights[8];
        block.prefetch();
        unpack_nibbles(block, 2, weights);
        add_fifth_bits(block.word(1), weights);
        add_minimum_block(weights, block.word(0), inputs, rows, sums);
    }
};

struct Q8_0 : Layout<block_q8_0, 32> {
    using Input = QuantizedInput<32, 32, Signed>;

    static INLINE void add_block(PanelBlock<Q8_0> block, const Input* inputs, int rows,
                                 Floats* sums) {
        Words weights[8];
        block.prefetch();
        UNROLLED
        for (int i = 0; i < 8; i++) weights[i] = block.word(i);
        add_signed_block(weights, block.odd_half(), inputs, rows, sums);
    }
};

struct IQ4_NL : Layout<block_iq4_nl, 32> {
    using Input = QuantizedInput<32, 32, Signed>;

    static INLINE void add_block(PanelBlock<IQ4_NL> block, const Input* inputs, int rows,
                                 Floats* sums) {
        Words weights[8];
        block.prefetch();
        unpack_nibbles(block, 0, weights);
        UNROLLED
        for (Words& word : weights) word = look_up(kNonlinearValues, word);
        add_signed_block(weights, block.odd_half(), inputs, rows, sums);
    }
};

struct MXFP4 : Layout<block_mxfp4, 32> {
    using Input = QuantizedInput<32, 32, FixedOffset<12>>;
    // These are the 4-bit floats, doubled and then raised by 12.
    static constexpr int8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                          12, 11, 10, 9,  8,  6,  4,  0};

    static INLINE void add_block(PanelBlock<MXFP4> block, const Input* inputs, int rows,
                                 Floats* sums) {
        Words weights[8];
        block.prefetch();
        unpack_nibbles(block, 0, weights);
        UNROLLED
        for (Words& word : weights) word = look_up(kTable, word);
        // The odd byte is a float's exponent. Scales below 2^-126 become 0.
        const Ints exponent = larger((load_bytes(block.odd_bytes()) & 255) - 1, Ints{});
        add_offset_block(weights, Floats(exponent << 23), inputs, rows, sums);
    }
};

}  // namespace localspec
