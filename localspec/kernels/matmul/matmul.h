// MUL_MAT and MUL_MAT_ID. An output depends only on its own row of inputs and its own weights.
#pragma once

#include "ggml_api.h"

namespace localspec {

bool can_multiply(const ggml_tensor& op);
size_t multiply_work_size(const ggml_tensor& op, int threads);
void multiply(const Thread& thread, const ggml_tensor& op);

}  // namespace localspec
