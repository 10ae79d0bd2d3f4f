#include "attention/attention.h"

#include "attention/cache.h"
#include "attention/round.h"

namespace localspec {
namespace {

// A head of the cache is read once for up to so many queries. localspec's memory plan counts on it.
constexpr int64_t kQueriesAHead = 128;
// While queries and scores stay within these limits, a round takes more heads. A cell's heads are
// contiguous, and memory gives long runs faster.
constexpr int64_t kMostQueries = 256;
constexpr int64_t kMostScores = 1 << 20;

}  // namespace

Round::Round(const ggml_tensor& attention, Arena& arena, int threads)
    : op(attention),
      q(*op.src[0]),
      k(*op.src[1]),
      v(*op.src[2]),
      mask(op.src[3]),
      sinks(op.src[4]),
      cell_list(op.src[5]),
      group(q.ne[2] / k.ne[2]),
      columns(cell_list ? cell_list->ne[0] : k.ne[1]),
      tiles(divide_up(columns, kTileCells)),
      padded_key_size(GGML_PAD(k.ne[0], kLanes)),
      spans(divide_up(v.ne[0], kSpanValues)),
      most_rows(std::clamp<int64_t>(kQueriesAHead / group, 1, q.ne[1])) {
    const int64_t room = std::min(kMostQueries, kMostScores / (tiles * kTileCells));
    most_heads = std::clamp<int64_t>(room / (most_rows * group), 1, k.ne[2]);
    most_heads = divide_up(k.ne[2], divide_up(k.ne[2], most_heads));  // Rounds are of even size.

    const int64_t most_queries = most_heads * most_rows * group;
    seen = arena.take<uint32_t>(tiles * most_rows);
    scores = arena.take<float>(tiles * most_queries * kTileCells);
    states = arena.take<SpanState>(most_heads * spans * most_rows);
    totals = arena.take<Words>(most_queries * spans * kSpanValues / kLanes);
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
            arena.take<Floats>(most_queries),
            arena.take<int64_t>(most_queries),
            arena.take<QueryWeights>(most_queries)};
}

Workspace Round::workspace(int thread) const {
    Arena arena(workspaces_ + thread * workspace_bytes_);
    return take_workspace(arena);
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
    Arena arena;
    const Round measured(op, arena, threads);
    return arena.size();
}

void attend(Thread& thread, const ggml_tensor& op) {
    Arena arena(thread.work);
    Round round(op, arena, thread.count);
    const int64_t rows = round.q.ne[1];
    const int64_t heads = round.k.ne[2];
    for (round.slice = 0; round.slice < round.q.ne[3]; round.slice++) {
        for (round.first_head = 0; round.first_head < heads; round.first_head += round.most_heads) {
            for (round.first_row = 0; round.first_row < rows; round.first_row += round.most_rows) {
                round.heads = std::min(round.most_heads, heads - round.first_head);
                round.rows = std::min(round.most_rows, rows - round.first_row);
                if (round.slice || round.first_head || round.first_row) thread.wait_for_all();
                score_keys(thread, round);
                thread.wait_for_all();
                weigh_scores(thread, round);
                thread.wait_for_all();
                sum_values(thread, round);
            }
        }
    }
}

}  // namespace localspec
