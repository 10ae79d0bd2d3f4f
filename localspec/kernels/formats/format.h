// What makes a kernel of a format, and the bit fields that formats have in common.
//
// A format is a Layout and an arithmetic, with the functions that give that arithmetic its scales.
// Its `weights(block, i)` decodes the i-th vector of a block. One that decodes faster in an order
// of its own has `decode(block, words)` instead.
//
// A small tile decodes as it goes, in a loop over a block's kParts, which are alike and lie
// kPartWords apart. A format that has no such parts is always decoded first.
#pragma once

#include "matmul/kernel.h"

namespace localspec {

// Takes kCount bits from each byte, starting at bit `from`, and leaves them at bit `to`.
template <int kCount>
INLINE Words byte_bits(Words words, int from, int to = 0) {
    const Words moved = from >= to ? words >> (from - to) : words << (to - from);
    return moved & (((1U << kCount) - 1) << to) * 0x01010101U;
}

// Gives word i of 32 four-bit values, which are in four words whose low nibbles hold the first 16.
template <class Block>
INLINE Words nibbles(Block block, int first_word, int i) {
    return byte_bits<4>(block.word(first_word + i % 4), i / 4 * 4);
}

INLINE Words look_up(const int8_t (&table)[16], Words indices) {
    return look_up(load_quads(reinterpret_cast<const char*>(table), 0), indices);
}

// Byte b of each lane becomes all ones if bit b of that nibble of the lane is set, and else zero.
INLINE Words spread_bits(Words bits, int nibble) {
    constexpr int8_t kLaneStarts[16] = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
    const Words starts = load_quads(reinterpret_cast<const char*>(kLaneStarts), 0);
    const Words masks = splat(0x08040201U << nibble % 2 * 4);
    return Words(Bytes(look_up(bits, starts + nibble / 2 * 0x01010101) & masks) == Bytes(masks));
}

// IQ4_NL and IQ4_XS index these values.
constexpr int8_t kNonlinearValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};

template <class Format, class = void>
inline constexpr bool kHasOwnOrder = true;
template <class Format>
inline constexpr bool kHasOwnOrder<Format, decltype(void(&Format::weights))> = false;

// This is one of the kParts of a panel's block, which is decoded as it is read.
template <class Format>
struct PackedWeights {
    static constexpr bool kDecodes = true;
    static constexpr int kParts = Format::kParts;

    StripBlock<Format> strips[kStrips];
    Upcoming& upcoming;

    [[nodiscard]] INLINE PackedWeights part(int index) const {
        const int64_t offset = index * int64_t{Format::kPartWords} * kVectorBytes;
        return {{{strips[0].data + offset}, {strips[1].data + offset}}, upcoming};
    }
    [[nodiscard]] INLINE Words word(int strip, int i) const {
        if (strip == 0)
            upcoming.prefetch<kBlockLines<Format>, Format::kVectors / kParts, kParts>(i);
        return Format::weights(strips[strip], i);
    }
};

// This is one block of a strip, decoded once for many tiles.
template <class Arithmetic>
struct DecodedBlock {
    Words words[Arithmetic::kVectors];
    typename Arithmetic::Scales scales;
};

template <class Arithmetic>
struct DecodedWeights {
    static constexpr bool kDecodes = false;
    static constexpr int kParts = Arithmetic::kGroups;
    static constexpr int kVectors = Arithmetic::kVectors / kParts;
    // A pass prefetches at most a third of a block's lines, if there are several tiles.
    static constexpr int kRequests = divide_up(Arithmetic::kVectors * kVectorBytes, 3 * kCacheLine);

    const Words* words;  // The other strip's block follows.
    Upcoming& upcoming;

    [[nodiscard]] INLINE DecodedWeights part(int index) const {
        return {words + index * kVectors, upcoming};
    }
    [[nodiscard]] INLINE Words word(int strip, int i) const {
        if (strip == 0) upcoming.prefetch<kRequests, kVectors, kParts>(i);
        return words[strip * sizeof(DecodedBlock<Arithmetic>) / sizeof(Words) + i];
    }
};

// The result is laid out as [block][strip].
template <class Format>
void decode(const Slab& slab, char* to) {
    auto* decoded = reinterpret_cast<DecodedBlock<typename Format::Arithmetic>*>(to);
    Upcoming upcoming = slab.upcoming;
    for (int64_t at = 0, end = kStrips * slab.count; at < end; at++, decoded++) {
        const StripBlock<Format> block{slab.strips[at & 1] +
                                       (at >> 1) * StripBlock<Format>::kBytes};
        decoded->scales.fill(block);
        if constexpr (kHasOwnOrder<Format>) {
            upcoming.prefetch<kBlockLines<Format>, 1, kStrips>(0);
            Format::decode(block, decoded->words);
        } else {
            UNROLLED
            for (int i = 0; i < Format::kVectors; i++) {
                upcoming.prefetch<kBlockLines<Format>, Format::kVectors, kStrips>(i);
                decoded->words[i] = Format::weights(block, i);
            }
        }
    }
}

