// Which rows of a batch meet which weight matrix.
#pragma once

#include <algorithm>

#include "ggml_api.h"
#include "simd/vector.h"

namespace localspec {

struct Row {
    const float* input;
    float* output;
};

// A group is a matrix, with the consecutive entries of `Routing::rows` that it multiplies.
struct Group {
    const char* weights;
    int64_t first, count;
};

// Each thread works out the same routing for itself, which is quicker than waiting for one of them.
struct Routing {
    Row* rows = nullptr;
    Group* groups = nullptr;
    int64_t group_count = 0;

    static int64_t most_rows(const ggml_tensor& op) { return op.ne[1] * op.ne[2] * op.ne[3]; }

    Routing() = default;
    Routing(const ggml_tensor& op, Arena& arena)
        : rows(arena.take<Row>(most_rows(op))),
          groups(arena.take<Group>(op.src[0]->ne[2] * op.src[0]->ne[3])) {}

    // In MUL_MAT, each matrix serves as many consecutive slices of the inputs.
    void route_slices(const ggml_tensor& op) {
        const ggml_tensor& weights = *op.src[0];
        const int64_t shared2 = op.ne[2] / weights.ne[2];
        const int64_t shared3 = op.ne[3] / weights.ne[3];
        const int64_t count = op.ne[1] * shared2 * shared3;
        for (; group_count < weights.ne[2] * weights.ne[3]; group_count++) {
            const int64_t w2 = group_count % weights.ne[2];
            const int64_t w3 = group_count / weights.ne[2];
            groups[group_count] = {row_of(weights, 0, w2, w3), group_count * count, count};
            Row* next = rows + group_count * count;
            for (int64_t slice = 0; slice < shared2 * shared3; slice++) {
                const int64_t i2 = w2 * shared2 + slice % shared2;
                const int64_t i3 = w3 * shared3 + slice / shared2;
                for (int64_t i1 = 0; i1 < op.ne[1]; i1++) {
                    *next++ = {row_of<float>(*op.src[1], i1, i2, i3),
                               row_of<float>(op, i1, i2, i3)};
                }
            }
        }
    }

    // In MUL_MAT_ID, ids[token][choice] names an expert. An id of -1 gives a row of zeros.
    void route_experts(const ggml_tensor& op, bool writes_zeros) {
        const ggml_tensor& weights = *op.src[0];
        const ggml_tensor& inputs = *op.src[1];
        for (int64_t expert = 0; expert < weights.ne[2]; expert++)
            groups[expert] = {row_of(weights, 0, expert), 0, 0};
        for_each_choice(*op.src[2], [&](int64_t choice, int64_t token, int32_t expert) {
            if (expert >= 0) groups[expert].count++;
            if (expert < 0 && writes_zeros)
                std::fill_n(row_of<float>(op, choice, token), op.ne[0], 0.0F);
        });
        for (int64_t expert = 0, taken = 0; expert < weights.ne[2]; expert++) {
            groups[expert].first = taken;
            taken += groups[expert].count;
            groups[expert].count = 0;
        }
        for_each_choice(*op.src[2], [&](int64_t choice, int64_t token, int32_t expert) {
            if (expert < 0) return;
            rows[groups[expert].first + groups[expert].count++] = {
                row_of<float>(inputs, choice % inputs.ne[1], token),
                row_of<float>(op, choice, token)};
        });
        const auto is_idle = [](const Group& group) { return group.count == 0; };
        group_count = std::remove_if(groups, groups + weights.ne[2], is_idle) - groups;
    }

  private:
    template <class Visit>
    static void for_each_choice(const ggml_tensor& ids, Visit visit) {
        for (int64_t token = 0; token < ids.ne[1]; token++) {
            for (int64_t choice = 0; choice < ids.ne[0]; choice++) {
                visit(choice, token, load<int32_t>(row_of(ids, token) + choice * ids.nb[0]));
            }
        }
    }
};

}  // namespace localspec
