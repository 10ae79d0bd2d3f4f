// The quantized types with blocks of 256 weights that are stored one by one.
//
// Vector i of a block is vector i % 8 of sub-block i / 8, which has 32 weights.

#include "formats/format.h"

namespace localspec {
namespace {

INLINE Ints byte_of(Words words, int index) { return Ints(words >> 8 * index & 255); }

// Eight words hold a field of kBits for each weight of 8 / kBits sub-blocks. It goes to bit `to`.
template <int kBits, class Block>
INLINE Words field(Block block, int first_word, int i, int to = 0) {
    constexpr int kFields = 8 / kBits;
    return byte_bits<kBits>(block.word(first_word + i / 8 / kFields * 8 + i % 8),
                            i / 8 % kFields * kBits, to);
}

// Words 0 to 3 hold a scale and a minimum for each group, 4 to 19 the weights, and 20 the halves.
struct Q2_K : Layout<GGML_TYPE_Q2_K, block_q2_K>, IntegerScales<16, GroupMinimum<3>> {
    using Block = StripBlock<Q2_K>;

    static INLINE Words weights(Block block, int i) { return field<2>(block, 4, i); }
    static INLINE Ints scale(Block block, int group) { return Ints(block.bits(0, 8 * group, 4)); }
    static INLINE Ints minimum(Block block, int group) {
        return Ints(block.bits(0, 8 * group + 4, 4));
    }
    static INLINE Floats block_scale(Block block) { return widen_half(block.word(20), 0); }
    static INLINE Floats minimum_scale(Block block) { return widen_half(block.word(20), 1); }
};

// Words 0 to 7 hold the third bits, 8 to 23 the low bits, and 24 to 26 the 6-bit scales.
struct Q3_K : Layout<GGML_TYPE_Q3_K, block_q3_K, false>, IntegerScales<16, FixedOffset<4>> {
    using Block = StripBlock<Q3_K>;

    static INLINE Words weights(Block block, int i) {
        return field<2>(block, 8, i) | field<1>(block, 0, i, 2);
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
    using Block = StripBlock<Format>;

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
struct Q4_K : Layout<GGML_TYPE_Q4_K, block_q4_K>,
              IntegerScales<32, GroupMinimum<15>>,
              SixBitScales<Q4_K> {
    static constexpr int kParts = 4, kPartWords = 8;

    static INLINE Words weights(Block block, int i) { return field<4>(block, 4, i); }
};

// Words 4 to 11 hold the fifth bits, and 12 to 43 the low bits.
struct Q5_K : Layout<GGML_TYPE_Q5_K, block_q5_K>,
              IntegerScales<32, GroupMinimum<31>>,
              SixBitScales<Q5_K> {
    static INLINE Words weights(Block block, int i) {
        return field<4>(block, 12, i) | field<1>(block, 4, i, 4);
    }
};

// Words 0 to 31 hold the low bits, 32 to 47 the high bits, and 48 to 51 the signed scales.
struct Q6_K : Layout<GGML_TYPE_Q6_K, block_q6_K, false>, IntegerScales<16, FixedOffset<32>> {
    using Block = StripBlock<Q6_K>;

    static INLINE Words weights(Block block, int i) {
        return byte_bits<4>(block.word(i / 32 * 16 + i % 16), i / 16 % 2 * 4) |
               field<2>(block, 32, i, 4);
    }
    static INLINE Ints scale(Block block, int group) {
        return Ints(block.word(48 + group / 4) << (24 - group % 4 * 8)) >> 24;
    }
    static INLINE Floats block_scale(Block block) { return block.odd_half(); }
};

// Word 0 holds a half and the scales' high bits, 1 their low bits, and 2 to 33 the weights.
struct IQ4_XS : Layout<GGML_TYPE_IQ4_XS, block_iq4_xs>, IntegerScales<32, Signed> {
    using Block = StripBlock<IQ4_XS>;
    static constexpr int kParts = 8, kPartWords = 4;

    static INLINE Words weights(Block block, int i) {
        return look_up(kNonlinearValues, nibbles(block, 2 + i / 8 * 4, i % 8));
    }
    static INLINE Ints scale(Block block, int group) {
        return Ints(block.bits(1, 4 * group, 4) | block.bits(0, 16 + 2 * group, 2) << 4) - 32;
    }
    static INLINE Floats block_scale(Block block) { return widen_half(block.word(0), 0); }
};

// The ternary types have only the block's scale. Two bits can also hold a weight of 2.
struct Ternary : IntegerScales<128, FixedOffset<1, 2>> {
    template <class Block>
    static INLINE Ints scale(Block /*block*/, int /*group*/) {
        return splat(1);
    }
    template <class Block>
    static INLINE Floats block_scale(Block block) {
        return block.odd_half();
    }
};

struct TQ2_0 : Layout<GGML_TYPE_TQ2_0, block_tq2_0, false>, Ternary {
    static constexpr int kParts = 2, kPartWords = 8;

    static INLINE Words weights(StripBlock<TQ2_0> block, int i) { return field<2>(block, 0, i); }
};

// A byte is a fraction in base 3. Words 0 to 7 give five digits each, as do 8 to 11, and 12 four.
struct TQ1_0 : Layout<GGML_TYPE_TQ1_0, block_tq1_0, false>, Ternary {
    static constexpr int8_t kOneThird = 85 - 128, kTwoThirds = 170 - 128;

    static INLINE void decode(StripBlock<TQ1_0> block, Words (&words)[64]) {
        decode_digits<8, 5>(block, 0, words);
        decode_digits<4, 5>(block, 8, words + 40);
        decode_digits<1, 4>(block, 12, words + 60);
    }

    template <int kCount, int kDigits>
    static INLINE void decode_digits(StripBlock<TQ1_0> block, int first_word, Words* to) {
        for (int word = 0; word < kCount; word++) {
            // Comparisons are signed, so bytes are lowered by 128. Tripling keeps that offset.
            auto fraction = Bytes(block.word(first_word + word) ^ 0x80808080);
            UNROLLED
            for (int digit = 0; digit < kDigits; digit++, fraction += fraction + fraction) {
                const auto lowered = SignedBytes(fraction);
                to[digit * kCount + word] = Words(-(lowered > kOneThird) - (lowered > kTwoThirds));
            }
        }
    }
};

}  // namespace

const Kernel* super_block_kernel(ggml_type type) {
    return kernel_among<Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, TQ1_0, TQ2_0>(type);
}

}  // namespace localspec
