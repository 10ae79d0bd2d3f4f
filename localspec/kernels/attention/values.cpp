// The weighted sum of the values, which is the same in any order of the cells.
//
// An accumulator starts at 1.5 times a power of two and never leaves that binade, so each fused
// multiply-add rounds its product to one fixed grid. Only a tie could make that rounding depend on
// what was added before, and there is none: a weight's 24 bits end in a one, so its product with
// any value has at least 24 significant bits, and fewer than 23 of them lie above the grid. After
// each tile, the accumulator's distance from its start joins an integer total.
//
// The grid follows from the sum of the weights and from a bound on the values that the row sees.
// The bound is found on the way. When it grows, or another thread has found a larger one, the
// totals start afresh, and the earlier tiles are added again at the end. Bounds are powers of four,
// so that this is rare after the first few tiles.
//
// In a long context the grid is made finer, or many small terms would round to nothing. The few
// weights that are then too heavy for the accumulator are added to the total one by one.

#include <cmath>

#include "attention/cache.h"
#include "attention/round.h"

namespace localspec {
namespace {

constexpr int kSpanVectors = kSpanValues / kLanes;
constexpr float kGridSteps = 0x1p22F;  // An accumulator may move so far each way.
// The grid is halved each time that the context doubles this.
constexpr int64_t kCellsAGrid = 1024;
constexpr int kMostHalvings = 8;              // With more, a total could overflow.
constexpr int32_t kLeastBound = 87 << 23;     // These are the bits of 2^-40.
constexpr int32_t kLargestBound = 187 << 23;  // A value above 2^60 counts as not finite.

// Returns the bits of the next power of four above a magnitude.
int32_t bound_above(int32_t bits) {
    return bits >= kLargestBound ? kInfinityBits
                                 : std::max(kLeastBound, ((bits >> 23) + 1 | 1) << 23);
}

// This is one query's part in a tile.
struct Term {
    const float* weights;
    Words* totals;
    float start;
};

template <int kTerms, int kVectors>
INLINE void add_cell(const Term* terms, int cell, const float* values,
                     Floats (&sums)[kTerms][kVectors]) {
    Floats weights[kTerms];
    UNROLLED
    for (int t = 0; t < kTerms; t++) weights[t] = splat(terms[t].weights[cell]);
    UNROLLED
    for (int i = 0; i < kVectors; i++) {
        const auto value = in_register(load<Floats>(values + i * kLanes));
        UNROLLED
        for (int t = 0; t < kTerms; t++)
            sums[t][i] = in_register(fma(weights[t], value, sums[t][i]));
    }
}

template <int kTerms, int kVectors>
__attribute__((noinline)) void add_terms(const Term* __restrict terms, const float* values,
                                         Prefetcher& __restrict prefetcher) {
    for (int first = 0; first < kSpanVectors; first += kVectors) {
        Floats sums[kTerms][kVectors];
        UNROLLED
        for (int t = 0; t < kTerms; t++) {
            UNROLLED
            for (int i = 0; i < kVectors; i++) sums[t][i] = splat(terms[t].start);
        }
        // A whole span prefetches a line for each cell.
        constexpr int kRun = Prefetcher::kStreams * kSpanVectors / kVectors;
        for (int run = 0; run < kTileCells; run += kRun) {
            prefetcher.step();
            _Pragma("GCC unroll 2") for (int cell = run; cell < run + kRun; cell++) {
                add_cell(terms, cell, values + cell * kSpanValues + first * kLanes, sums);
            }
        }
        UNROLLED
        for (int t = 0; t < kTerms; t++) {
            const auto start = bit_cast<uint32_t>(terms[t].start);
            UNROLLED
            for (int i = 0; i < kVectors; i++)
                terms[t].totals[first + i] += Words(sums[t][i]) - start;
        }
    }
}

// Each thread sums its own tiles, for each triple of a head, a span and a row.
class ValueSums {
  public:
    ValueSums(Thread& thread, const Round& round)
        : thread_(thread),
          round_(round),
          own_(round.workspace(thread.index)),
          decode_(find_decoder(round.v.type, true)),
          spans_(round.heads * round.spans),
          triples_(spans_ * round.rows) {}

