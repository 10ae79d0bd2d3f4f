// The three ways in which a block of weights is multiplied. Formats differ only in how they decode.
//
// An arithmetic's `add` takes one block of a panel and of each row of a tile, and adds their
// products to the rows' sums. It calls `weights.word(strip, i)` for the block's i-th vector of
// weights, once for each, in each `weights.part(n)` of the block. A row's operations
// are the same in a tile of any size.
#pragma once

#include "matmul/inputs.h"
#include "matmul/strip.h"

namespace localspec {

struct Sums {
    Floats strips[kStrips];
};

// Decoding needs constant positions, but a loop over weights that are already decoded stays small.
template <int kCount, bool kIsUnrolled, class Body>
INLINE void repeat(Body body) {
    if constexpr (kIsUnrolled) {
        UNROLLED
        for (int i = 0; i < kCount; i++) body(i);
    } else {
        int count = kCount;
        if (kCount > 1) asm("" : "+r"(count));  // Told not to, GCC still unrolls a short loop.
        int i = 0;
        do body(i);
        while (++i < count);
    }
}

template <int kRows, class Body>
INLINE void for_each_sum(Body body) {
    repeat<kRows * kStrips, true>([&](int i) INLINE_LAMBDA { body(i / kStrips, i % kStrips); });
}

// Calls `add(a part of the weights, a group's first vector in it, the group)` for each group.
// Unrolled whole, four rows would overflow the processor's cache of decoded instructions.
template <int kGroups, int kGroupVectors, class Weights, class Add>
INLINE void for_each_group(const Weights& weights, Add add) {
    constexpr int kInAPart = kGroups / Weights::kParts;
    repeat<Weights::kParts, false>([&](int part) INLINE_LAMBDA {
        repeat<kInAPart, true>([&](int i) INLINE_LAMBDA {
            add(weights.part(part), i * kGroupVectors, part * kInAPart + i);
        });
    });
}

// A group is the weights that share a scale. It takes one partial sum, or several if one that is
// narrow could overflow.
template <int kGroupValues, class Offset>
struct GroupDot {
    static constexpr int words_that_fit() {
        int words = kGroupValues / 4;
        while (kHasNarrowPartials && 2 * words * Offset::kLargest * 127 > INT16_MAX) words /= 2;
        return words;
    }
    static constexpr int kWords = kGroupValues / 4;
    static constexpr int kPartialWords = words_that_fit();
    static constexpr int kShareValues = Offset::kStartsPartial ? 4 * kPartialWords : kGroupValues;

    // The group's weights start at vector `first`.
    template <int kRows, class Weights, class Input>
    static INLINE void add(const Weights& weights, int first, const Input* const (&inputs)[kRows],
                           int group, const Ints (&scales)[kStrips],
                           Ints (&totals)[kRows][kStrips]) {
        Ints partials[kRows][kStrips];
        repeat<kWords, true>([&](int i) INLINE_LAMBDA {
            const Words words[kStrips] = {weights.word(0, first + i), weights.word(1, first + i)};
            for_each_sum<kRows>([&](int r, int s) INLINE_LAMBDA {
                Ints& partial = partials[r][s];
                if (i % kPartialWords == 0) partial = Ints{};
                if (i % kPartialWords == 0 && Offset::kStartsPartial) {
                    const int run = group * (kWords / kPartialWords) + i / kPartialWords;
                    partial = Ints(load_everywhere(inputs[r]->shares + run));
                }
                const Words values =
                    load_everywhere(inputs[r]->values + group * kGroupValues + 4 * i);
                partial = Offset::kIsSigned ? signed_dot(partial, words[s], values)
                                            : partial_dot(partial, words[s], values);
                if ((i + 1) % kPartialWords == 0)
                    totals[r][s] = add_scaled(totals[r][s], partial, scales[s]);
            });
        });
        forget_loads();
    }
};

// A block of 256 weights has a float scale, and each group an integer one. A format gives
// `block_scale` and `scale`, and with minimums also `minimum_scale` and `minimum`.
template <int kGroupValues, class Offset>
struct IntegerScales {
    using Arithmetic = IntegerScales;
    using Dot = GroupDot<kGroupValues, Offset>;
    using Input = QuantizedInput<256, Dot::kShareValues, Offset>;
    static constexpr int kValues = 256, kVectors = kValues / 4, kGroups = kValues / kGroupValues;
    static constexpr int kParts = 0, kPartWords = 0;

    struct Scales {
        Ints groups[kGroups];
        Floats block, minimum, minimums[Offset::kHasMinimums ? kGroups : 1];

        template <class Format>
        INLINE void fill(StripBlock<Format> from) {
            block = Format::block_scale(from);
            if constexpr (Offset::kHasMinimums) minimum = -Format::minimum_scale(from);
            UNROLLED
            for (int g = 0; g < kGroups; g++) {
                groups[g] = make_scale(Format::scale(from, g));
                if constexpr (Offset::kHasMinimums)
                    minimums[g] = to_floats(Format::minimum(from, g));
            }
        }
    };

