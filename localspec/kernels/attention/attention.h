// FLASH_ATTN_EXT. A row's result depends only on its query and on the set of cells that it sees:
// not on their order in the cache, on the other rows, or on the number of threads.
//
// A score is one query's dot product with one key, and the largest score is the same in any order.
// So are the sums that follow, because each term is rounded to a fixed grid before it is added.
// values.cpp explains how that costs no more than an ordinary sum.
#pragma once

#include "ggml_api.h"
#include "thread.h"

namespace localspec {

bool can_attend(const ggml_tensor& op);
size_t attention_work_size(const ggml_tensor& op, int threads);
void attend(Thread& thread, const ggml_tensor& op);

}  // namespace localspec
