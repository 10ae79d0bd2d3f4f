// The quantized types with a float scale for every 16 to 128 weights.

#include "formats/format.h"

namespace localspec {
namespace {

// The block's odd bytes are the scale of all its groups.
struct OddScale {
    template <class Block>
    static INLINE Floats scale(Block block, int /*group*/) {
        return block.odd_half();
    }
};

// Word 0 holds the scale and the minimum.
struct ScaleAndMinimum {
    template <class Block>
    static INLINE Floats scale(Block block, int /*group*/) {
        return widen_half(block.word(0), 0);
    }
    template <class Block>
    static INLINE Floats minimum(Block block) {
        return widen_half(block.word(0), 1);
    }
};

// A word has a bit for each weight, which becomes its fifth. The low bits follow that word.
template <class Block>
INLINE Words five_bits(Block block, int first_word, int i) {
    return nibbles(block, first_word + 1, i) |
           (spread_bits(block.word(first_word), i) & 0x10101010);
}

// These are the 4-bit floats, doubled and then raised by 12.
constexpr int8_t kFloat4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// A bit stands for -1 or 1.
struct Q1_0 : Layout<GGML_TYPE_Q1_0, block_q1_0>,
              FloatScales<128, 32, FixedOffset<1>, 8>,
              OddScale {
    static constexpr int kParts = 4, kPartWords = 1;

    static INLINE Words weights(StripBlock<Q1_0> block, int i) {
        return byte_bits<1>(block.word(i / 8), i % 8, 1);
    }
};

struct Q2_0 : Layout<GGML_TYPE_Q2_0, block_q2_0>,
              FloatScales<64, 32, FixedOffset<1, 2>, 4>,
              OddScale {
    static INLINE Words weights(StripBlock<Q2_0> block, int i) {
        return byte_bits<2>(block.word(i / 4), i % 4 * 2);
    }
};

struct Q4_0 : Layout<GGML_TYPE_Q4_0, block_q4_0>, FloatScales<32, 32, FixedOffset<8>>, OddScale {
    static INLINE Words weights(StripBlock<Q4_0> block, int i) { return nibbles(block, 0, i); }
};

struct Q4_1 : Layout<GGML_TYPE_Q4_1, block_q4_1>,
              FloatScales<32, 32, GroupMinimum<15>>,
              ScaleAndMinimum {
    static INLINE Words weights(StripBlock<Q4_1> block, int i) { return nibbles(block, 1, i); }
};

struct Q5_0 : Layout<GGML_TYPE_Q5_0, block_q5_0>, FloatScales<32, 32, FixedOffset<16>>, OddScale {
    static INLINE Words weights(StripBlock<Q5_0> block, int i) { return five_bits(block, 0, i); }
};

struct Q5_1 : Layout<GGML_TYPE_Q5_1, block_q5_1>,
              FloatScales<32, 32, GroupMinimum<31>>,
              ScaleAndMinimum {
    static INLINE Words weights(StripBlock<Q5_1> block, int i) { return five_bits(block, 1, i); }
};

struct Q8_0 : Layout<GGML_TYPE_Q8_0, block_q8_0>, FloatScales<32, 32, Signed>, OddScale {
    static INLINE Words weights(StripBlock<Q8_0> block, int i) { return block.word(i); }
};

struct IQ4_NL : Layout<GGML_TYPE_IQ4_NL, block_iq4_nl>, FloatScales<32, 32, Signed>, OddScale {
    static INLINE Words weights(StripBlock<IQ4_NL> block, int i) {
        return look_up(kNonlinearValues, nibbles(block, 0, i));
    }
};

struct MXFP4 : Layout<GGML_TYPE_MXFP4, block_mxfp4>, FloatScales<32, 32, FixedOffset<12>> {
    static INLINE Words weights(StripBlock<MXFP4> block, int i) {
        return look_up(kFloat4, nibbles(block, 0, i));
    }
    // The odd byte is a float's exponent. Scales below 2^-126 become 0.
    static INLINE Floats scale(StripBlock<MXFP4> block, int /*group*/) {
        return Floats(larger((load_bytes(block.odd_bytes()) & 255) - 1, Ints{}) << 23);
    }
};

// Word 0 holds an 8-bit float for each group. A group's two words have its first weights low.
struct NVFP4 : Layout<GGML_TYPE_NVFP4, block_nvfp4>, FloatScales<64, 16, FixedOffset<12>> {
    static INLINE Words weights(StripBlock<NVFP4> block, int i) {
        return look_up(kFloat4, byte_bits<4>(block.word(1 + i / 4 * 2 + i % 2), i % 4 / 2 * 4));
    }
    // As in F8_E4M3, the bits make a 16-bit float. ggml reads the code for NaN as 0.
    static INLINE Floats scale(StripBlock<NVFP4> block, int group) {
        const Words codes = block.word(0) & ~Words(Bytes(block.word(0)) == 0x7f);
        const Words halves = (group % 2 ? codes >> 1 : codes << 7) & 0x3f803f80;
        return widen_half(halves, group / 2) * 128.0F;
    }
};

}  // namespace

const Kernel* small_block_kernel(ggml_type type) {
    return kernel_among<Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4, NVFP4>(type);
}

}  // namespace localspec
