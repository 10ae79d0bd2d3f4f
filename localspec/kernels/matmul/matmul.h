// MUL_MAT and MUL_MAT_ID. An output depends only on its own row of inputs and its own weights.
#pragma once

#include "ggml_api.h"
#include "thread.h"

namespace localspec {

bool can_multiply(const ggml_tensor& op);
size_t multiply_work_size(const ggml_tensor& op, int threads);
void multiply(Thread& thread, const ggml_tensor& op);

// Tells a thread of the first weights that it will read in a MUL_MAT, so that it can prefetch them.
void announce(Thread& thread, const ggml_tensor& op);

}  // namespace localspec
