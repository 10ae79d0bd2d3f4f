// A round is some rows of the batch with some heads of the cache, whose scores are held at once.
#pragma once

#include <algorithm>

#include "ggml_api.h"
#include "simd/simd.h"
#include "thread.h"

namespace localspec {

constexpr int kTileCells = 32;  // A tile is so many consecutive columns of the mask.
constexpr int kTileVectors = kTileCells / kLanes;
constexpr int kQueriesAtOnce = 3;     // With four vectors each, their sums fill AVX2's registers.
constexpr int kSpanValues = 64;       // A span is so many consecutive values of one head.
constexpr uint16_t kMasked = 0xfc00;  // This is minus infinity as a 16-bit float.
constexpr float kWeightUnit = 0x1p-28F;  // Weights are summed as multiples of this.

// This is what a span of one row's results has reached in the pass over the values.
struct SpanState {
    int32_t bound_bits;  // No value that the row has seen is as large as this float.
    int32_t first_tile;  // The totals hold the tiles from here on, which have all had that bound.
};

// This is what the pass over the values needs to know of one query's weights.
struct QueryWeights {
    float sum;
    float reach;  // This power of two exceeds the sum of a tile's light weights.
    float heavy;  // A weight above this is not light.
};

// Each thread has one of these.
struct Workspace {
    float* queries;  // [query][padded_key_size], scaled
    float* cells;   // [kTileCells][padded_key_size] of keys, or [kTileCells][kSpanValues] of values
    Floats* masks;  // [row][kTileVectors]
    float* slopes;  // [query], by which ALiBi multiplies the mask
    Floats* peaks;  // [query], the largest scores in this thread's tiles
    float* largest;         // [query], the largest score of all
    Longs* sums;            // [query], the weights in this thread's tiles, in kWeightUnit
    QueryWeights* weights;  // [query]
    int64_t* counts;        // [row], the cells that it sees in this thread's tiles
    SpanState* states;      // [head][span][row]
    int32_t* bounds;        // [head][span][row], the bounds that this thread found by itself
    Words* totals;          // [head][span][row][member][kSpanValues / kLanes]
};

// Queries are numbered [head][row][member], where the members of a group share a head of the cache.
struct Round {
    const ggml_tensor& op;
    const ggml_tensor& q;  // [slice][query head][row][value]
    const ggml_tensor& k;  // [slice][head][cell][value]
    const ggml_tensor& v;
    const ggml_tensor* mask;       // [slice][1][row][column]
    const ggml_tensor* sinks;      // [query head]
    const ggml_tensor* cell_list;  // [slice][column]. Without it, each column is that cell.

    int64_t group, columns, tiles, padded_key_size, spans;
    int64_t most_rows, most_heads;
    int64_t slice = 0, first_row = 0, rows = 0, first_head = 0, heads = 0;
    Range own_tiles{};

    uint32_t* seen;  // [tile][row], a bit for each cell that the row attends to
    float* scores;   // [tile][query][kTileCells]. They are replaced by weights.

    Round(const ggml_tensor& attention, Arena& arena, int threads, int rounds_at_once);

    // Each thread takes consecutive tiles, with an even share of those that some row sees.
    void take_tiles(const Thread& thread);

    [[nodiscard]] Workspace workspace(int thread) const;
    [[nodiscard]] int64_t queries() const { return heads * rows * group; }
    [[nodiscard]] int64_t first_query(int64_t head, int64_t row) const {
        return (head * rows + row) * group;
    }
    [[nodiscard]] float* scores_of(int64_t tile, int64_t query) const {
        return scores + (tile * queries() + query) * kTileCells;
    }

    [[nodiscard]] const uint16_t* mask_of(int64_t row) const {
        return row_of<uint16_t>(*mask, first_row + row, 0, slice % mask->ne[3]);
    }

    [[nodiscard]] bool is_seen(int64_t tile) const {
        return std::any_of(seen + tile * rows, seen + (tile + 1) * rows,
                           [](uint32_t bits) { return bits; });
    }

    // Finds the round's first head in each cell of a tile. Padding gets a cell that no row sees
    // there.
    void find_cells(const ggml_tensor& cache, int64_t tile,
                    const char* (&cells)[kTileCells]) const {
        const char* base = row_of(cache, 0, first_head, slice / (q.ne[3] / cache.ne[3]));
        const int32_t* list = cell_list ? row_of<int32_t>(*cell_list, slice) : nullptr;
        for (int i = 0; i < kTileCells; i++) {
            const int64_t column = std::min(tile * kTileCells + i, columns - 1);
            cells[i] = base + (list ? std::max(list[column], 0) : column) * cache.nb[1];
        }
    }

  private:
    Workspace take_workspace(Arena& arena) const;
    [[nodiscard]] bool is_in_sight(int64_t tile) const;

    char* workspaces_;
    size_t workspace_bytes_;
};

// These are the steps of a round. All threads finish each of them before any starts the next.
void score_keys(const Thread& thread, const Round& round);
void weigh_scores(const Thread& thread, const Round& round);
void sum_values(Thread& thread, const Round& round);

}  // namespace localspec
