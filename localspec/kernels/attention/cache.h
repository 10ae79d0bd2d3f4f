// Reading keys and values from the cache as floats.
#pragma once

#include "attention/round.h"

namespace localspec {

// This names the same stretch of values in each cell of a tile.
struct Stretch {
    const char* const* cells;
    size_t head_offset;
    int64_t first, count;  // These count values, and `first` is a multiple of kSpanValues.
};

// A decoder writes [kTileCells][width] floats, padded with zeros. If asked to measure, it returns
// the largest of their `magnitude_bits`.
using Decoder = int32_t (*)(const Stretch& stretch, int64_t width, float* to);

// Returns null for a type that is not supported.
Decoder find_decoder(ggml_type type, bool measures = false);

// A prefetcher walks through the next tile in the order of its addresses, a few lines at a time,
// while the arithmetic on the present tile goes on.
class Prefetcher {
  public:
    // It covers the bytes from `begin` to `end` of each cell in about so many calls of `step`.
    void aim(const Round& round, const ggml_tensor& cache, int64_t tile, size_t begin, size_t end,
             int64_t steps) {
        round.find_cells(cache, tile, cells_);
        begin_ = at_ = begin;
        end_ = end;
        cell_ = 0;
        lines_ =
            divide_up(kTileCells * divide_up(static_cast<int64_t>(end - begin), kCacheLine), steps);
    }

    INLINE void step() {
        size_t at = at_;
        int cell = cell_;
        for (int64_t line = 0; line < lines_ && cell < kTileCells; line++) {
            __builtin_prefetch(cells_[cell] + at, 0, 2);
            at += kCacheLine;
            if (at >= end_) {
                at = begin_;
                cell++;
            }
        }
        at_ = at;
        cell_ = cell;
    }

  private:
    const char* cells_[kTileCells] = {};
    size_t begin_ = 0, end_ = 0, at_ = 0;
    int cell_ = kTileCells;
    int64_t lines_ = 0;
};

}  // namespace localspec
