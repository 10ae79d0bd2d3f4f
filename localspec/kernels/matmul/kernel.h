// The kernels by weight type, behind one interface.
#pragma once

#include "ggml_api.h"
#include "simd/vector.h"

namespace localspec {

struct Kernel {
    int block_values;
    int block_bytes;
    int input_bytes;  // This is the size of the prepared inputs that meet one block.

    void (*pack_panel)(const char* rows, size_t stride, int64_t blocks, char* panel);
    void (*unpack_row)(const char* panel, int lane, int64_t blocks, char* row);
    // Prepares some blocks of one row's inputs. A tile's inputs are laid out as [block][row].
    void (*prepare)(const float* from, int64_t blocks, int tile_rows, char* inputs);
    // Gives a vector of outputs for each row of a tile, and prefetches as many bytes as the panel
    // has.
    void (*multiply)(const char* panel, const char* upcoming, int64_t blocks, const char* inputs,
                     int rows, Floats* sums);

    [[nodiscard]] int64_t blocks(const ggml_tensor& weights) const {
        return weights.ne[0] / block_values;
    }
    [[nodiscard]] size_t row_bytes(const ggml_tensor& weights) const {
        return blocks(weights) * block_bytes;
    }
};

// Returns null for a type without a kernel, and for floats whose rows are not whole blocks.
const Kernel* find_kernel(const ggml_tensor& weights);

}  // namespace localspec
