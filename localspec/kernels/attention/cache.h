// Reading keys and values from the cache as floats.
#pragma once

#include "attention/round.h"

namespace localspec {

// A prefetcher walks through the next tile while the present one is decoded and its arithmetic goes
// on. It takes several stretches of cells side by side, since memory gives those faster than one.
class Prefetcher {
  public:
    static constexpr int kStreams = 4;

    void aim(const Round& round, const ggml_tensor& cache, int64_t tile) {
        round.find_cells(cache, tile, cells_);
        end_ = round.heads * cache.nb[2];
        at_ = 0;
        cell_ = tile < round.own_tiles.end ? 0 : kStreamCells;
    }

    // Asks for one line of each stream.
    INLINE void step() {
        if (cell_ == kStreamCells) return;
        UNROLLED
        for (int i = 0; i < kTileCells; i += kStreamCells)
            __builtin_prefetch(cells_[cell_ + i] + at_, 0, 2);
        at_ += kCacheLine;
        if (at_ < end_) return;
        at_ = 0;
        cell_++;
    }

  private:
    static constexpr int kStreamCells = kTileCells / kStreams;
    const char* cells_[kTileCells] = {};
    size_t end_ = 0, at_ = 0;
    int cell_ = kStreamCells;
};

// This names the same stretch of values in each cell of a tile.
struct Stretch {
    const char* const* cells;
    size_t head_offset;
    int64_t first, count;  // These count values, and `first` is a multiple of kSpanValues.
};

// A decoder writes [kTileCells][width] floats, padded with zeros. If asked to measure, it returns
// the largest of their `magnitude_bits`. It prefetches half as many lines as 16-bit floats take.
using Decoder = int32_t (*)(const Stretch& stretch, int64_t width, float* to,
                            Prefetcher& prefetcher);

// Returns null for a type that is not supported.
Decoder find_decoder(ggml_type type, bool measures = false);

}  // namespace localspec
