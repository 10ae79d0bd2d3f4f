// Prefetching weights.
#pragma once

#include "simd/vector.h"

namespace localspec {

// A panel is two strips, from the two halves of a matrix. They share each broadcast of an input,
// and a core reads two streams from memory faster than one.
constexpr int kStrips = 2;

// These are the weights that a pass over some blocks of a panel prefetches, a little at a time, so
// that they arrive while the arithmetic goes on. They may lie outside any tensor.
struct Upcoming {
    const char* strips[kStrips];
    size_t bytes_a_block;  // of each strip

    // A block has kParts, and this is called for each of them with each step from 0 to kSteps.
    template <int kRequests, int kSteps, int kParts = 1>
    INLINE void prefetch(int step) {
        constexpr int kOwn = (kRequests + kParts - 1) / kParts;
        UNROLLED
        for (int i = step * kOwn / kSteps; i < (step + 1) * kOwn / kSteps; i++)
            request((bytes_a_block + kOwn * kParts - 1) / (kOwn * kParts));
    }

    INLINE void request(size_t bytes) {
        UNROLLED
        for (const char*& next : strips) {
            __builtin_prefetch(next, 0, 2);
            next += bytes;
            asm("" : "+r"(next));  // GCC would otherwise spill every multiple of that distance.
        }
    }

    INLINE void skip(size_t bytes) {
        UNROLLED
        for (const char*& next : strips) next += bytes;
    }
};

}  // namespace localspec
