#include "rows/rows.h"

#include "matmul/packed.h"

namespace localspec {
namespace {

constexpr int64_t kLongRowValues = 16384;

bool has_float_rows(const ggml_tensor& tensor) {
    return tensor.type == GGML_TYPE_F32 && tensor.nb[0] == sizeof(float) && !is_packed(tensor);
}

}  // namespace

bool can_scale_rows(const ggml_tensor& op) {
    const ggml_tensor& factors = *op.src[1];
    return factors.ne[0] == 1 && op.ne[0] % kLanes == 0 && count_rows(factors) == count_rows(op) &&
           has_float_rows(op) && has_float_rows(*op.src[0]) && has_float_rows(factors);
}

void scale_rows(Thread& thread, const ggml_tensor& op) {
    const auto [begin, end] = thread.share(count_rows(op));
    for (int64_t row = begin; row < end; row++) {
        const float* from = nth_row<float>(*op.src[0], row);
        const float factor = *nth_row<float>(*op.src[1], row);
        auto* to = nth_row<float>(op, row);
        for (int64_t i = 0; i < op.ne[0]; i += kLanes)
            store(to + i, load<Floats>(from + i) * factor);
    }
}

bool can_copy_rows(const ggml_tensor& op) {
    return op.ne[0] >= kLongRowValues && count_rows(op) == op.ne[1] && has_float_rows(op) &&
           has_float_rows(*op.src[0]);
}

void copy_rows(Thread& thread, const ggml_tensor& op) {
    const ggml_tensor& ids = *op.src[1];
    const auto [begin, end] = thread.share(op.ne[0]);
    for (int64_t i = 0; i < op.ne[1]; i++) {
        const float* from =
            row_of<float>(*op.src[0], load<int32_t>(row_of(ids, 0) + i * ids.nb[0]));
        std::copy(from + begin, from + end, row_of<float>(op, i) + begin);
    }
}

}  // namespace localspec
