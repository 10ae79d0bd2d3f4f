// The types that store four or eight weights as an index into one of ggml's grids, with signs.
//
// A format's `index` gives the n-th index of a block, and `signs` a bit for each weight of a
// sub-block of 32. A grid has at most eight distinct values, kLevels. So each entry is recoded as a
// word of nibbles that number its levels, and a sign turns such a number n into 15 - n.

#include <array>

#include "formats/format.h"
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace localspec {
namespace {

template <class Format, int kGroupValues, int kOffset>
struct Grid : IntegerScales<kGroupValues, FixedOffset<kOffset>> {
    using Block = StripBlock<Format>;

    static constexpr int weight(int level, bool has_sign) { return has_sign ? -level : level; }

    static INLINE void decode(Block block, Words (&words)[64]) {
        constexpr int kWordsAnEntry = sizeof Format::kGrid[0] / 4;
        // This is not a global, whose constructor would run even on a processor that cannot.
        static const auto codes = recode();
        static constexpr auto kWeights = weights_by_code();
        const Words table = load_quads(reinterpret_cast<const char*>(kWeights.data()), 0);
        Words indices[64 / kWordsAnEntry];
        Words signs[8];
        UNROLLED
        for (int n = 0; n < 64 / kWordsAnEntry; n++) indices[n] = Format::index(block, n);
        UNROLLED
        for (int sub = 0; sub < 8; sub++) signs[sub] = Format::signs(block, sub);
        for (int sub = 0; sub < 8; sub++) {
            Words entry{};
            UNROLLED
            for (int i = 0; i < 8; i++, entry >>= 4) {
                const Words* index = indices + 8 / kWordsAnEntry * sub + i / kWordsAnEntry;
                if (i % kWordsAnEntry == 0)
                    entry = gather(codes.data(), reinterpret_cast<const uint32_t*>(index));
                words[8 * sub + i] =
                    look_up(table, byte_bits<4>(entry ^ spread_bits(signs[sub], i), 0));
            }
        }
    }

  private:
    // The first four weights take the low nibbles, and any others the high ones.
    static __attribute__((noinline)) auto recode() {
        std::array<uint32_t, std::size(Format::kGrid)> codes{};
        for (size_t n = 0; n < codes.size(); n++) {
            for (size_t i = 0; i < sizeof Format::kGrid[0]; i++) {
                const auto level = static_cast<int8_t>(Format::kGrid[n] >> 8 * i);
                const auto* first = std::begin(Format::kLevels);
                const auto code = std::find(first, std::end(Format::kLevels), level) - first;
                codes[n] |= code << (i % 4 * 8 + i / 4 * 4);
            }
        }
        return codes;
    }

    static constexpr std::array<int8_t, 16> weights_by_code() {
        std::array<int8_t, 16> weights{};
        for (size_t n = 0; n < std::size(Format::kLevels); n++) {
            weights[n] = kOffset + Format::weight(Format::kLevels[n], false);
            weights[15 - n] = kOffset + Format::weight(Format::kLevels[n], true);
        }
        return weights;
    }
};

INLINE Ints odd_number(Words index) { return Ints(2 * index + 1); }

// Each byte holds seven signs. The eighth makes the number of those that are set even.
INLINE Words with_parity(Words sevens) {
    constexpr int8_t kOdd = INT8_MIN;
    constexpr int8_t kParities[16] = {0,    kOdd, kOdd, 0,    kOdd, 0,    0,    kOdd,
                                      kOdd, 0,    0,    kOdd, 0,    kOdd, kOdd, 0};
    return sevens | look_up(kParities, byte_bits<4>(sevens ^ sevens >> 4, 0));
}

// A word holds four fields of seven signs, and above them a scale.
INLINE Words signs_of_fields(Words word) {
    const Words pairs = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    return with_parity((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

template <class Format, int kGroupValues>
struct TwoBitGrid : Grid<Format, kGroupValues, 43> {
    static constexpr int8_t kLevels[] = {8, 25, 43};

    static INLINE Floats block_scale(StripBlock<Format> block) { return block.odd_half() * 0.125F; }
};

// Each sub-block has a word of indices, and a word of signs with its scale.
struct IQ2_XXS : Layout<GGML_TYPE_IQ2_XXS, block_iq2_xxs>, TwoBitGrid<IQ2_XXS, 32> {
    static constexpr auto& kGrid = iq2xxs_grid;

    static INLINE Words index(Block block, int n) { return block.bits(n / 4 * 2, n % 4 * 8, 8); }
    static INLINE Words signs(Block block, int sub) {
        return signs_of_fields(block.word(2 * sub + 1));
    }
    static INLINE Ints scale(Block block, int group) {
        return odd_number(block.bits(2 * group + 1, 28, 4));
    }
};

// Each half of words 0 to 15 holds an index of nine bits and seven signs. The scales follow.
struct IQ2_XS : Layout<GGML_TYPE_IQ2_XS, block_iq2_xs>, TwoBitGrid<IQ2_XS, 16> {
    static constexpr auto& kGrid = iq2xs_grid;

    static INLINE Words index(Block block, int n) { return block.bits(0, 16 * n, 9); }
    static INLINE Words signs(Block block, int sub) {
        const auto low = Words(Shorts(block.word(2 * sub)) >> 9);
        const auto high = Words(Shorts(block.word(2 * sub + 1)) >> 9);
        return with_parity(((low | low >> 8) & 0xffff) | (high | high >> 8) << 16);
    }
    static INLINE Ints scale(Block block, int group) {
        return odd_number(block.bits(16, 4 * group, 4));
    }
};

// Words 0 to 7 hold the indices' low bits, 8 to 15 the signs, 16 and 17 the high bits, and 18 and
// 19 the scales.
struct IQ2_S : Layout<GGML_TYPE_IQ2_S, block_iq2_s>, TwoBitGrid<IQ2_S, 16> {
    static constexpr auto& kGrid = iq2s_grid;

    static INLINE Words index(Block block, int n) {
        return block.bits(0, 8 * n, 8) | block.bits(16, 2 * n, 2) << 8;
    }
    static INLINE Words signs(Block block, int sub) { return block.word(8 + sub); }
    static INLINE Ints scale(Block block, int group) {
        return odd_number(block.bits(18, 4 * group, 4));
    }
};

// Words 0 to 15 hold the indices, and 16 to 23 the signs with the scales.
struct IQ3_XXS : Layout<GGML_TYPE_IQ3_XXS, block_iq3_xxs>, Grid<IQ3_XXS, 32, 62> {
    static constexpr auto& kGrid = iq3xxs_grid;
    static constexpr int8_t kLevels[] = {4, 12, 20, 28, 36, 44, 52, 62};

    static INLINE Words index(Block block, int n) { return block.bits(0, 8 * n, 8); }
    static INLINE Words signs(Block block, int sub) {
        return signs_of_fields(block.word(16 + sub));
    }
    static INLINE Ints scale(Block block, int group) {
        return odd_number(block.bits(16 + group, 28, 4));
    }
    static INLINE Floats block_scale(Block block) { return block.odd_half() * 0.25F; }
};

// Words 0 to 15 hold the indices' low bits, 16 and 17 their ninth, 18 to 25 the signs, and 26 the
// scales.
struct IQ3_S : Layout<GGML_TYPE_IQ3_S, block_iq3_s>, Grid<IQ3_S, 32, 15> {
    static constexpr auto& kGrid = iq3s_grid;
    static constexpr int8_t kLevels[] = {1, 3, 5, 7, 9, 11, 13, 15};

    static INLINE Words index(Block block, int n) {
        return block.bits(0, 8 * n, 8) | block.bits(16, n, 1) << 8;
    }
    static INLINE Words signs(Block block, int sub) { return block.word(18 + sub); }
    static INLINE Ints scale(Block block, int group) {
        return odd_number(block.bits(26, 4 * group, 4));
    }
    static INLINE Floats block_scale(Block block) { return block.odd_half(); }
};

// A weight is its level plus or minus an eighth, so here it counts eighths.
template <class Format, int kGroupValues>
struct OneBitGrid : Grid<Format, kGroupValues, 9> {
    static constexpr auto& kGrid = iq1s_grid;
    static constexpr int8_t kLevels[] = {-1, 0, 1};

    static constexpr int weight(int level, bool has_sign) {
        return 8 * level + (has_sign ? -1 : 1);
    }
};

// Words 0 to 7 hold the indices' low bits. Then each sub-block has 16 bits: three more for each
// index, three for its scale, and its sign.
struct IQ1_S : Layout<GGML_TYPE_IQ1_S, block_iq1_s>, OneBitGrid<IQ1_S, 32> {
    static INLINE Words index(Block block, int n) {
        return block.bits(0, 8 * n, 8) | block.bits(8, n / 4 * 16 + n % 4 * 3, 3) << 8;
    }
    static INLINE Words signs(Block block, int sub) { return -block.bits(8, 16 * sub + 15, 1); }
    static INLINE Ints scale(Block block, int group) {
        return odd_number(block.bits(8, 16 * group + 12, 3));
    }
    static INLINE Floats block_scale(Block block) { return block.odd_half() * 0.125F; }
};

// Words 0 to 7 hold the indices' low bits, and 8 to 11 three more and a sign for each. Each half of
// words 12 and 13 has four scales, and a nibble of the block's.
struct IQ1_M : Layout<GGML_TYPE_IQ1_M, block_iq1_m>, OneBitGrid<IQ1_M, 16> {
    static INLINE Words index(Block block, int n) {
        return block.bits(0, 8 * n, 8) | block.bits(8, 4 * n, 3) << 8;
    }
    static INLINE Words signs(Block block, int sub) {
        const Words bytes = block.bits(8, 16 * sub, 8) | block.bits(8, 16 * sub + 8, 8) << 16;
        return Words(Bytes((bytes | bytes << 4) & 0x08080808) == 8);
    }
    static INLINE Ints scale(Block block, int group) {
        return odd_number(block.bits(12, group / 4 * 16 + group % 4 * 3, 3));
    }
    static INLINE Floats block_scale(Block block) {
        Words half{};
        UNROLLED
        for (int i = 0; i < 4; i++) half |= block.bits(12, 16 * i + 12, 4) << 4 * i;
        return widen_half(half, 0) * 0.125F;
    }
};

}  // namespace

const Kernel* grid_kernel(ggml_type type) {
    return kernel_among<IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S>(type);
}

}  // namespace localspec