    void run() {
        gather_weights();
        std::fill_n(own_.states, triples_, SpanState{0, 0});
        std::fill(totals_of(0), totals_of(triples_), Words{});
        for (int64_t tile = round_.own_tiles.begin; tile < round_.own_tiles.end; tile++) {
            if (!round_.is_seen(tile)) continue;
            round_.find_cells(round_.v, tile, cells_);
            prefetcher_.aim(round_, round_.v, tile + 1);
            for (int64_t span = 0; span < spans_; span++) add_tile(span, tile, false);
        }
        for (int64_t triple = 0; triple < triples_; triple++)
            own_.bounds[triple] = own_.states[triple].bound_bits;
        thread_.wait_for_all();
        for_each_other([&](const Workspace& other) {
            for (int64_t triple = 0; triple < triples_; triple++)
                raise_bound(triple, other.bounds[triple], round_.own_tiles.end);
        });
        for (int64_t span = 0; span < spans_; span++) add_earlier_tiles(span);
        thread_.wait_for_all();
        const Range triples = thread_.share(triples_);
        for_each_other([&](const Workspace& other) {
            const Words* theirs = other.totals + (totals_of(triples.begin) - own_.totals);
            for (Words* total = totals_of(triples.begin); total < totals_of(triples.end); total++)
                *total += *theirs++;
        });
        for (int64_t triple = triples.begin; triple < triples.end; triple++) write_results(triple);
    }

  private:
    [[nodiscard]] Words* totals_of(int64_t triple) const {
        return own_.totals + triple * round_.group * kSpanVectors;
    }

    template <class Visit>
    void for_each_other(Visit visit) const {
        for (int other = 0; other < thread_.count; other++) {
            if (other != thread_.index) visit(round_.workspace(other));
        }
    }

    void gather_weights() const {
        const Round& round = round_;
        for (int64_t query = 0; query < round.queries(); query++) {
            const int64_t row = query / round.group % round.rows;
            int64_t cells = own_.counts[row];
            Longs lanes = own_.sums[query];
            for_each_other([&](const Workspace& other) {
                cells += other.counts[row];
                lanes += other.sums[query];
            });
            uint64_t units = 0;
            for (int lane = 0; lane < kLanes / 2; lane++) units += lanes[lane];
            int halvings = 0;
            while (halvings < kMostHalvings && cells >= kCellsAGrid << (halvings + 1)) halvings++;
            const float sum = static_cast<float>(units) * kWeightUnit;
            // The margin is for the roundings of the sum and of the terms.
            const int32_t exponent = (bit_cast<int32_t>(std::max(sum, 1.0F) * 1.02F) >> 23) + 1;
            const auto reach = bit_cast<float>((exponent - halvings) << 23);
            // A row that sees cells has weights, unless a score was not a number.
            own_.weights[query] = {cells && !units ? NAN : sum, reach,
                                   halvings ? reach / (kTileCells + 1) : INFINITY};
        }
    }

    // The tiles before `tile` must then be added again.
    void raise_bound(int64_t triple, int32_t bound_bits, int64_t tile) const {
        if (bound_bits <= own_.states[triple].bound_bits) return;
        own_.states[triple] = {bound_bits, static_cast<int32_t>(tile)};
        std::fill(totals_of(triple), totals_of(triple + 1), Words{});
    }

    // Raises the bounds of the rows that see a larger value in the decoded tile.
    void raise_bounds(int64_t span, int64_t tile) const {
        int32_t sizes[kTileCells];
        for (int cell = 0; cell < kTileCells; cell++) {
            float* values = own_.cells + cell * kSpanValues;
            Ints size{};
            UNROLLED
            for (int i = 0; i < kSpanValues; i += kLanes)
                size = larger(size, magnitude_bits(load<Floats>(values + i)));
            sizes[cell] = largest_lane(size);
            // Even a weight of zero would carry a NaN to the rows that do not see this cell.
            if (sizes[cell] >= kLargestBound) std::fill_n(values, kSpanValues, 0.0F);
        }
        const int32_t largest = *std::max_element(sizes, sizes + kTileCells);
        for (int64_t row = 0; row < round_.rows; row++) {
            const int64_t triple = span * round_.rows + row;
            const uint32_t seen = round_.seen[tile * round_.rows + row];
            if (!seen || largest < own_.states[triple].bound_bits) continue;
            int32_t size = 0;
            for (int cell = 0; cell < kTileCells; cell++)
                size = std::max(size, seen >> cell & 1 ? sizes[cell] : 0);
            raise_bound(triple, bound_above(size), tile);
        }
    }

    // Adds a term's heavy weights to its totals, and leaves the others in `light`.
    void split_heavy(Term& term, float heavy, float* light) const {
        Ints is_heavy{};
        UNROLLED
        for (int i = 0; i < kTileCells; i += kLanes)
            is_heavy |= load<Floats>(term.weights + i) > heavy;
        if (!any(is_heavy)) return;
        const float step = term.start / 3 / kGridSteps;
        for (int cell = 0; cell < kTileCells; cell++) {
            const float weight = term.weights[cell];
            light[cell] = weight > heavy ? 0 : weight;
            if (weight <= heavy) continue;
            UNROLLED
            for (int i = 0; i < kSpanVectors; i++) {
                const auto values = load<Floats>(own_.cells + cell * kSpanValues + i * kLanes);
                term.totals[i] += Words(nearest(values * (weight / step)));
            }
        }
        term.weights = light;
    }

