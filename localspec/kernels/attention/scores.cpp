// From queries and keys to softmax weights. Threads take the tiles in turn.

#include <cmath>

#include "attention/cache.h"
#include "attention/round.h"

namespace localspec {
namespace {

constexpr uint16_t kMasked = 0xfc00;  // This is minus infinity as a 16-bit float.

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

void copy_queries(const Round& round, const Workspace& own, float scale) {
    float* to = own.queries;
    for (int64_t head = round.first_head; head < round.first_head + round.heads; head++) {
        for (int64_t row = round.first_row; row < round.first_row + round.rows; row++) {
            for (int64_t member = 0; member < round.group; member++, to += round.padded_key_size) {
                const float* from =
                    row_of<float>(round.q, row, head * round.group + member, round.slice);
                std::transform(from, from + round.q.ne[0], to,
                               [=](float value) { return value * scale; });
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
            halves = row_of<uint16_t>(*round.mask, round.first_row + row, 0,
                                      round.slice % round.mask->ne[3]) +
                     first;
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
        round.seen[tile * round.rows + row] = fold(bits, [](Words a, Words b) { return a | b; })[0];
    }
}

// Returns the dot products of a query with kLanes keys. A key's lane has no effect on its product.
template <int kSize>
INLINE Floats dot_products(const float* query, const float* keys, int64_t size) {
    if (kSize) size = kSize;
    Floats sums[kLanes];
    UNROLLED
    for (int key = 0; key < kLanes; key++)
        sums[key] = load<Floats>(query) * load<Floats>(keys + key * size);
    for (int64_t i = kLanes; i < size; i += kLanes) {
        const auto part = load<Floats>(query + i);
        UNROLLED
        for (int key = 0; key < kLanes; key++)
            sums[key] = fma(part, load<Floats>(keys + key * size + i), sums[key]);
    }
    return sum_each(sums);
}

// Scores the decoded keys of one head and tile. kSize is the padded size of a key, or 0 for any.
template <int kSize>
void score_tile(const Round& round, const Workspace& own, int64_t tile, int64_t head,
                Prefetcher& prefetcher) {
    const auto options = load<Options>(round.op.op_params);
    const int64_t size = round.padded_key_size;
    for (int64_t row = 0; row < round.rows; row++) {
        if (!round.seen[tile * round.rows + row]) continue;
        for (int64_t member = 0; member < round.group; member++) {
            const int64_t query = round.first_query(head, row) + member;
            const float slope = slope_of((round.first_head + head) * round.group + member,
                                         round.q.ne[2], options.max_bias);
            float* scores = round.scores_of(tile, query);
            Floats peak = own.peaks[query];
            for (int i = 0; i < kTileVectors; i++) {
                prefetcher.step();
                Floats score = dot_products<kSize>(own.queries + query * size,
                                                   own.cells + i * kLanes * size, size);
                // A NaN becomes an infinite peak, which leaves no weights and so gives NaN again.
                const Ints is_number = magnitude_bits(score) <= kInfinityBits;
                if (options.soft_cap != 0) score = tanh(score) * options.soft_cap;
                const Floats mask = own.masks[row * kTileVectors + i];
                score = is_number ? fma(mask, splat(slope), score) : splat(INFINITY);
                score = mask == -INFINITY ? mask : score;
                store(scores + i * kLanes, score);
                peak = larger(peak, score);
            }
            own.peaks[query] = peak;
        }
    }
}

}  // namespace

void score_keys(const Thread& thread, const Round& round) {
    const Workspace own = round.workspace(thread.index);
    const auto options = load<Options>(round.op.op_params);
    const Decoder decode = find_decoder(round.k.type);
    const int64_t size = round.padded_key_size;
    const auto score = size == 64    ? score_tile<64>
                       : size == 128 ? score_tile<128>
                       : size == 256 ? score_tile<256>
                                     : score_tile<0>;
    copy_queries(round, own,
                 options.soft_cap != 0 ? options.scale / options.soft_cap : options.scale);
    std::fill_n(own.peaks, round.queries(), splat(-INFINITY));

    Prefetcher prefetcher;
    for (int64_t tile = thread.index; tile < round.tiles; tile += thread.count) {
        read_masks(round, own, tile);
        if (!round.is_seen(tile)) continue;
        const char* cells[kTileCells];
        round.find_cells(round.k, tile, cells);
        prefetcher.aim(round, round.k, tile + thread.count, 0, round.heads * round.k.nb[2],
                       round.queries() * kTileVectors);
        for (int64_t head = 0; head < round.heads; head++) {
            decode({cells, head * round.k.nb[2], 0, round.k.ne[0]}, size, own.cells);
            score(round, own, tile, head, prefetcher);
        }
    }
}

void weigh_scores(const Thread& thread, const Round& round) {
    const Workspace own = round.workspace(thread.index);
    // The copies of the queries have served, so their place holds each one's largest score.
    float* largest = own.queries;
    std::fill_n(largest, round.queries(), -INFINITY);
    for (int other = 0; other < thread.count; other++) {
        const Floats* peaks = round.workspace(other).peaks;
        for (int64_t query = 0; query < round.queries(); query++) {
            largest[query] = std::max(largest[query], largest_lane(peaks[query]));
        }
    }
    std::fill_n(own.sums, round.queries(), 0);
    for (int64_t tile = thread.index; tile < round.tiles; tile += thread.count) {
        for (int64_t row = 0; row < round.rows; row++) {
            if (!round.seen[tile * round.rows + row]) continue;
            for (int64_t head = 0; head < round.heads; head++) {
                const int64_t first = round.first_query(head, row);
                for (int64_t query = first; query < first + round.group; query++) {
                    float* scores = round.scores_of(tile, query);
                    Words high{};
                    Words low{};
                    UNROLLED
                    for (int i = 0; i < kTileCells; i += kLanes) {
                        const Floats weights =
                            exp_of_negative(load<Floats>(scores + i) - largest[query]);
                        // values.cpp needs the last bit of every weight but zero to be set.
                        store(scores + i, Words(weights) | Words(weights > 0.0F) >> 31);
                        const auto units = Words(nearest(weights * (1 / kWeightUnit)));
                        high += units >> 16;
                        low += units & 0xffff;
                    }
                    const auto add = [](Words a, Words b) { return a + b; };
                    own.sums[query] += (int64_t{fold(high, add)[0]} << 16) + fold(low, add)[0];
                }
            }
        }
    }
}

}  // namespace localspec
