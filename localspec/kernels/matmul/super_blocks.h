// The quantized types with blocks of 256 weights, in groups that each have an integer scale.
//
// A format's `unpack` gives one sub-block of 32 weights, and `scale` and `minimum` give those of a
// group. Sums stay integers for a whole block.
#pragma once

#include "ggml_api.h"
#include "matmul/inputs.h"
#include "matmul/panel.h"

namespace localspec {

constexpr int kSubBlocks = 8;

INLINE Ints byte_of(Words words, int index) { return Ints(words >> 8 * index & 255); }

// kWordsADot is the most words of weights whose `partial_dot` is sure to fit.
template <class Format, class Block, int kGroupValues, class Offset, int kWordsADot>
struct SuperBlocks : Layout<Block, 256, false> {
    using Input = QuantizedInput<256, kGroupValues, Offset>;
    static constexpr int kGroups = 256 / kGroupValues;

    static INLINE void add_block(PanelBlock<Format> block, const Input* inputs, int rows,
                                 Floats* sums) {
        Ints totals[kTileRows];
        UNROLLED
        for (int sub = 0; sub < kSubBlocks; sub++) {
            Words weights[8];
            Ints scales[32 / kGroupValues];
            block.prefetch(sub, kSubBlocks);
            Format::unpack(block, sub, weights);
            UNROLLED
            for (int i = 0; i < 32 / kGroupValues; i++) {
                scales[i] = Format::scale(block, 32 * sub / kGroupValues + i);
            }
            for (int r = 0; r < rows; r++) {
                totals[r] =
                    add_sub_block(sub ? totals[r] : Ints{}, weights, scales, inputs[r], sub);
            }
        }
        const Floats scale = Format::block_scale(block);
        if constexpr (std::is_same_v<Offset, GroupMinimum>) {
            Floats minimums[kGroups];
            UNROLLED
            for (int g = 0; g < kGroups; g++) minimums[g] = to_floats(Format::minimum(block, g));
            const Floats minimum_scale = -Format::minimum_scale(block);
            for (int r = 0; r < rows; r++) {
                Floats below = minimums[0] * inputs[r].shares[0];
                UNROLLED
                for (int g = 1; g < kGroups; g++)
                    below = fma(minimums[g], splat(inputs[r].shares[g]), below);
                sums[r] = fma(to_floats(totals[r]), scale * inputs[r].scale,
                              fma(below, minimum_scale, sums[r]));
            }
        } else {
            for (int r = 0; r < rows; r++)
                sums[r] = fma(to_floats(totals[r]), scale * inputs[r].scale, sums[r]);
        }
    }

    static INLINE Ints add_sub_block(Ints total, const Words (&weights)[8], const Ints* scales,
                                     const Input& input, int sub) {
        const int8_t* values = input.values + 32 * sub;
        if constexpr (std::is_same_v<Offset, Signed>) {
            return total + scales[0] * signed_dot(input.shares[sub], weights, values);
        } else {
            UNROLLED
            for (int word = 0; word < 8; word += kWordsADot) {
                const int group = 4 * word / kGroupValues;
                Ints partial{};
                if constexpr (!std::is_same_v<Offset, GroupMinimum>) {
                    partial = Ints(load_everywhere(input.shares + 32 * sub / kGroupValues + group));
                }
                partial = partial_dot<kWordsADot>(partial, weights + word, values + 4 * word);
                total = add_scaled(total, partial, make_scale(scales[group]));
            }
            return total;
        }
    }
};

// Words 0 to 3 hold a scale and a minimum for each group, 4 to 19 the weights, and 20 the halves.
struct Q2_K : SuperBlocks<Q2_K, block_q2_K, 16, GroupMinimum, 4> {
    using Block = PanelBlock<Q2_K>;

    static INLINE void unpack(Block block, int sub, Words (&weights)[8]) {
        UNROLLED
        for (int i = 0; i < 8; i++)
            weights[i] = byte_bits<2>(block.word(4 + sub / 4 * 8 + i), sub % 4 * 2);
    }
    static INLINE Ints scale(Block block, int group) {
        return byte_of(block.word(group / 4), group % 4) & 15;
    }
    static INLINE Ints minimum(Block block, int group) {
        return byte_of(block.word(group / 4), group % 4) >> 4;
    }
    static INLINE Floats block_scale(Block block) { return widen_half(block.word(20), 0); }
    static INLINE Floats minimum_scale(Block block) { return widen_half(block.word(20), 1); }
};

// Words 0 to 7 hold the third bits, 8 to 23 the low bits, and 24 to 26 the 6-bit scales.
struct Q3_K : SuperBlocks<Q3_K, block_q3_K, 16, FixedOffset<4>, 4> {
    using Block = PanelBlock<Q3_K>;