    void add_tile(int64_t span, int64_t tile, bool is_earlier) {
        const Round& round = round_;
        const int64_t head = span / round.spans;
        const int64_t first = span % round.spans * kSpanValues;
        const Stretch stretch{cells_, head * round.v.nb[2], first,
                              std::min<int64_t>(kSpanValues, round.v.ne[0] - first)};
        const int32_t largest = decode_(stretch, kSpanValues, own_.cells, prefetcher_);
        const uint32_t* seen = round.seen + tile * round.rows;
        const SpanState* states = own_.states + span * round.rows;
        bool exceeds = largest >= kLargestBound;
        for (int64_t row = 0; row < round_.rows; row++)
            exceeds |= seen[row] && largest >= states[row].bound_bits;
        if (exceeds) raise_bounds(span, tile);

        Term terms[kQueriesAtOnce];
        float light[kQueriesAtOnce][kTileCells];
        int count = 0;
        for (int64_t row = 0; row < round_.rows; row++) {
            if (!seen[row] || (is_earlier && tile >= states[row].first_tile)) continue;
            for (int64_t member = 0; member < round.group; member++) {
                const int64_t query = round.first_query(head, row) + member;
                const QueryWeights& weights = own_.weights[query];
                const float range = weights.reach * bit_cast<float>(states[row].bound_bits);
                terms[count] = {round.scores_of(tile, query),
                                totals_of(span * round.rows + row) + member * kSpanVectors,
                                3 * range};
                if (weights.heavy < 1) split_heavy(terms[count], weights.heavy, light[count]);
                if (++count == kQueriesAtOnce) {
                    add_terms<kQueriesAtOnce, 4>(terms, own_.cells, prefetcher_);
                    count = 0;
                }
            }
        }
        if (count == 2) add_terms<2, 4>(terms, own_.cells, prefetcher_);
        if (count == 1) add_terms<1, std::min(kSpanVectors, 8)>(terms, own_.cells, prefetcher_);
    }

    void add_earlier_tiles(int64_t span) {
        const SpanState* states = own_.states + span * round_.rows;
        int32_t latest = 0;
        for (int64_t row = 0; row < round_.rows; row++)
            latest = std::max(latest, states[row].first_tile);
        for (int64_t tile = round_.own_tiles.begin; tile < latest; tile++) {
            if (!round_.is_seen(tile)) continue;
            round_.find_cells(round_.v, tile, cells_);
            add_tile(span, tile, true);
        }
    }

    // A sink is one more score in the softmax, without a value.
    [[nodiscard]] float sink_weight(int64_t query, int64_t query_head) const {
        if (!round_.sinks) return 0;
        return std::exp(row_of<float>(*round_.sinks, 0)[query_head] - own_.largest[query]);
    }

    void write_results(int64_t triple) const {
        const Round& round = round_;
        const int64_t row = triple % round.rows;
        const int64_t head = triple / round.rows / round.spans;
        const int64_t first = triple / round.rows % round.spans * kSpanValues;
        const auto bound = bit_cast<float>(own_.states[triple].bound_bits);
        for (int64_t member = 0; member < round.group; member++) {
            const int64_t query = round.first_query(head, row) + member;
            const int64_t query_head = (round.first_head + head) * round.group + member;
            const QueryWeights& weights = own_.weights[query];
            const float sum = weights.sum + sink_weight(query, query_head);
            float factor = weights.sum == 0 ? 0 : weights.reach * bound / kGridSteps / sum;
            if (std::isinf(bound)) factor = NAN;
            Floats results[kSpanVectors];
            const Words* totals = totals_of(triple) + member * kSpanVectors;
            UNROLLED
            for (int i = 0; i < kSpanVectors; i++) results[i] = to_floats(Ints(totals[i])) * factor;
            std::memcpy(
                row_of<float>(round.op, query_head, round.first_row + row, round.slice) + first,
                results, std::min<int64_t>(kSpanValues, round.v.ne[0] - first) * sizeof(float));
        }
    }

    Thread& thread_;
    const Round& round_;
    Workspace own_;
    Decoder decode_;
    int64_t spans_, triples_;  // Spans are numbered [head][span].
    const char* cells_[kTileCells] = {};
    Prefetcher prefetcher_;
};

}  // namespace

void sum_values(Thread& thread, const Round& round) { ValueSums(thread, round).run(); }

}  // namespace localspec
