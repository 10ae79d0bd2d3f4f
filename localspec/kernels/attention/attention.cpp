#include "attention/attention.h"

#include "attention/cache.h"
#include "attention/round.h"

namespace localspec {
namespace {

// All the threads together hold the scores of so many queries, or else so many scores. localspec's
// memory plan counts on it.
constexpr int64_t kQueriesHeld = 128, kScoresHeld = 1 << 20;
// The queries and totals of one head of a round stay in the nearest cache.
constexpr int64_t kQueriesAHead = 48;
constexpr int64_t kMostQueries = 256;
constexpr int64_t kFewQueries = 16;  // With fewer, reading the cache takes much of the time.
constexpr size_t kSmallCacheBytes = 1 << 18;

int64_t count_columns(const ggml_tensor& op) {
    return op.src[5] ? op.src[5]->ne[0] : op.src[1]->ne[1];
}

int64_t queries_held(const ggml_tensor& op) {
    return std::max(kQueriesHeld, kScoresHeld / GGML_PAD(count_columns(op), kTileCells));
}

// A pair is a head of the cache and a row of the batch. They are numbered [slice][head][row].
int64_t count_pairs(const ggml_tensor& op) {
    return op.src[0]->ne[3] * op.src[1]->ne[2] * op.src[0]->ne[1];
}

// A thread that takes its own pairs never waits, which suits a long batch or a small cache. But
// memory gives part of each cell at half the speed of whole ones, so otherwise all the threads take
// each round together, and divide its tiles.
bool works_alone(const ggml_tensor& op, int threads) {
    const ggml_tensor& q = *op.src[0];
    const ggml_tensor& k = *op.src[1];
    const int64_t group = q.ne[2] / k.ne[2];
    const int64_t pairs = count_pairs(op);
    const bool is_even = 5 * pairs >= 4 * divide_up(pairs, threads) * threads;
    const bool is_long = q.ne[1] * group >= kQueriesAHead;
    const bool is_small = count_columns(op) * k.nb[1] <= kSmallCacheBytes;
    const bool has_room = queries_held(op) / threads >= std::max(group, kFewQueries);
    return has_room && (is_small || (is_long && is_even));
}

void attend_pairs(Thread& thread, Round& round, Range pairs) {
    const int64_t rows = round.q.ne[1];
    const int64_t heads = round.k.ne[2];
    for (int64_t at = pairs.begin; at < pairs.end; at += round.heads * round.rows) {
        round.slice = at / rows / heads;
        round.first_head = at / rows % heads;
        round.first_row = at % rows;
        const int64_t rows_left = std::min(rows - round.first_row, pairs.end - at);
        round.rows = divide_up(rows_left, divide_up(rows_left, round.most_rows));
        // A cell's heads are contiguous, and memory gives long runs faster.
        const int64_t heads_left = std::min(heads - round.first_head, (pairs.end - at) / rows);
        round.heads =
            round.rows < rows ? 1 : divide_up(heads_left, divide_up(heads_left, round.most_heads));
        if (at > pairs.begin) thread.wait_for_all();
        round.take_tiles(thread);
        score_keys(thread, round);
        thread.wait_for_all();
        weigh_scores(thread, round);
        thread.wait_for_all();
        sum_values(thread, round);
    }
}

size_t round_size(const ggml_tensor& op, int threads, int rounds_at_once) {
    Arena arena;
    const Round measured(op, arena, threads, rounds_at_once);
    return arena.size();
}

}  // namespace

Round::Round(const ggml_tensor& attention, Arena& arena, int threads, int rounds_at_once)
    : op(attention),
      q(*op.src[0]),
      k(*op.src[1]),
      v(*op.src[2]),
      mask(op.src[3]),
      sinks(op.src[4]),
      cell_list(op.src[5]),
      group(q.ne[2] / k.ne[2]),
      columns(count_columns(op)),
      tiles(divide_up(columns, kTileCells)),
      padded_key_size(GGML_PAD(k.ne[0], kLanes)),
      spans(divide_up(v.ne[0], kSpanValues)) {
    const int64_t room = std::min(kMostQueries, queries_held(op) / rounds_at_once);
    most_rows = std::clamp<int64_t>(std::min(room, kQueriesAHead * threads) / group, 1, q.ne[1]);
    most_heads =
        std::clamp<int64_t>(room / (q.ne[1] * group), 1, most_rows < q.ne[1] ? 1 : k.ne[2]);

    const int64_t most_queries = most_heads * most_rows * group;
    seen = arena.take<uint32_t>(tiles * most_rows);
    scores = arena.take<float>(tiles * most_queries * kTileCells);
    Arena one;
    take_workspace(one);
    workspace_bytes_ = one.size();
    workspaces_ = arena.take<char>(threads * workspace_bytes_);
}

Workspace Round::take_workspace(Arena& arena) const {
    const int64_t most_queries = most_heads * most_rows * group;
    return {arena.take<float>(most_queries * padded_key_size),
            arena.take<float>(kTileCells * std::max<int64_t>(padded_key_size, kSpanValues)),
            arena.take<Floats>(most_rows * kTileVectors),
            arena.take<float>(most_queries),
            arena.take<Floats>(most_queries),
            arena.take<float>(most_queries),
            arena.take<Longs>(most_queries),
            arena.take<QueryWeights>(most_queries),
            arena.take<int64_t>(most_rows),
            arena.take<SpanState>(most_heads * spans * most_rows),
            arena.take<int32_t>(most_heads * spans * most_rows),
            arena.take<Words>(most_queries * spans * kSpanValues / kLanes)};
}

Workspace Round::workspace(int thread) const {
    Arena arena(workspaces_ + thread * workspace_bytes_);
    return take_workspace(arena);
}

// The last rows of a batch see the most, so the search begins with them.
bool Round::is_in_sight(int64_t tile) const {
    const int64_t count = std::min<int64_t>(kTileCells, columns - tile * kTileCells);
    for (int64_t row = rows - 1; mask && row >= 0; row--) {
        const uint16_t* halves = mask_of(row) + tile * kTileCells;
        if (std::any_of(halves, halves + count, [](uint16_t half) { return half != kMasked; }))
            return true;
    }
    return !mask;
}

void Round::take_tiles(const Thread& thread) {
    own_tiles = {0, tiles};
    if (thread.count == 1) return;
    int64_t in_sight = 0;
    for (int64_t tile = 0; tile < tiles; tile++) in_sight += is_in_sight(tile);
    const auto [begin, end] = thread.share(in_sight);
    own_tiles = {0, 0};
    for (int64_t tile = 0, passed = 0; passed < end; tile++) {
        if (passed <= begin) own_tiles.begin = tile;
        passed += is_in_sight(tile);
        own_tiles.end = tile + 1;
    }
    if (begin == end) own_tiles = {0, 0};
}

bool can_attend(const ggml_tensor& op) {
    const ggml_tensor& q = *op.src[0];
    const ggml_tensor& k = *op.src[1];
    const ggml_tensor& v = *op.src[2];
    const ggml_tensor* mask = op.src[3];
    const bool one_mask = !mask || (mask->type == GGML_TYPE_F16 && mask->ne[2] == 1);
    return q.type == GGML_TYPE_F32 && find_decoder(k.type) && find_decoder(v.type) && one_mask &&
           k.ne[2] == v.ne[2] && k.ne[1] > 0 && q.ne[1] > 0;
}

size_t attention_work_size(const ggml_tensor& op, int threads) {
    return works_alone(op, threads) ? threads * round_size(op, 1, threads)
                                    : round_size(op, threads, 1);
}

void attend(Thread& thread, const ggml_tensor& op) {
    if (works_alone(op, thread.count)) {
        Arena arena(static_cast<char*>(thread.work) +
                    thread.index * round_size(op, 1, thread.count));
        Round round(op, arena, 1, thread.count);
        Barrier barrier;
        Thread alone{0, 1, nullptr, &barrier};
        attend_pairs(alone, round, thread.share(count_pairs(op)));
    } else {
        Arena arena(thread.work);
        Round round(op, arena, thread.count, 1);
        attend_pairs(thread, round, {0, count_pairs(op)});
    }
}

}  // namespace localspec