    template <int kRows, class Weights>
    static INLINE void add(const Weights& weights, const Scales* const (&scales)[kStrips],
                           const Input* const (&inputs)[kRows], Sums* sums) {
        Ints totals[kRows][kStrips];
        for_each_sum<kRows>([&](int r, int s) INLINE_LAMBDA { totals[r][s] = Ints{}; });
        // The partial sums have more need of the registers.
        if (kHasNarrowPartials && Weights::kDecodes && Dot::kPartialWords > 1 && kRows > 2)
            keep_in_memory(totals);
        for_each_group<kGroups, Dot::kWords>(weights, [&](auto part, int first,
                                                          int g) INLINE_LAMBDA {
            Dot::add(part, first, inputs, g, {scales[0]->groups[g], scales[1]->groups[g]}, totals);
        });
        if constexpr (Offset::kHasMinimums) {
            Floats below[kRows][kStrips];
            repeat<kGroups, true>([&](int g) INLINE_LAMBDA {
                for_each_sum<kRows>([&](int r, int s) INLINE_LAMBDA {
                    const Floats minimum = scales[s]->minimums[g];
                    const Floats share = splat(inputs[r]->shares[g]);
                    below[r][s] = g ? fma(minimum, share, below[r][s]) : minimum * share;
                });
            });
            for_each_sum<kRows>([&](int r, int s) INLINE_LAMBDA {
                sums[r].strips[s] = fma(below[r][s], scales[s]->minimum, sums[r].strips[s]);
            });
        }
        for_each_sum<kRows>([&](int r, int s) INLINE_LAMBDA {
            const Floats scale = scales[s]->block * inputs[r]->scale;
            sums[r].strips[s] = fma(to_floats(totals[r][s]), scale, sums[r].strips[s]);
        });
    }
};

// Each group has a float scale, and so do its inputs. A format gives `scale`, and perhaps
// `minimum`.
template <int kBlockValues, int kGroupValues, class Offset, int kStride = 1>
struct FloatScales {
    using Arithmetic = FloatScales;
    using Dot = GroupDot<kGroupValues, Offset>;
    using GroupInput = QuantizedInput<kGroupValues, Dot::kShareValues, Offset, kStride>;
    static constexpr int kValues = kBlockValues, kVectors = kValues / 4;
    static constexpr int kGroups = kValues / kGroupValues;
    static constexpr int kParts = 1, kPartWords = 0;

    struct Input {
        GroupInput groups[kGroups];

        INLINE void fill(const float* from) {
            for (int g = 0; g < kGroups; g++) groups[g].fill(from + g * kGroupValues);
        }
    };

    struct Scales {
        Floats groups[kGroups], minimum;

        template <class Format>
        INLINE void fill(StripBlock<Format> from) {
            UNROLLED
            for (int g = 0; g < kGroups; g++) groups[g] = Format::scale(from, g);
            if constexpr (Offset::kHasMinimums) minimum = Format::minimum(from);
        }
    };

    template <int kRows, class Weights>
    static INLINE void add(const Weights& weights, const Scales* const (&scales)[kStrips],
                           const Input* const (&inputs)[kRows], Sums* sums) {
        for_each_group<kGroups, Dot::kWords>(weights, [&](auto part, int first,
                                                          int g) INLINE_LAMBDA {
            const GroupInput* groups[kRows];
            repeat<kRows, true>([&](int r) INLINE_LAMBDA { groups[r] = inputs[r]->groups + g; });
            const Ints one = make_scale(splat(1));
            Ints totals[kRows][kStrips] = {};
            Dot::add(part, first, groups, 0, {one, one}, totals);
            for_each_sum<kRows>([&](int r, int s) INLINE_LAMBDA {
                Floats& sum = sums[r].strips[s];
                if constexpr (Offset::kHasMinimums)
                    sum = fma(scales[s]->minimum, splat(groups[r]->shares[0]), sum);
                sum = fma(to_floats(totals[r][s]), scales[s]->groups[g] * groups[r]->scale, sum);
            });
        });
    }
};

// Floats are taken in blocks of 32, and their inputs are not rounded.
struct Unscaled {
    using Arithmetic = Unscaled;
    static constexpr int kValues = 32, kVectors = kValues, kGroups = 1;
    static constexpr int kParts = 1, kPartWords = 0;

    struct Input {
        float values[kValues];

        INLINE void fill(const float* from) { std::memcpy(values, from, sizeof values); }
    };

    struct Scales {
        template <class Block>
        INLINE void fill(Block /*from*/) {}
    };

    template <int kRows, class Weights>
    static INLINE void add(const Weights& weights, const Scales* const (&/*scales*/)[kStrips],
                           const Input* const (&inputs)[kRows], Sums* sums) {
        // Each block starts its chains afresh, so that one row does not wait for the block before.
        Floats chains[kRows][kStrips];
        repeat<kValues, true>([&](int i) INLINE_LAMBDA {
            const Floats words[kStrips] = {Floats(weights.word(0, i)), Floats(weights.word(1, i))};
            for_each_sum<kRows>([&](int r, int s) INLINE_LAMBDA {
                const Floats value = splat(inputs[r]->values[i]);
                chains[r][s] = i ? fma(words[s], value, chains[r][s]) : words[s] * value;
            });
        });
        for_each_sum<kRows>([&](int r, int s) INLINE_LAMBDA { sums[r].strips[s] += chains[r][s]; });
    }
};

}  // namespace localspec
