// From queries and keys to softmax weights.

#include <cmath>

#include "attention/cache.h"
#include "attention/round.h"

namespace localspec {
namespace {

struct Options {
    float scale, max_bias, soft_cap;
};

// ALiBi multiplies the mask by a slope that falls geometrically from head to head.
float slope_of(int64_t head, int64_t heads, float max_bias) {
    if (max_bias <= 0) return 1;
    const float whole = std::exp2(std::floor(std::log2(static_cast<float>(heads))));
    const auto index = static_cast<float>(head);
    return std::exp2(-max_bias / whole * (index < whole ? index + 1 : index - whole + 0.5F));
}

void copy_queries(const Round& round, const Workspace& own, Options options) {
    const float scale = options.soft_cap != 0 ? options.scale / options.soft_cap : options.scale;
    float* to = own.queries;
    float* slope = own.slopes;
    for (int64_t head = round.first_head; head < round.first_head + round.heads; head++) {
        for (int64_t row = round.first_row; row < round.first_row + round.rows; row++) {
            for (int64_t member = 0; member < round.group; member++, to += round.padded_key_size) {
                const int64_t query_head = head * round.group + member;
                const float* from = row_of<float>(round.q, row, query_head, round.slice);
                *slope++ = slope_of(query_head, round.q.ne[2], options.max_bias);
                int64_t i = 0;
                for (; i + kLanes <= round.q.ne[0]; i += kLanes)
                    store(to + i, load<Floats>(from + i) * scale);
                for (; i < round.q.ne[0]; i++) to[i] = from[i] * scale;
                std::fill(to + round.q.ne[0], to + round.padded_key_size, 0.0F);
            }
        }
    }
}

// Widens one tile of each row's mask, and notes which cells the row sees.
void read_masks(const Round& round, const Workspace& own, int64_t tile) {
    const int64_t first = tile * kTileCells;
    const int64_t count = std::min<int64_t>(kTileCells, round.columns - first);
    Words lane_bits{};
    UNROLLED
    for (int lane = 0; lane < kLanes; lane++) lane_bits[lane] = 1U << lane;
    for (int64_t row = 0; row < round.rows; row++) {
        uint16_t padded[kTileCells] = {};
        const uint16_t* halves = padded;
        if (round.mask) {
            halves = round.mask_of(row) + first;
            __builtin_prefetch(halves + 2 * kTileCells);
        }
        if (count < kTileCells) {
            std::memmove(padded, halves, count * sizeof(uint16_t));
            std::fill(padded + count, padded + kTileCells, kMasked);
            halves = padded;
        }
        Words bits{};
        UNROLLED
        for (int i = 0; i < kTileVectors; i++) {
            const Floats mask = widen_halves(load<Halves>(halves + i * kLanes));
            own.masks[row * kTileVectors + i] = mask;
            bits |= Words(mask != -INFINITY) & lane_bits << i * kLanes;
        }
        const uint32_t seen = fold(bits, [](Words a, Words b) { return a | b; })[0];
        round.seen[tile * round.rows + row] = seen;
        own.counts[row] += __builtin_popcount(seen);
    }
}

// This is one query's part in a tile.
struct Query {
    int64_t index;
    const Floats* masks;
};

// Multiplies one vector of each query by that of each of four keys.
template <int kQueries>
INLINE void add_products(const float* const (&queries)[kQueries], const float* keys, int64_t size,
                         int64_t at, bool is_first, Floats (&sums)[kQueries][4]) {
    Floats parts[kQueries];
    UNROLLED
    for (int n = 0; n < kQueries; n++) parts[n] = load<Floats>(queries[n] + at);
    UNROLLED
    for (int key = 0; key < 4; key++) {
        const auto part = in_register(load<Floats>(keys + key * size + at));
        UNROLLED
        for (int n = 0; n < kQueries; n++)
            sums[n][key] =
                in_register(is_first ? parts[n] * part : fma(parts[n], part, sums[n][key]));
    }
}

// Gives the dot products of each query with kLanes keys. A key's lane has no effect on its product.
// kSize is the padded size of a key, or 0 for any.
template <int kQueries, int kSize>
INLINE void dot_products(const float* const (&queries)[kQueries], const float* keys, int64_t size,
                         Floats (&products)[kQueries], Prefetcher& prefetcher) {
    Floats quads[kQueries][kLanes / 4];
    UNROLLED
    for (int quad = 0; quad < kLanes / 4; quad++, keys += 4 * size) {
        Floats sums[kQueries][4];
        UNROLLED
        for (int at = 0; at < (kSize ? kSize : kLanes); at += kLanes) {
            if (at % 64 == 0) prefetcher.step();
            add_products(queries, keys, size, at, at == 0, sums);
        }
        for (int64_t at = kLanes; !kSize && at < size; at += kLanes) {
            if (at % 64 == 0) prefetcher.step();
            add_products(queries, keys, size, at, false, sums);
        }
        UNROLLED
        for (int n = 0; n < kQueries; n++) quads[n][quad] = sum_within_quads(sums[n]);
        forget_loads();
    }
    UNROLLED
    for (int n = 0; n < kQueries; n++) products[n] = sum_quads(quads[n]);
}

template <int kQueries, int kSize>
void score_queries(const Round& round, const Workspace& own, int64_t tile, const Query* queries,
                   Prefetcher& __restrict prefetcher) {
    const float soft_cap = load<Options>(round.op.op_params).soft_cap;
    const int64_t size = kSize ? kSize : round.padded_key_size;
    const float* values[kQueries];
    float* scores[kQueries];
    UNROLLED
    for (int n = 0; n < kQueries; n++) {
        values[n] = own.queries + queries[n].index * size;
        scores[n] = round.scores_of(tile, queries[n].index);
    }
    const float* keys = own.cells;
    for (int i = 0; i < kTileCells; i += kLanes, keys += kLanes * size) {
        Floats products[kQueries];
        dot_products<kQueries, kSize>(values, keys, size, products, prefetcher);
        UNROLLED
        for (int n = 0; n < kQueries; n++) store(scores[n] + i, products[n]);
    }
    for (int n = 0; n < kQueries; n++) {
        const auto [index, masks] = queries[n];
        const Floats slope = splat(own.slopes[index]);
        Floats peak = own.peaks[index];
        UNROLLED
        for (int i = 0; i < kTileVectors; i++) {
            auto score = load<Floats>(scores[n] + i * kLanes);
            // A NaN becomes an infinite peak, which leaves no weights and so gives NaN again.
            const Ints is_number = magnitude_bits(score) <= kInfinityBits;
            if (soft_cap != 0) score = tanh(score) * soft_cap;
            score = is_number ? fma(masks[i], slope, score) : splat(INFINITY);
            score = masks[i] == -INFINITY ? masks[i] : score;
            store(scores[n] + i * kLanes, score);
            peak = larger(peak, score);
        }
        own.peaks[index] = peak;
    }
}

// Scores the decoded keys of one head and tile.
template <int kSize>
void score_tile(const Round& round, const Workspace& own, int64_t tile, int64_t head,
                Prefetcher& prefetcher) {
    Query queries[kQueriesAtOnce];
    int count = 0;
    for (int64_t row = 0; row < round.rows; row++) {
        if (!round.seen[tile * round.rows + row]) continue;
        for (int64_t member = 0; member < round.group; member++) {
            queries[count] = {round.first_query(head, row) + member,
                              own.masks + row * kTileVectors};
            if (++count < kQueriesAtOnce) continue;
            score_queries<kQueriesAtOnce, kSize>(round, own, tile, queries, prefetcher);
            count = 0;
        }
    }
    if (count == 2) score_queries<2, kSize>(round, own, tile, queries, prefetcher);
    if (count == 1) score_queries<1, kSize>(round, own, tile, queries, prefetcher);
}

// Turns one query's scores into weights, and returns their sum as multiples of kWeightUnit.
INLINE Longs weigh_tile(float* scores, float largest) {
    Floats weights[kTileVectors];
    UNROLLED
    for (int i = 0; i < kTileVectors; i++) weights[i] = load<Floats>(scores + i * kLanes) - largest;
    exponentiate(weights);
    Words units{};  // These stay within 2^31.
    UNROLLED
    for (int i = 0; i < kTileVectors; i++) {
        // values.cpp needs the last bit of every weight but zero to be set.
        store(scores + i * kLanes, Words(weights[i]) | Words(weights[i] > 0.0F) >> 31);
        units += Words(nearest(weights[i] * (1 / kWeightUnit)));
    }
    return (Longs(units) & UINT32_MAX) + (Longs(units) >> 32);
}

}  // namespace

void score_keys(const Thread& thread, const Round& round) {
    const Workspace own = round.workspace(thread.index);
    const auto options = load<Options>(round.op.op_params);
    const Decoder decode = find_decoder(round.k.type);
    const int64_t size = round.padded_key_size;
    const auto score = size == 64 ? score_tile<64> : size == 128 ? score_tile<128> : score_tile<0>;
    copy_queries(round, own, options);
    std::fill_n(own.counts, round.rows, 0);
    std::fill_n(own.peaks, round.queries(), splat(-INFINITY));

    Prefetcher prefetcher;
    for (int64_t tile = round.own_tiles.begin; tile < round.own_tiles.end; tile++) {
        read_masks(round, own, tile);
        if (!round.is_seen(tile)) continue;
        const char* cells[kTileCells];
        round.find_cells(round.k, tile, cells);
        prefetcher.aim(round, round.k, tile + 1);
        for (int64_t head = 0; head < round.heads; head++) {
            decode({cells, head * round.k.nb[2], 0, round.k.ne[0]}, size, own.cells, prefetcher);
            score(round, own, tile, head, prefetcher);
        }
    }
}

void weigh_scores(const Thread& thread, const Round& round) {
    const Workspace own = round.workspace(thread.index);
    float* largest = own.largest;
    std::fill_n(largest, round.queries(), -INFINITY);
    for (int other = 0; other < thread.count; other++) {
        const Floats* peaks = round.workspace(other).peaks;
        for (int64_t query = 0; query < round.queries(); query++) {
            largest[query] = std::max(largest[query], largest_lane(peaks[query]));
        }
    }
    std::fill_n(own.sums, round.queries(), Longs{});
    for (int64_t tile = round.own_tiles.begin; tile < round.own_tiles.end; tile++) {
        for (int64_t row = 0; row < round.rows; row++) {
            if (!round.seen[tile * round.rows + row]) continue;
            for (int64_t head = 0; head < round.heads; head++) {
                const int64_t first = round.first_query(head, row);
                for (int64_t query = first; query < first + round.group; query++)
                    own.sums[query] += weigh_tile(round.scores_of(tile, query), largest[query]);
            }
        }
    }
}

}  // namespace localspec
