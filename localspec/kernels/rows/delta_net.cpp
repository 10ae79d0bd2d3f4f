// Each head has a square state. For each token, each row j of it changes on its own:
//
//     row = row * decay;  row += (v[j] - row · k) * beta * k;  output[j] = row · q / sqrt(size)

#include <cmath>

#include "rows/rows.h"
#include "simd/simd.h"

namespace localspec {
namespace {

constexpr int64_t kLargestSize = 512;
constexpr int kRowsAtOnce = 4;

struct Token {
    const float *q, *k, *v;
    float beta;
    float decays[kLargestSize], decayed_k[kLargestSize];
};

// Lanes 0 to 3 get the sum of each vector.
INLINE Floats sum_each(const Floats (&vectors)[kRowsAtOnce]) {
    return fold<(kLanes - 1) & ~3>(sum_within_quads(vectors),
                                   [](Floats a, Floats b) { return a + b; });
}

// The new state may take the place of the old.
void add_token(const Token& token, int64_t size, const float* state, float* new_state,
               float* output) {
    const float scale = 1 / std::sqrt(static_cast<float>(size));
    for (int64_t j = 0; j < size; j += kRowsAtOnce) {
        Floats with_k[kRowsAtOnce] = {};
        Floats with_q[kRowsAtOnce] = {};
        Floats deltas[kRowsAtOnce];
        for (int64_t i = 0; i < size; i += kLanes) {
            UNROLLED
            for (int r = 0; r < kRowsAtOnce; r++)
                with_k[r] = fma(load<Floats>(state + (j + r) * size + i),
                                load<Floats>(token.decayed_k + i), with_k[r]);
        }
        const Floats recalled = sum_each(with_k);
        UNROLLED
        for (int r = 0; r < kRowsAtOnce; r++)
            deltas[r] = splat((token.v[j + r] - recalled[r]) * token.beta);
        for (int64_t i = 0; i < size; i += kLanes) {
            const auto decay = load<Floats>(token.decays + i);
            const auto k = load<Floats>(token.k + i);
            const auto q = load<Floats>(token.q + i);
            __builtin_prefetch(state + (j + 2 * kRowsAtOnce) * size + kRowsAtOnce * i);
            __builtin_prefetch(state + (j + 2 * kRowsAtOnce) * size + kRowsAtOnce * i + 2 * kLanes);
            UNROLLED
            for (int r = 0; r < kRowsAtOnce; r++) {
                const int64_t at = (j + r) * size + i;
                const Floats row = fma(load<Floats>(state + at), decay, deltas[r] * k);
                store(new_state + at, row);
                with_q[r] = fma(row, q, with_q[r]);
            }
        }
        const Floats results = sum_each(with_q) * scale;
        std::memcpy(output + j, &results, kRowsAtOnce * sizeof(float));
    }
}

// The sources are q, k, v, the decay's logarithm and beta, each as [sequence][token][head][value].
void read_token(const ggml_tensor& op, int64_t sequence, int64_t index, int64_t head,
                Token& token) {
    const auto source = [&](int number) {
        const ggml_tensor& tensor = *op.src[number];
        return row_of<float>(tensor, head % tensor.ne[1], index,
                             sequence / (op.src[2]->ne[3] / tensor.ne[3]));
    };
    token.q = source(0);
    token.k = source(1);
    token.v = source(2);
    token.beta = *source(4);
    const float* logarithms = source(3);
    float decay = 1;
    for (int64_t i = 0; i < op.src[2]->ne[0]; i++) {
        if (i < op.src[3]->ne[0]) decay = std::exp(logarithms[i]);  // A head may have only one.
        token.decays[i] = decay;
        token.decayed_k[i] = decay * token.k[i];
    }
}

}  // namespace

bool can_run_delta_net(const ggml_tensor& op) {
    return op.src[2]->ne[0] % kLanes == 0 && op.src[2]->ne[0] <= kLargestSize;
}

// The result has the outputs as [sequence][token][head][value], and then snapshots of the states as
// [tokens back][sequence][head].
void run_delta_net(Thread& thread, const ggml_tensor& op) {
    const auto [size, heads, tokens, sequences] = op.src[2]->ne;
    const int snapshots = op.op_params[0];
    auto* outputs = static_cast<float*>(op.data);
    float* states = outputs + sequences * tokens * heads * size;
    const auto [begin, end] = thread.share(sequences * heads);
    for (int64_t at = begin; at < end; at++) {
        const int64_t sequence = at / heads;
        const int64_t head = at % heads;
        const float* state = row_of<float>(*op.src[5], 0, 0, sequence) + head * size * size;
        for (int64_t index = 0; index < tokens; index++) {
            const int64_t back = tokens - 1 - index;
            float* new_state =
                states + ((back < snapshots ? back : 0) * sequences * heads + at) * size * size;
            Token token;
            read_token(op, sequence, index, head, token);
            add_token(token, size, state, new_state,
                      outputs + ((sequence * tokens + index) * heads + head) * size);
            state = new_state;
        }
    }
}

}  // namespace localspec
