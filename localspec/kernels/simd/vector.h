// The vector types. GCC and Clang give them C's operators, lane by lane, on every processor.
#pragma once

#include <cstdint>
#include <cstring>

// Inlining and unrolling change no result. Where speed is not the point, they only slow the build.
#if defined(KERNELS_REFERENCE) || defined(KERNELS_UNDER_TEST)
#define INLINE inline
#define INLINE_LAMBDA
#define UNROLLED
#else
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 64")
#endif

namespace localspec {

#if defined(KERNELS_AVX512)
constexpr int kLanes = 16;
#elif defined(KERNELS_AVX2) || defined(KERNELS_AVXVNNI)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
// A word often holds four weights, one in each byte.
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using SignedShorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using SignedBytes = int8_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

// Neither loads nor stores need alignment.
template <class Value>
INLINE Value load(const void* from) {
    Value value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class Value>
INLINE void store(void* to, Value value) {
    std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To bit_cast(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(&value);
}

// The compiler keeps nothing that it loaded before this, which would crowd the registers.
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// From here on, a variable has a place in memory, to which `forget_loads` sends it back.
INLINE void keep_in_memory(const void* variable) { asm volatile("" : : "r"(variable) : "memory"); }

// The compiler computes this value here, and once, rather than wherever it is used.
template <class Vector>
INLINE Vector in_register(Vector value) {
#if defined(__AVX2__)
    asm("" : "+v"(value));
#endif
    return value;
}

// Subtracting zero changes no value, not even a negative zero, so only the broadcast is compiled.
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }

INLINE Words splat(uint32_t value) { return value - Words{}; }

// Loads the same four bytes into every lane.
INLINE Words load_everywhere(const void* from) { return splat(load<uint32_t>(from)); }

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

}  // namespace localspec
