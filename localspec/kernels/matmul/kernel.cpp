#include "matmul/kernel.h"

#include "matmul/floats.h"
#include "matmul/small_blocks.h"
#include "matmul/super_blocks.h"

namespace localspec {
namespace {

template <class Format>
void prepare(const float* from, int64_t blocks, int tile_rows, char* inputs) {
    auto* prepared = reinterpret_cast<typename Format::Input*>(inputs);
    for (int64_t b = 0; b < blocks; b++) prepared[b * tile_rows].fill(from + b * Format::kValues);
}

// One row takes the same loops as several. Compiled without them, it is slower for K-quants.
template <class Format>
void multiply(const char* panel, const char* upcoming, int64_t blocks, const char* inputs, int rows,
              Floats* __restrict sums) {
    if (rows < 1) return;  // The compiler then drops this test from every loop over the rows.
    const auto* prepared = reinterpret_cast<const typename Format::Input*>(inputs);
    PanelBlock<Format> block{panel, upcoming};
    for (int r = 0; r < rows; r++) sums[r] = Floats{};
    for (int64_t b = 0; b < blocks; b++, prepared += rows) {
        Format::add_block(block, prepared, rows, sums);
        block.data += block.kBytes;
        block.upcoming += block.kBytes;
    }
}

template <class Format>
constexpr Kernel kKernel = {Format::kValues,    Format::kBytes,     sizeof(typename Format::Input),
                            pack_panel<Format>, unpack_row<Format>, prepare<Format>,
                            multiply<Format>};

constexpr std::pair<ggml_type, const Kernel*> kKernels[] = {
    {GGML_TYPE_Q4_K, &kKernel<Q4_K>},     {GGML_TYPE_Q6_K, &kKernel<Q6_K>},
    {GGML_TYPE_Q4_0, &kKernel<Q4_0>},     {GGML_TYPE_Q8_0, &kKernel<Q8_0>},
    {GGML_TYPE_Q5_K, &kKernel<Q5_K>},     {GGML_TYPE_Q3_K, &kKernel<Q3_K>},
    {GGML_TYPE_Q2_K, &kKernel<Q2_K>},     {GGML_TYPE_Q4_1, &kKernel<Q4_1>},
    {GGML_TYPE_Q5_0, &kKernel<Q5_0>},     {GGML_TYPE_Q5_1, &kKernel<Q5_1>},
    {GGML_TYPE_IQ4_NL, &kKernel<IQ4_NL>}, {GGML_TYPE_IQ4_XS, &kKernel<IQ4_XS>},
    {GGML_TYPE_MXFP4, &kKernel<MXFP4>},   {GGML_TYPE_F16, &kKernel<F16>},
    {GGML_TYPE_BF16, &kKernel<BF16>},     {GGML_TYPE_F32, &kKernel<F32>},
};

}  // namespace

const Kernel* find_kernel(const ggml_tensor& weights) {
    for (const auto& [type, kernel] : kKernels) {
        if (type == weights.type && weights.ne[0] % kernel->block_values == 0) return kernel;
    }
    return nullptr;
}

}  // namespace localspec
