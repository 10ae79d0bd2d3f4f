#include "operations.h"

#include "attention/attention.h"
#include "matmul/matmul.h"
#include "matmul/packed.h"
#include "rows/rows.h"

namespace localspec {
namespace {

size_t no_work(const ggml_tensor& /*op*/, int /*threads*/) { return 0; }

// An image's encoder always has the same batches, so it needs no invariance. They have a thousand
// rows or more, and its weights are never packed, and there ggml's own kernels are faster.
bool is_of_an_encoder(const ggml_tensor& op) {
    if (op.op == GGML_OP_FLASH_ATTN_EXT) return !op.src[3];  // A language model always has a mask.
    return op.op == GGML_OP_MUL_MAT && std::strncmp(op.src[0]->name, "v.", 2) == 0;
}

constexpr Operation kOperations[] = {
    {GGML_OP_MUL_MAT, can_multiply, multiply_work_size, multiply},
    {GGML_OP_MUL_MAT_ID, can_multiply, multiply_work_size, multiply},
    {GGML_OP_FLASH_ATTN_EXT, can_attend, attention_work_size, attend},
    {GGML_OP_GET_ROWS, can_get_rows, get_rows_work_size, get_rows},
    {GGML_OP_GET_ROWS, can_copy_rows, no_work, copy_rows},
    {GGML_OP_MUL, can_scale_rows, no_work, scale_rows},
    {GGML_OP_GATED_DELTA_NET, can_run_delta_net, no_work, run_delta_net},
};

}  // namespace

const Operation* find_operation(const ggml_tensor& op) {
    for (const Operation& each : kOperations) {
        if (each.kind == op.op && !is_of_an_encoder(op) && each.can_run(op)) return &each;
    }
    return nullptr;
}

}  // namespace localspec
