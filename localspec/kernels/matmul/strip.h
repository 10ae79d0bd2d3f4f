// Strips: the layout in which the kernels read weights.
//
// A strip is kLanes consecutive rows of a weight matrix, each of which makes one output column. Its
// blocks are ggml's, transposed in 32-bit words so that each row has a lane to itself. Inputs are
// broadcast to all lanes and no lane meets another, so an output depends on nothing but its own
// weights and inputs. A strip takes exactly the bytes of its rows.
#pragma once

#include <algorithm>

#include "ggml_api.h"
#include "matmul/upcoming.h"
#include "simd/simd.h"

namespace localspec {

// A layout says how one of ggml's blocks divides into words. The one or two odd bytes that are left
// over stand first or last in the block, and after the words in a strip.
template <ggml_type kOwnType, class Block, bool kOddBytesFirst = true>
struct Layout {
    static constexpr ggml_type kType = kOwnType;
    static constexpr int kBytes = sizeof(Block);
    static constexpr int kWords = kBytes / 4;
    static constexpr int kOddBytes = kBytes % 4;
    static constexpr int kWordsAt = kOddBytesFirst ? kOddBytes : 0;
    static constexpr int kOddBytesAt = kOddBytesFirst ? 0 : 4 * kWords;
    // A format of 16-bit values may ask for each of its vectors to go through `split_halves`.
    static constexpr bool kSplitsHalves = false;
};

// This is one block of each of a strip's rows.
template <class Format>
struct StripBlock {
    static constexpr int kBytes = Format::kBytes * kLanes;

    const char* data;

    [[nodiscard]] INLINE Words word(int index) const {
        return load<Words>(data + int64_t{index} * kVectorBytes);
    }
    // These count bits from the start of a word, and may go on into the following words.
    [[nodiscard]] INLINE Words bits(int first_word, int first_bit, int count) const {
        return word(first_word + first_bit / 32) >> first_bit % 32 & (1U << count) - 1;
    }
    [[nodiscard]] INLINE const char* odd_bytes() const {
        return data + Format::kWords * kVectorBytes;
    }
    [[nodiscard]] INLINE Floats odd_half() const { return widen_halves(load<Halves>(odd_bytes())); }
};

// One block of a strip has so many cache lines.
template <class Format>
constexpr int kBlockLines = divide_up(StripBlock<Format>::kBytes, kCacheLine);

template <int kHigh>
constexpr int interleave_lanes(int lane) {
    return (lane & 1 ? kLanes : 0) + (lane & ~3) + 2 * kHigh + lane % 4 / 2;
}

template <int kHigh>
constexpr int interleave_pairs(int lane) {
    return (lane & 2 ? kLanes : 0) + (lane & ~3) + 2 * kHigh + lane % 2;
}

// Lane r of `words[i]` becomes word i of row r.
INLINE void load_transposed(const char* rows, size_t stride, Words (&words)[4]) {
    Words pairs[4];
    UNROLLED
    for (int i = 0; i < 4; i += 2) {
        const Words a = load_quads(rows + i * stride, 4 * stride);
        const Words b = load_quads(rows + (i + 1) * stride, 4 * stride);
        pairs[i] = shuffle<interleave_lanes<0>>(a, b);
        pairs[i + 1] = shuffle<interleave_lanes<1>>(a, b);
    }
    UNROLLED
    for (int i = 0; i < 2; i++) {
        words[2 * i] = shuffle<interleave_pairs<0>>(pairs[i], pairs[i + 2]);
        words[2 * i + 1] = shuffle<interleave_pairs<1>>(pairs[i], pairs[i + 2]);
    }
}

// Makes a strip of rows that lie `stride` bytes apart. It takes half of a pass's prefetching.
template <class Format>
void pack_strip(const char* rows, size_t stride, int64_t blocks, char* strip,
                const Upcoming& share) {
    Upcoming upcoming = share;
    constexpr int kSteps = divide_up(Format::kWords, 4);
    for (int64_t b = 0; b < blocks; b++, rows += Format::kBytes, strip += Format::kBytes * kLanes) {
        UNROLLED
        for (int next = 0; next < Format::kWords; next += 4) {
            const int first = std::min(next, Format::kWords - 4);  // The last four may overlap.
            Words words[4];
            upcoming.prefetch<kBlockLines<Format>, kSteps, kStrips>(next / 4);
            load_transposed(rows + Format::kWordsAt + 4 * first, stride, words);
            UNROLLED
            for (int i = next - first; i < 4; i++) {
                const Words word = Format::kSplitsHalves ? split_halves(words[i]) : words[i];
                store(strip + (first + i) * kVectorBytes, word);
            }
        }
        UNROLLED
        for (int lane = 0; lane < kLanes; lane++) {
            std::memcpy(strip + Format::kWords * kVectorBytes + lane * Format::kOddBytes,
                        rows + lane * stride + Format::kOddBytesAt, Format::kOddBytes);
        }
    }
}

// Recovers one row of a strip, as ggml stores it.
template <class Format>
void unpack_row(const char* strip, int lane, int64_t blocks, char* row) {
    constexpr int kUnit = Format::kSplitsHalves ? 2 : 4;
    for (int64_t b = 0; b < blocks; b++, row += Format::kBytes, strip += Format::kBytes * kLanes) {
        for (int at = 0; at < 4 * Format::kWords; at += kUnit) {
            std::memcpy(row + Format::kWordsAt + at, strip + at * kLanes + lane * kUnit, kUnit);
        }
        std::memcpy(row + Format::kOddBytesAt,
                    strip + Format::kWords * kVectorBytes + lane * Format::kOddBytes,
                    Format::kOddBytes);
    }
}

}  // namespace localspec
