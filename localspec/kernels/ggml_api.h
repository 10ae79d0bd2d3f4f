// The functions of ggml that the kernels call, and the sharing of its threads and work buffer.
//
// The library links against nothing of ggml's. plugin.cpp looks these up in the copy that is
// loaded.
#pragma once

#include <cstddef>
#include <cstdint>

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"

namespace localspec {

struct GgmlApi {
    decltype(&ggml_barrier) barrier;
    decltype(&ggml_get_type_traits) type_traits;
    decltype(&ggml_get_type_traits_cpu) cpu_traits;
};

inline GgmlApi ggml_api;

using Thread = ggml_compute_params;

inline void wait_for_all(const Thread& thread) { ggml_api.barrier(thread.threadpool); }

struct Range {
    int64_t begin, end;
};

// Returns this thread's even share of so many items.
inline Range share(const Thread& thread, int64_t items) {
    return {items * thread.ith / thread.nth, items * (thread.ith + 1) / thread.nth};
}

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

// Returns the start of a tensor's row.
template <class Value = char>
Value* row_of(const ggml_tensor& tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    const size_t offset = i1 * tensor.nb[1] + i2 * tensor.nb[2] + i3 * tensor.nb[3];
    return reinterpret_cast<Value*>(static_cast<char*>(tensor.data) + offset);
}

// An arena deals out a work buffer in whole cache lines. Without a buffer, it only measures.
class Arena {
  public:
    explicit Arena(void* buffer = nullptr)
        : base_(reinterpret_cast<uintptr_t>(buffer)), used_(-base_ % kAlignment) {}

    template <class Value>
    Value* take(size_t count) {
        const uintptr_t start = base_ + used_;
        used_ += GGML_PAD(count * sizeof(Value), kAlignment);
        return reinterpret_cast<Value*>(start);  // NOLINT(performance-no-int-to-ptr)
    }

    // This includes what aligning a buffer may waste.
    [[nodiscard]] size_t size() const { return used_ + kAlignment; }

  private:
    static constexpr size_t kAlignment = 64;
    uintptr_t base_;
    size_t used_;
};

}  // namespace localspec
