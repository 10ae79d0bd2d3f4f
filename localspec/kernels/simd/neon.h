// The vector layer for NEON with dotprod. reference.h describes each function.
#pragma once

#include <arm_neon.h>

#include "simd/vector.h"

namespace localspec {

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

INLINE Ints nearest(Floats values) { return Ints(vcvtnq_s32_f32(float32x4_t(values))); }
INLINE Floats widen_halves(Halves halves) { return Floats(vcvt_f32_f16(float16x4_t(halves))); }

INLINE bool any(Ints truths) { return vmaxvq_u32(uint32x4_t(truths)); }

INLINE Ints load_bytes(const void* from) {
    const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from)));
    return Ints(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

INLINE void store_bytes(int8_t* to, Ints values) {
    const int16x4_t shorts = vmovn_s32(int32x4_t(values));
    store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE Words load_quads(const char* from, size_t /*stride*/) { return load<Words>(from); }

INLINE Words look_up(Words tables, Words indices) {
    return Words(vqtbl1q_u8(uint8x16_t(tables), uint8x16_t(indices)));
}

INLINE Words gather(const uint32_t* table, const uint32_t* indices) {
    return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

constexpr bool kHasNarrowPartials = false;
constexpr int kSignedOffset = 0;

INLINE Ints partial_dot(Ints partial, Words weights, Words inputs) {
    return Ints(vdotq_s32(int32x4_t(partial), int8x16_t(weights), int8x16_t(inputs)));
}

}  // namespace localspec
