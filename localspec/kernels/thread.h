// One of the threads that run an operation together, and the sharing of their work and its buffer.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>

#include "matmul/upcoming.h"

namespace localspec {

struct Range {
    int64_t begin, end;
};

// OpenMP's barrier makes a system call each time, which costs as much as a small operation does.
// This one only counts arrivals.
struct alignas(kCacheLine) Barrier {
    std::atomic<int64_t> arrivals{0};
};

// Asks at once for the start of what another core has used last, so that the waits overlap.
template <bool kWrites = false>
void fetch_from_others(const void* data, size_t bytes) {
    constexpr size_t kMostBytes = 16384;
    for (size_t at = 0; at < std::min(bytes, kMostBytes); at += kCacheLine)
        __builtin_prefetch(static_cast<const char*>(data) + at, kWrites);
}

struct Thread {
    int index, count;
    void* work;  // All the threads have the same buffer.
    Barrier* barrier;
    // This thread will next read these weights, if they are known. So many bytes of each strip are
    // still worth prefetching.
    Upcoming upcoming{};
    int64_t unfetched = 0;
    int64_t waits = 0;

    // Returns an even share of so many items.
    [[nodiscard]] Range share(int64_t items, int of_thread) const {
        return {items * of_thread / count, items * (of_thread + 1) / count};
    }
    [[nodiscard]] Range share(int64_t items) const { return share(items, index); }

    // Memory would be idle during the wait, so it goes on to the next weights.
    void wait_for_all() {
        int64_t arrivals = barrier->arrivals.fetch_add(1, std::memory_order_acq_rel) + 1;
        const int64_t awaited = ++waits * count;
        for (int64_t spins = 0; arrivals < awaited; spins++) {
            if (unfetched > 0) {
                for (int line = 0; line < 4; line++, unfetched -= kCacheLine)
                    upcoming.request(kCacheLine);
            } else if (spins < kPatience) {
                relax();
            } else {
                std::this_thread::yield();
            }
            arrivals = barrier->arrivals.load(std::memory_order_acquire);
        }
    }

  private:
    // After some tens of microseconds, the thread that is missing may be waiting for this core.
    static constexpr int kPatience = 2000;

    static void relax() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
    }
};

// An arena deals out a work buffer in whole cache lines. Without a buffer, it only measures.
class Arena {
  public:
    explicit Arena(void* buffer = nullptr)
        : base_(reinterpret_cast<uintptr_t>(buffer)), used_(-base_ % kCacheLine) {}

    template <class Value>
    Value* take(size_t count) {
        const uintptr_t start = base_ + used_;
        used_ += (count * sizeof(Value) + kCacheLine - 1) / kCacheLine * kCacheLine;
        return reinterpret_cast<Value*>(start);  // NOLINT(performance-no-int-to-ptr)
    }

    // This includes what aligning a buffer may waste.
    [[nodiscard]] size_t size() const { return used_ + kCacheLine; }

  private:
    uintptr_t base_;
    size_t used_;
};

}  // namespace localspec
