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
int32_t decode(const Stretch& stretch, int64_t width, float* __restrict to,
               Prefetcher& __restrict prefetcher) {
    const int64_t whole = stretch.count / kChunk * kChunk;
    const size_t offset = stretch.head_offset + stretch.first / kChunk * Type::kBytes;
    const char* const* cells = stretch.cells;
    Ints sizes{};
    const auto put_chunk = [&](const char* chunk, float* place) INLINE_LAMBDA {
        Floats vectors[kChunk / kLanes];
        Ints size{};
        UNROLLED
        for (int i = 0; i < kChunk; i += kLanes) vectors[i / kLanes] = Type::vector(chunk, i);
        UNROLLED
        for (int i = 0; i < kChunk / kLanes; i++) {
            store(place + i * kLanes, vectors[i]);
            size = i ? larger(size, magnitude_bits(vectors[i])) : magnitude_bits(vectors[i]);
        }
        if (kMeasures) sizes = larger(sizes, size);
    };
    for (int64_t at = 0; at < whole; at += 2 * kChunk) {
        for (int cell = 0; cell < kTileCells; cell++) {
            const char* chunk = cells[cell] + offset + at / kChunk * Type::kBytes;
            if (cell % Prefetcher::kStreams == 0) prefetcher.step();
            put_chunk(chunk, to + cell * width + at);
            if (at + kChunk < whole)
                put_chunk(chunk + Type::kBytes, to + cell * width + at + kChunk);
        }
    }
    for (int cell = 0; whole < width && cell < kTileCells; cell++) {
        char rest[2 * kSpanValues] = {};  // Only 16-bit floats can end inside a chunk.
        std::memcpy(rest, cells[cell] + offset + whole / kChunk * Type::kBytes,
                    2 * (stretch.count - whole));
        for (int i = 0; whole + i < width; i += kLanes) {
            store(to + cell * width + whole + i, F16::vector(rest, i));
            if (kMeasures) sizes = larger(sizes, magnitude_bits(F16::vector(rest, i)));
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
