// Multiplying one panel by some rows, on one thread.
#pragma once

#include "matmul/kernel.h"

namespace localspec {

struct Strip {
    const char* weights;
    int64_t column, columns;  // These are its outputs in each row of the result.
};

// Where the strips are an odd number, the last panel has its first one twice.
struct Panel {
    Strip strips[kStrips];

    static int64_t count(const ggml_tensor& weights) {
        return divide_up(weights.ne[1], kStrips * kLanes);
    }

    INLINE Panel(const ggml_tensor& weights, const char* matrix, int64_t index) {
        UNROLLED
        for (int s = 0; s < kStrips; s++) {
            int64_t column = (s * count(weights) + index) * kLanes;
            if (column >= weights.ne[1]) column = index * kLanes;
            const int64_t columns = std::min<int64_t>(kLanes, weights.ne[1] - column);
            strips[s] = {matrix + column * weights.nb[1], column, columns};
        }
    }

    [[nodiscard]] Upcoming upcoming(int64_t offset = 0) const {
        return {{strips[0].weights + offset, strips[1].weights + offset}, 0};
    }
};

// A panel goes slab by slab. Each slab may be packed and decoded, and then meets each tile.
class PanelProduct {
  public:
    static constexpr int kMostRows = 128;

    PanelProduct(const ggml_tensor& weights, const Kernel* kernel);

    // Returns how many bytes of a strip the prefetching must be ahead, for so many rows.
    [[nodiscard]] int64_t prefetch_lead(int64_t rows) const;
    // The panels that follow will meet these rows, whose inputs are prepared.
    void set_rows(const char* const* inputs, float* const* outputs, int count);
    // The passes over the slabs share the prefetching of as many bytes as the panel has.
    void multiply(const Panel& panel, const Upcoming& upcoming);

  private:
    [[nodiscard]] bool needs_packing(const Strip& strip) const;
    const char* pack(const Strip& strip, const Slab& slab, char* to);
    void add_tiles(const Panel& panel, Slab& slab, bool is_last);

    const ggml_tensor* weights_;
    const Kernel* kernel_;
    bool is_packed_;
    int64_t blocks_, most_blocks_;
    size_t row_bytes_;

    const char* const* inputs_ = nullptr;
    float* const* outputs_ = nullptr;
    int rows_ = 0, tile_rows_ = 0, rows_in_larger_tiles_ = 0;
    bool decodes_ = false, is_one_pass_ = false;
    size_t bytes_a_pass_ = 0;  // Each pass prefetches so much for each block of a strip.

    // In the shared work buffer, other cores' prefetchers would keep taking these lines away.
    Sums sums_[kMostRows];
    alignas(kCacheLine) char decoded_[kSlabBytes];
    char packed_[kStrips][kSlabBytes / kStrips], padded_[kSlabBytes / kStrips];
};

}  // namespace localspec
