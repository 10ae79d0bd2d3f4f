#include "matmul/panel.h"

#include "matmul/packed.h"

namespace localspec {

// This covers the latency of memory at the speed that one core reads a strip.
constexpr int64_t kPrefetchBytes = 2048;

PanelProduct::PanelProduct(const ggml_tensor& weights, const Kernel* kernel)
    : weights_(&weights),
      kernel_(kernel),
      is_packed_(is_packed(weights)),
      blocks_(kernel->blocks(weights)),
      most_blocks_(kSlabBytes / (kStrips * kernel->decoded_bytes)),
      row_bytes_(weights.ne[0] * kernel->block_bytes / kernel->block_values) {}

// Several tiles share a slab, which is read in a burst when it is decoded. All of it must have
// arrived by then, or the arithmetic and the memory take turns, and six rows cost 1.6 times five.
int64_t PanelProduct::prefetch_lead(int64_t rows) const {
    return kPrefetchBytes + (is_packed_ && rows > kTileRows ? kSlabBytes / kStrips : 0);
}

void PanelProduct::set_rows(const char* const* inputs, float* const* outputs, int count) {
    inputs_ = inputs;
    outputs_ = outputs;
    rows_ = count;
    // Tiles are of even size, since a small one leaves the multipliers idle.
    const int tiles = (count + kTileRows - 1) / kTileRows;
    tile_rows_ = count / tiles;
    rows_in_larger_tiles_ = count % tiles * (tile_rows_ + 1);
    decodes_ = tiles > 1 || !kernel_->tiles[0];
    const int passes = !is_packed_ + decodes_ + tiles;
    is_one_pass_ = passes == 1;
    bytes_a_pass_ = (kLanes * kernel_->block_bytes + passes - 1) / passes;
}

void PanelProduct::multiply(const Panel& panel, const Upcoming& upcoming) {
    const int64_t block_bytes = kLanes * kernel_->block_bytes;
    const bool is_whole = panel.strips[0].columns + panel.strips[1].columns == kStrips * kLanes;
    const int64_t most = is_one_pass_ && is_whole ? blocks_ : most_blocks_;
    for (int64_t first = 0; first < blocks_; first += most) {
        const int64_t offset = first * block_bytes;
        Slab slab{{},
                  first,
                  std::min(most, blocks_ - first),
                  {{upcoming.strips[0] + offset, upcoming.strips[1] + offset}, bytes_a_pass_}};
        UNROLLED
        for (int s = 0; s < kStrips; s++) {
            const Strip& strip = panel.strips[s];
            slab.strips[s] = strip.weights + offset;
            if (needs_packing(strip)) {
                slab.strips[s] = pack(strip, slab, packed_[s]);
                slab.upcoming.skip(slab.count * bytes_a_pass_ / kStrips);
            }
        }
        if (decodes_) {
            kernel_->decode(slab, decoded_);
            slab.strips[0] = decoded_;
            slab.upcoming.skip(slab.count * bytes_a_pass_);
        }
        add_tiles(panel, slab, first + most >= blocks_);
    }
}

INLINE void PanelProduct::add_tiles(const Panel& panel, Slab& slab, bool is_last) {
    const Tile* tiles = decodes_ ? kernel_->tiles_of_decoded : kernel_->tiles;
    for (int first = 0, end = 0; first < rows_; first = end) {
        end = first + tile_rows_ + (first < rows_in_larger_tiles_);
        // Another core may have read these lines last, and then a store waits long for them.
        for (int r = first; is_last && r < end; r++) {
            for (const Strip& strip : panel.strips)
                __builtin_prefetch(outputs_[r] + strip.column, 1);
        }
        tiles[end - first - 1](slab, inputs_ + first, sums_ + first);
        slab.upcoming.skip(slab.count * bytes_a_pass_);
        for (int r = first; is_last && r < end; r++) {
            UNROLLED
            for (int s = 0; s < kStrips; s++) {
                const auto [weights, column, columns] = panel.strips[s];
                if (columns == kLanes) {
                    store(outputs_[r] + column, sums_[r].strips[s]);
                } else {
                    std::memcpy(outputs_[r] + column, sums_[r].strips + s, columns * sizeof(float));
                }
            }
        }
    }
}

// Weights that a GPU may also read, or that are mapped from a file, keep ggml's form. So do a
// matrix's last rows, if they are too few for a strip.
INLINE bool PanelProduct::needs_packing(const Strip& strip) const {
    return strip.columns < kLanes || !is_packed_;
}

const char* PanelProduct::pack(const Strip& strip, const Slab& slab, char* to) {
    const char* rows = strip.weights + slab.first * kernel_->block_bytes;
    size_t stride = weights_->nb[1];
    const size_t bytes = slab.count * kernel_->block_bytes;
    const size_t present = std::min<size_t>(bytes, row_bytes_ - slab.first * kernel_->block_bytes);
    if (strip.columns < kLanes || present < bytes) {  // Zeros stand in for what is missing.
        std::memset(padded_, 0, kLanes * bytes);
        for (int64_t r = 0; r < strip.columns; r++)
            std::memcpy(padded_ + r * bytes, rows + r * stride, present);
        rows = padded_;
        stride = bytes;
    }
    kernel_->pack_strip(rows, stride, slab.count, to, slab.upcoming);
    return to;
}

}  // namespace localspec
