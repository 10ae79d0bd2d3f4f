#include "attention/cache.h"

namespace localspec {
namespace {

constexpr int kChunk = 32;  // Values are decoded so many at a time, which is one quantized block.

INLINE Floats scale_of(const char* block) { return widen_halves(load<uint16_t>(block) - Halves{}); }

// Each type gives the vector that starts at value `i` of a chunk.
struct F16 {
    static constexpr int kBytes = 2 * kChunk;
    static INLINE Floats vector(const char* chunk, int i) {
        return widen_halves(load<Halves>(chunk + 2 * i));
    }
};

struct Q8_0 {
    static constexpr int kBytes = sizeof(block_q8_0);
    static INLINE Floats vector(const char* chunk, int i) {
        return to_floats(load_bytes(chunk + offsetof(block_q8_0, qs) + i)) * scale_of(chunk);
    }
};

struct Q4_0 {
    static constexpr int kBytes = sizeof(block_q4_0);
    static INLINE Floats vector(const char* chunk, int i) {
        const Ints bytes = load_bytes(chunk + offsetof(block_q4_0, qs) + i % 16);
        return to_floats((bytes >> i / 16 * 4 & 15) - 8) * scale_of(chunk);
    }
};

template <class Type, bool kMeasures>
int32_t decode(const Stretch& stretch, int64_t width, float* to) {
    const int64_t whole = stretch.count / kChunk * kChunk;
    const size_t offset = stretch.head_offset + stretch.first / kChunk * Type::kBytes;
    Ints sizes{};
    const auto put = [&](float* place, Floats values) {
        store(place, values);
        if (kMeasures) sizes = larger(sizes, magnitude_bits(values));
    };
    for (int cell = 0; cell < kTileCells; cell++, to += width) {
        const char* chunk = stretch.cells[cell] + offset;
        for (int64_t at = 0; at < whole; at += kChunk, chunk += Type::kBytes) {
            Floats vectors[kChunk / kLanes];
            UNROLLED
            for (int i = 0; i < kChunk; i += kLanes) vectors[i / kLanes] = Type::vector(chunk, i);
            UNROLLED
            for (int i = 0; i < kChunk; i += kLanes) put(to + at + i, vectors[i / kLanes]);
        }
        if (whole < width) {  // Only 16-bit floats can end inside a chunk.
            char rest[2 * kSpanValues] = {};
            std::memcpy(rest, chunk, 2 * (stretch.count - whole));
            for (int i = 0; whole + i < width; i += kLanes)
                put(to + whole + i, F16::vector(rest, i));
        }
    }
    return largest_lane(sizes);
}

template <class Type>
Decoder decoder_of(bool measures) {
    return measures ? decode<Type, true> : decode<Type, false>;
}

}  // namespace

Decoder find_decoder(ggml_type type, bool measures) {
    switch (type) {
        case GGML_TYPE_F16:
            return decoder_of<F16>(measures);
        case GGML_TYPE_Q8_0:
            return decoder_of<Q8_0>(measures);
        case GGML_TYPE_Q4_0:
            return decoder_of<Q4_0>(measures);
        default:
            return nullptr;
    }
}

}  // namespace localspec