    static INLINE void unpack(Block block, int sub, Words (&weights)[8]) {
        UNROLLED
        for (int i = 0; i < 8; i++) {
            weights[i] = byte_bits<2>(block.word(8 + sub / 4 * 8 + i), sub % 4 * 2) |
                         byte_bits<1>(block.word(i), sub, 2);
        }
    }
    static INLINE Ints scale(Block block, int group) {
        const Words low = byte_bits<4>(block.word(24 + group / 4 % 2), group / 8 * 4);
        return byte_of(low | byte_bits<2>(block.word(26), group / 4 * 2, 4), group % 4) - 32;
    }
    static INLINE Floats block_scale(Block block) { return block.odd_half(); }
};

// Q4_K and Q5_K begin alike: word 0 holds the halves, and 1 to 3 the 6-bit scales and minimums.
template <class Format>
struct SixBitScales {
    using Block = PanelBlock<Format>;

    static INLINE Ints six_bits(Block block, int is_minimum, int group) {
        const Words own = block.word(1 + is_minimum);
        const Words later = byte_bits<4>(block.word(3), 4 * is_minimum) | byte_bits<2>(own, 6, 4);
        return group < 4 ? Ints(own >> 8 * group & 63) : byte_of(later, group - 4);
    }
    static INLINE Ints scale(Block block, int group) { return six_bits(block, 0, group); }
    static INLINE Ints minimum(Block block, int group) { return six_bits(block, 1, group); }
    static INLINE Floats block_scale(Block block) { return widen_half(block.word(0), 0); }
    static INLINE Floats minimum_scale(Block block) { return widen_half(block.word(0), 1); }
};

// Words 4 to 35 hold the weights.
struct Q4_K : SuperBlocks<Q4_K, block_q4_K, 32, GroupMinimum, 8>, SixBitScales<Q4_K> {
    static INLINE void unpack(Block block, int sub, Words (&weights)[8]) {
        UNROLLED
        for (int i = 0; i < 8; i++)
            weights[i] = byte_bits<4>(block.word(4 + sub / 2 * 8 + i), sub % 2 * 4);
    }
};

// Words 4 to 11 hold the fifth bits, and 12 to 43 the low bits.
struct Q5_K : SuperBlocks<Q5_K, block_q5_K, 32, GroupMinimum, 4>, SixBitScales<Q5_K> {
    static INLINE void unpack(Block block, int sub, Words (&weights)[8]) {
        UNROLLED
        for (int i = 0; i < 8; i++) {
            weights[i] = byte_bits<4>(block.word(12 + sub / 2 * 8 + i), sub % 2 * 4) |
                         byte_bits<1>(block.word(4 + i), sub, 4);
        }
    }
};

// Words 0 to 31 hold the low bits, 32 to 47 the high bits, and 48 to 51 the signed scales.
struct Q6_K : SuperBlocks<Q6_K, block_q6_K, 16, FixedOffset<32>, 4> {
    using Block = PanelBlock<Q6_K>;

    static INLINE void unpack(Block block, int sub, Words (&weights)[8]) {
        const int half = sub / 4;
        const int quarter = sub % 4;
        UNROLLED
        for (int i = 0; i < 8; i++) {
            weights[i] =
                byte_bits<4>(block.word(16 * half + quarter % 2 * 8 + i), quarter / 2 * 4) |
                byte_bits<2>(block.word(32 + 8 * half + i), 2 * quarter, 4);
        }
    }
    static INLINE Ints scale(Block block, int group) {
        return Ints(block.word(48 + group / 4) << (24 - group % 4 * 8)) >> 24;
    }
    static INLINE Floats block_scale(Block block) { return block.odd_half(); }
};

// Word 0 holds a half and the scales' high bits, 1 their low bits, and 2 to 33 the weights.
struct IQ4_XS : SuperBlocks<IQ4_XS, block_iq4_xs, 32, Signed, 8> {
    using Block = PanelBlock<IQ4_XS>;

    static INLINE void unpack(Block block, int sub, Words (&weights)[8]) {
        unpack_nibbles(block, 2 + 4 * sub, weights);
        UNROLLED
        for (Words& word : weights) word = look_up(kNonlinearValues, word);
    }
    static INLINE Ints scale(Block block, int group) {
        return Ints((block.word(1) >> 4 * group & 15) | (block.word(0) >> (12 + 2 * group) & 48)) -
               32;
    }
    static INLINE Floats block_scale(Block block) { return widen_half(block.word(0), 0); }
};

}  // namespace localspec
