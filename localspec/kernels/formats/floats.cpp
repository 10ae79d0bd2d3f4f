// The floating-point types. A vector has one weight of each row.

#include "formats/format.h"

namespace localspec {
namespace {

struct F32 : Layout<GGML_TYPE_F32, float[32]>, Unscaled {
    static INLINE Words weights(StripBlock<F32> block, int i) { return block.word(i); }
};

struct F16 : Layout<GGML_TYPE_F16, uint16_t[32]>, Unscaled {
    static constexpr bool kSplitsHalves = true;

    static INLINE Words weights(StripBlock<F16> block, int i) {
        return Words(widen_halves(load<Halves>(block.data + i * sizeof(Halves))));
    }
};

struct BF16 : Layout<GGML_TYPE_BF16, uint16_t[32]>, Unscaled {
    static INLINE Words weights(StripBlock<BF16> block, int i) {
        return i % 2 ? block.word(i / 2) & 0xffff0000 : block.word(i / 2) << 16;
    }
};

// With one more bit of exponent, a byte is the top of a 16-bit float that is 256 times too small.
// The one code for NaN, which no sound file has among its weights, reads as 480.
struct F8_E4M3 : Layout<GGML_TYPE_F8_E4M3, uint8_t[32]>, Unscaled {
    static constexpr bool kSplitsHalves = true;

    static INLINE Words weights(StripBlock<F8_E4M3> block, int i) {
        const auto pairs = load<Halves>(block.data + i / 2 * sizeof(Halves));
        const Halves high = i % 2 ? pairs : pairs << 8;
        return Words(widen_halves((high & 0x8000) | (high >> 1 & 0x3f80)) * 256.0F);
    }
};

}  // namespace

const Kernel* float_kernel(ggml_type type) { return kernel_among<F32, F16, BF16, F8_E4M3>(type); }

}  // namespace localspec