// Calls `add(block, the rows' inputs for that block)` for each block of a slab.
template <class Input, int kRows, class Add>
INLINE void for_each_block(const Slab& slab, const char* const* inputs, Sums* sums, Add add) {
    const Input* rows[kRows];
    repeat<kRows, true>([&](int r) INLINE_LAMBDA {
        rows[r] = reinterpret_cast<const Input*>(inputs[r]) + slab.first;
        if (slab.first == 0) sums[r] = Sums{};
    });
    for (int64_t b = 0; b < slab.count; b++) {
        add(b, rows);
        repeat<kRows, true>([&](int r) INLINE_LAMBDA { rows[r]++; });
    }
}

template <class Format, int kRows>
void tile(const Slab& blocks, const char* const* inputs, Sums* __restrict sums) {
    Slab slab = blocks;
    const auto add = [&](int64_t b, const auto& rows) INLINE_LAMBDA {
        const int64_t offset = b * StripBlock<Format>::kBytes;
        const PackedWeights<Format> weights{{{slab.strips[0] + offset}, {slab.strips[1] + offset}},
                                            slab.upcoming};
        typename Format::Scales scales[kStrips];
        scales[0].fill(weights.strips[0]);
        scales[1].fill(weights.strips[1]);
        if (Format::kParts > 1) keep_in_memory(scales);
        Format::add(weights, {scales, scales + 1}, rows, sums);
    };
    for_each_block<typename Format::Input, kRows>(slab, inputs, sums, add);
}

template <class Arithmetic, int kRows>
void tile_of_decoded(const Slab& blocks, const char* const* inputs, Sums* __restrict sums) {
    using Input = typename Arithmetic::Input;
    Slab slab = blocks;
    const auto add = [&](int64_t b, const auto& rows) INLINE_LAMBDA {
        // The inputs of a long batch do not stay in the nearest cache.
        repeat<(kRows > 2 ? kRows : 0), true>([&](int r) INLINE_LAMBDA {
            const char* later = inputs[kRows + r] + (slab.first + b) * sizeof(Input);
            UNROLLED
            for (size_t at = 0; at < sizeof(Input); at += kCacheLine)
                __builtin_prefetch(later + at);
        });
        const auto* pair =
            reinterpret_cast<const DecodedBlock<Arithmetic>*>(slab.strips[0]) + kStrips * b;
        Arithmetic::add(DecodedWeights<Arithmetic>{pair->words, slab.upcoming},
                        {&pair[0].scales, &pair[1].scales}, rows, sums);
    };
    for_each_block<Input, kRows>(slab, inputs, sums, add);
}

template <class Arithmetic>
void prepare(const float* from, int64_t blocks, char* inputs) {
    auto* prepared = reinterpret_cast<typename Arithmetic::Input*>(inputs);
    for (int64_t b = 0; b < blocks; b++) prepared[b].fill(from + b * Arithmetic::kValues);
}

template <class Format, int... kIndex>
constexpr Kernel make_kernel(std::integer_sequence<int, kIndex...> /*tiles*/) {
    using Arithmetic = typename Format::Arithmetic;
    static_assert(kStrips * sizeof(DecodedBlock<Arithmetic>) <= kSlabBytes);
    static_assert(StripBlock<Format>::kBytes <= sizeof(DecodedBlock<Arithmetic>));
    Kernel kernel{Format::kValues,
                  Format::kBytes,
                  sizeof(typename Format::Input),
                  sizeof(DecodedBlock<Arithmetic>),
                  pack_strip<Format>,
                  unpack_row<Format>,
                  prepare<Arithmetic>,
                  decode<Format>,
                  {},
                  {tile_of_decoded<Arithmetic, kIndex + 1>...}};
    if constexpr (Format::kParts > 0) ((kernel.tiles[kIndex] = tile<Format, kIndex + 1>), ...);
    return kernel;
}

template <class Format>
constexpr Kernel kKernel = make_kernel<Format>(std::make_integer_sequence<int, kTileRows>{});

// Returns the kernel of the format that has this type, if one of them does.
template <class... Formats>
const Kernel* kernel_among(ggml_type type) {
    const Kernel* found = nullptr;
    ((found = Formats::kType == type ? &kKernel<Formats> : found), ...);
    return found;
}

}  // namespace localspec
