// Operations on rows of floats that ggml takes slowly, or on one thread. None needs a work buffer.
#pragma once

#include "ggml_api.h"
#include "thread.h"

namespace localspec {

// This MUL has one factor for each row. It weighs the outputs of experts.
bool can_scale_rows(const ggml_tensor& op);
void scale_rows(Thread& thread, const ggml_tensor& op);

// This GET_ROWS has long rows. It fetches a recurrent state.
bool can_copy_rows(const ggml_tensor& op);
void copy_rows(Thread& thread, const ggml_tensor& op);

// GATED_DELTA_NET takes its tokens one after another, so their batch has no effect on them.
bool can_run_delta_net(const ggml_tensor& op);
void run_delta_net(Thread& thread, const ggml_tensor& op);

}  // namespace localspec
