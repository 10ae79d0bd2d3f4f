// The weighted sum of the values, which is the same in any order of the cells.
//
// An accumulator starts at 1.5 times a power of two and never leaves that binade, so each fused
// multiply-add rounds its product to one fixed grid. Only a tie could make that rounding depend on
// what was added before, and there is none: a weight's 24 bits end in a one, so its product with
// any value has at least 24 significant bits, and fewer than 23 of them lie above the grid. After
// each tile, the accumulator's distance from its start joins an integer total.
//
// The grid follows from the sum of the weights and from a bound on the values that the row sees.
// The bound is found on the way. When it grows, the totals start afresh, and the earlier tiles are
// added again at the end. Bounds are powers of four, so that this is rare after the first few
// tiles.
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
        const auto value = load<Floats>(values + i * kLanes);
        UNROLLED
        for (int t = 0; t < kTerms; t++) sums[t][i] = fma(weights[t], value, sums[t][i]);
    }
}

template <int kTerms, int kVectors>
INLINE void add_terms(const Term* terms, const float* values, Prefetcher& prefetcher) {
    for (int first = 0; first < kSpanVectors; first += kVectors) {
        Floats sums[kTerms][kVectors];
        UNROLLED
        for (int t = 0; t < kTerms; t++) {
            UNROLLED
            for (int i = 0; i < kVectors; i++) sums[t][i] = splat(terms[t].start);
        }
        for (int run = 0; run < kTileCells; run += 8) {
            prefetcher.step();
            for (int cell = run; cell < run + 8; cell++) {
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

// Threads divide the (head, span, row) triples, so each reads its own stretch of every cell.
class ValueSums {
  public:
    ValueSums(const Thread& thread, const Round& round)
        : round_(round),
          own_(round.workspace(thread.index)),
          decode_(find_decoder(round.v.type, true)),
          triples_(thread.share(round.heads * round.spans * round.rows)),
          spans_{triples_.begin / round.rows, divide_up(triples_.end, round.rows)},
          threads_(thread.count) {}

    void run() {
        if (triples_.begin == triples_.end) return;
        gather_weights();
        std::fill(round_.states + triples_.begin, round_.states + triples_.end, SpanState{0, 0});
        std::fill(totals_of(triples_.begin), totals_of(triples_.end), Words{});
        const size_t begin = spans_.begin / round_.spans * round_.v.nb[2];
        const size_t end = divide_up(spans_.end, round_.spans) * round_.v.nb[2];
        const int64_t passes =
            (spans_.end - spans_.begin) * divide_up(round_.rows * round_.group, kTerms);
        for (int64_t tile = 0; tile < round_.tiles; tile++) {
            if (!round_.is_seen(tile)) continue;
            round_.find_cells(round_.v, tile, cells_);
            prefetcher_.aim(round_, round_.v, tile + 1, begin, end, passes * kTileCells / 8);
            for (int64_t span = spans_.begin; span < spans_.end; span++)
                add_tile(span, tile, false);
        }
        for (int64_t span = spans_.begin; span < spans_.end; span++) {
            add_earlier_tiles(span);
            write_results(span);
        }
    }

  private:
    static constexpr int kTerms = 3;  // With four vectors each, their sums fill AVX2's registers.

    [[nodiscard]] Words* totals_of(int64_t triple) const {
        return round_.totals + triple * round_.group * kSpanVectors;
    }

    [[nodiscard]] Range rows_of(int64_t span) const {
        const int64_t base = span * round_.rows;
        return {std::max<int64_t>(triples_.begin - base, 0),
                std::min(triples_.end - base, round_.rows)};
    }

    void gather_weights() const {
        const Round& round = round_;
        for (int64_t row = 0; row < round.rows; row++) {
            int64_t cells = 0;
            for (int64_t tile = 0; tile < round.tiles; tile++)
                cells += __builtin_popcount(round.seen[tile * round.rows + row]);
            int halvings = 0;
            while (halvings < kMostHalvings && cells >= kCellsAGrid << (halvings + 1)) halvings++;
            for (int64_t head = 0; head < round.heads; head++) {
                const int64_t first = round.first_query(head, row);
                for (int64_t query = first; query < first + round.group; query++) {
                    int64_t units = 0;
                    for (int other = 0; other < threads_; other++)
                        units += round.workspace(other).sums[query];
                    const float sum = static_cast<float>(units) * kWeightUnit;
                    // The margin is for the roundings of the sum and of the terms.
                    const int32_t exponent =
                        (bit_cast<int32_t>(std::max(sum, 1.0F) * 1.02F) >> 23) + 1;
                    const auto reach = bit_cast<float>((exponent - halvings) << 23);
                    // A row that sees cells has weights, unless a score was not a number.
                    own_.weights[query] = {cells && !units ? NAN : sum, reach,
                                           halvings ? reach / (kTileCells + 1) : INFINITY};
                }
            }
        }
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
        const auto [begin, end] = rows_of(span);
        for (int64_t row = begin; row < end; row++) {
            const int64_t triple = span * round_.rows + row;
            const uint32_t seen = round_.seen[tile * round_.rows + row];
            if (!seen || largest < round_.states[triple].bound_bits) continue;
            int32_t size = 0;
            for (int cell = 0; cell < kTileCells; cell++)
                size = std::max(size, seen >> cell & 1 ? sizes[cell] : 0);
            if (bound_above(size) > round_.states[triple].bound_bits) {
                round_.states[triple] = {bound_above(size), static_cast<int32_t>(tile)};
                std::fill(totals_of(triple), totals_of(triple + 1), Words{});
            }
        }
    }

    // Adds a term's heavy weights to its totals, and leaves the others in `light`.
    void split_heavy(Term& term, float heavy, float step, float* light) const {
        Floats most{};
        UNROLLED
        for (int i = 0; i < kTileCells; i += kLanes)
            most = larger(most, load<Floats>(term.weights + i));
        if (largest_lane(most) <= heavy) return;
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
        const int32_t largest = decode_(stretch, kSpanValues, own_.cells);
        const uint32_t* seen = round.seen + tile * round.rows;
        const SpanState* states = round.states + span * round.rows;
        const auto [begin, end] = rows_of(span);
        bool exceeds = largest >= kLargestBound;
        for (int64_t row = begin; row < end; row++)
            exceeds |= seen[row] && largest >= states[row].bound_bits;
        if (exceeds) raise_bounds(span, tile);

        Term terms[kTerms];
        float light[kTerms][kTileCells];
        int count = 0;
        for (int64_t row = begin; row < end; row++) {
            if (!seen[row] || (is_earlier && tile >= states[row].first_tile)) continue;
            for (int64_t member = 0; member < round.group; member++) {
                const int64_t query = round.first_query(head, row) + member;
                const QueryWeights& weights = own_.weights[query];
                const float range = weights.reach * bit_cast<float>(states[row].bound_bits);
                terms[count] = {round.scores_of(tile, query),
                                totals_of(span * round.rows + row) + member * kSpanVectors,
                                3 * range};
                if (weights.heavy < 1)
                    split_heavy(terms[count], weights.heavy, range / kGridSteps, light[count]);
                if (++count == kTerms) {
                    add_terms<kTerms, 4>(terms, own_.cells, prefetcher_);
                    count = 0;
                }
            }
        }
        if (count == 2) add_terms<2, 4>(terms, own_.cells, prefetcher_);
        if (count == 1) add_terms<1, std::min(kSpanVectors, 8)>(terms, own_.cells, prefetcher_);
    }

    void add_earlier_tiles(int64_t span) {
        const auto [begin, end] = rows_of(span);
        const SpanState* states = round_.states + span * round_.rows;
        int32_t latest = 0;
        for (int64_t row = begin; row < end; row++)
            latest = std::max(latest, states[row].first_tile);
        for (int64_t tile = 0; tile < latest; tile++) {
            if (!round_.is_seen(tile)) continue;
            round_.find_cells(round_.v, tile, cells_);
            add_tile(span, tile, true);
        }
    }

    // A sink is one more score in the softmax, without a value.
    [[nodiscard]] float sink_weight(int64_t query, int64_t query_head) const {
        if (!round_.sinks) return 0;
        float largest = -INFINITY;
        for (int other = 0; other < threads_; other++)
            largest = std::max(largest, largest_lane(round_.workspace(other).peaks[query]));
        return std::exp(row_of<float>(*round_.sinks, 0)[query_head] - largest);
    }

    void write_results(int64_t span) const {
        const Round& round = round_;
        const int64_t head = span / round.spans;
        const int64_t first = span % round.spans * kSpanValues;
        const auto [begin, end] = rows_of(span);
        for (int64_t row = begin; row < end; row++) {
            const int64_t triple = span * round.rows + row;
            const auto bound = bit_cast<float>(round.states[triple].bound_bits);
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
                for (int i = 0; i < kSpanVectors; i++)
                    results[i] = to_floats(Ints(totals[i])) * factor;
                std::memcpy(
                    row_of<float>(round.op, query_head, round.first_row + row, round.slice) + first,
                    results, std::min<int64_t>(kSpanValues, round.v.ne[0] - first) * sizeof(float));
            }
        }
    }

    const Round& round_;
    Workspace own_;
    Decoder decode_;
    Range triples_;
    Range spans_;  // These are numbered [head][span].
    int threads_;
    const char* cells_[kTileCells] = {};
    Prefetcher prefetcher_;
};

}  // namespace

void sum_values(const Thread& thread, const Round& round) { ValueSums(thread, round).run(); }

}  // namespace localspec
