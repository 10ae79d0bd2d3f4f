// The operations of ggml's that have a kernel here.
#pragma once

#include "ggml_api.h"
#include "thread.h"

namespace localspec {

struct Operation {
    ggml_op kind;
    bool (*can_run)(const ggml_tensor& op);
    size_t (*work_size)(const ggml_tensor& op, int threads);
    void (*run)(Thread& thread, const ggml_tensor& op);
};

// Returns null for a node that is left to ggml.
const Operation* find_operation(const ggml_tensor& op);

}  // namespace localspec
