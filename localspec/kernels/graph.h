// Running a graph with few barriers.
//
// ggml has all its threads meet after every node, and most nodes of a step are over sooner than
// that. So consecutive nodes become one, a run. In it, all threads take our operations, and the
// first takes each series of ggml's small ones while the others prefetch the next weights.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "ggml-impl.h"
#include "ggml_api.h"
#include "operations.h"
#include "thread.h"

namespace localspec {

class Run {
  public:
    Run();
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;

    ggml_tensor* node() { return &node_; }

    // Adds the graph's next node, which is one of ggml's if it has no operation.
    void add(const ggml_cgraph& graph, int index, const Operation* operation);
    size_t work_size(int threads);
    void use(void* work) { work_ = work; }

  private:
    void compute(int index, int threads);

    struct Step {
        const Operation* operation;
        ggml_cgraph nodes;
        const ggml_tensor* next_product;
        ggml_cplan plan;
    };

    Barrier barrier_;
    ggml_tensor node_{};
    std::vector<Step> steps_;
    void* work_ = nullptr;
};

// It serves one graph after another, and only grows.
struct WorkBuffer {
    std::unique_ptr<char[]> data;
    size_t size = 0;
};

// This computes what the given graph does, with runs in the place of most of its nodes.
class ShortGraph {
  public:
    explicit ShortGraph(const ggml_cgraph& graph);

    // Returns false if there is no memory for the work of so many threads.
    bool prepare(int threads, WorkBuffer& work);
    ggml_cgraph* get() { return &graph_; }

  private:
    std::deque<Run> runs_;
    std::vector<ggml_tensor*> nodes_;
    ggml_cgraph graph_;
};

}  // namespace localspec
