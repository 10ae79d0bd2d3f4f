#include "graph.h"

#include <algorithm>
#include <new>

#include "matmul/matmul.h"
#include "matmul/packed.h"

namespace localspec {
namespace {

constexpr int64_t kFewValues = 8192;  // One thread is done with these before several could meet.

int64_t count_values(const ggml_tensor& tensor) { return tensor.ne[0] * count_rows(tensor); }

// These operations take time in proportion to their values, and give the same bits on any number of
// threads.
bool is_small(const ggml_tensor& op) {
    switch (op.op) {
        case GGML_OP_SET_ROWS:
        case GGML_OP_SUM_ROWS:
            return count_values(*op.src[0]) <= kFewValues;
        case GGML_OP_ADD:
        case GGML_OP_ADD_ID:
        case GGML_OP_ARGSORT:
        case GGML_OP_CLAMP:
        case GGML_OP_CONCAT:
        case GGML_OP_CONT:
        case GGML_OP_CPY:
        case GGML_OP_DIV:
        case GGML_OP_GET_ROWS:
        case GGML_OP_GLU:
        case GGML_OP_L2_NORM:
        case GGML_OP_MUL:
        case GGML_OP_NORM:
        case GGML_OP_RMS_NORM:
        case GGML_OP_ROPE:
        case GGML_OP_SCALE:
        case GGML_OP_SOFT_MAX:
        case GGML_OP_UNARY:
            return count_values(op) <= kFewValues;
        default:
            return false;
    }
}

}  // namespace

Run::Run() {
    const auto run = [](ggml_tensor* /*node*/, int index, int threads, void* self) {
        static_cast<Run*>(self)->compute(index, threads);
    };
    const ggml_custom_op_params params{run, GGML_N_TASKS_MAX, this};
    node_.op = GGML_OP_CUSTOM;
    node_.flags = GGML_TENSOR_FLAG_COMPUTE;
    std::fill_n(node_.ne, GGML_MAX_DIMS, 1);
    store(node_.op_params, params);
}

void Run::add(const ggml_cgraph& graph, int index, const Operation* operation) {
    if (operation || steps_.empty() || steps_.back().operation) {
        steps_.push_back({operation, graph, nullptr, {}});
        steps_.back().nodes.nodes += index;
    }
    ggml_cgraph& nodes = steps_.back().nodes;
    nodes.n_nodes = static_cast<int>(graph.nodes + index + 1 - nodes.nodes);
}

size_t Run::work_size(int threads) {
    size_t size = 0;
    const ggml_tensor* next_product = nullptr;
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
        const ggml_tensor& op = *step->nodes.nodes[0];
        step->next_product = next_product;
        if (!step->operation) {
            step->plan = ggml_api.plan(&step->nodes, 1, nullptr);
            size = std::max(size, step->plan.work_size);
            continue;
        }
        unpack_sources(op, has_whole_strips(*op.src[0]));
        size = std::max(size, step->operation->work_size(op, threads));
        if (op.op == GGML_OP_MUL_MAT) next_product = &op;
        if (op.op == GGML_OP_MUL_MAT_ID) next_product = nullptr;  // Its experts are not yet known.
    }
    return size;
}

void Run::compute(int index, int threads) {
    Thread thread{index, threads, work_, &barrier_};
    const ggml_tensor* announced = nullptr;
    for (Step& step : steps_) {
        if (&step != steps_.data()) thread.wait_for_all();
        if (step.next_product != announced) {
            announced = step.next_product;
            thread.unfetched = 0;
            if (announced) announce(thread, *announced);
        }
        if (step.operation) {
            step.operation->run(thread, *step.nodes.nodes[0]);
        } else if (thread.index == 0) {
            step.plan.work_data = static_cast<uint8_t*>(work_);
            ggml_api.compute(&step.nodes, &step.plan);
        }
    }
}

ShortGraph::ShortGraph(const ggml_cgraph& graph) : graph_(graph) {
    for (int index = 0; index < graph.n_nodes; index++) {
        ggml_tensor& op = *graph.nodes[index];
        if (ggml_op_is_empty(op.op) || !(op.flags & GGML_TENSOR_FLAG_COMPUTE) || !count_values(op))
            continue;
        const Operation* operation = find_operation(op);
        if (!operation) unpack_sources(op, 0);
        if (!operation && !is_small(op)) {
            nodes_.push_back(&op);
            continue;
        }
        if (runs_.empty() || nodes_.back() != runs_.back().node())
            nodes_.push_back(runs_.emplace_back().node());
        runs_.back().add(graph, index, operation);
    }
    graph_.nodes = nodes_.data();
    graph_.n_nodes = static_cast<int>(nodes_.size());
}

bool ShortGraph::prepare(int threads, WorkBuffer& work) {
    size_t size = 0;
    for (Run& run : runs_) size = std::max(size, run.work_size(threads));
    if (size > work.size) {
        work.data.reset();
        work.data.reset(new (std::nothrow) char[size]);
        work.size = work.data ? size : 0;
    }
    for (Run& run : runs_) run.use(work.data.get());
    return size <= work.size;
}

}  // namespace localspec
