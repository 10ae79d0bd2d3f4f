#include "matmul/matmul.h"

#include <atomic>
#include <new>

#include "matmul/inputs.h"
#include "matmul/kernel.h"
#include "matmul/packed.h"
#include "matmul/routing.h"

namespace localspec {
namespace {

// This covers the latency of memory at the speed that one core reads it, and several of the largest
// blocks of a panel, whose lines are not read in order.
constexpr size_t kPrefetchBytes = 8192;
// A thread takes at least so many bytes of weights at a time, since each jump starts a stream cold.
constexpr size_t kLeastClaimBytes = 16384;

size_t row_size(ggml_type type, int64_t values) {
    const ggml_type_traits& traits = *ggml_api.type_traits(type);
    return values / traits.blck_size * traits.type_size;
}

// This is one thread's view of a product. All of them prepare the inputs, and then claim panels.
class Product {
  public:
    Product(const ggml_tensor& op, Arena& arena, int thread, int threads)
        : op_(op),
          weights_(*op.src[0]),
          kernel_(find_kernel(weights_)),
          panels_(divide_up(weights_.ne[1], kLanes)) {
        if (kernel_) {
            blocks_ = kernel_->blocks(weights_);
            input_bytes_ = blocks_ * kernel_->input_bytes;
        } else {
            input_bytes_ =
                row_size(ggml_api.cpu_traits(weights_.type)->vec_dot_type, weights_.ne[0]);
        }
        next_panel_ = arena.take<std::atomic<int64_t>>(1);
        inputs_ = arena.take<char>(Routing::most_rows(op) * input_bytes_);
        Arena one;
        take_workspace(one);
        arena.take<char>(thread * one.size());
        take_workspace(arena);
        arena.take<char>((threads - 1 - thread) * one.size());
    }

    void run(const Thread& thread) {
        if (op_.op == GGML_OP_MUL_MAT) {
            routing_.route_slices(op_);
        } else {
            routing_.route_experts(op_, thread.ith == 0);
        }
        if (thread.ith == 0) new (next_panel_) std::atomic<int64_t>(0);
        for (int64_t g = 0; g < routing_.group_count; g++) prepare(thread, routing_.groups[g]);
        wait_for_all(thread);

        // Claims shrink with the work that is left, so that fast and slow cores end together.
        const int64_t total = routing_.group_count * panels_;
        const auto least =
            static_cast<int64_t>(1 + kLeastClaimBytes / (kLanes * weights_.nb[1] + 1));
        for (int64_t end = 0; end < total;) {
            const int64_t left = total - next_panel_->load(std::memory_order_relaxed);
            const int64_t count = std::max(least, left / (2 * int64_t{thread.nth}));
            const int64_t begin = next_panel_->fetch_add(count, std::memory_order_relaxed);
            end = std::min(begin + count, total);
            for (int64_t at = begin; at < end; at++) {
                const Group& group = routing_.groups[at / panels_];
                const int64_t column = at % panels_ * kLanes;
                const auto columns =
                    static_cast<int>(std::min<int64_t>(kLanes, weights_.ne[1] - column));
                if (kernel_) {
                    multiply_panel(group, column, columns);
                } else {
                    multiply_row_by_row(group, column, columns);
                }
            }
        }
    }

  private:
    // Each thread has these to itself.
    void take_workspace(Arena& arena) {
        routing_ = Routing(op_, arena);
        spare_ = arena.take<char>(kernel_ ? 2 * panel_bytes() : 0);
    }

    [[nodiscard]] size_t panel_bytes() const { return kLanes * kernel_->row_bytes(weights_); }

    static int tile_rows(const Group& group, int64_t first) {
        return static_cast<int>(std::min<int64_t>(kTileRows, group.count - first));
    }

    void prepare(const Thread& thread, const Group& group) const {
        const Row* rows = routing_.rows + group.first;
        char* inputs = inputs_ + group.first * input_bytes_;
        if (!kernel_) {
            const ggml_type type = ggml_api.cpu_traits(weights_.type)->vec_dot_type;
            const auto [begin, end] = share(thread, group.count);
            for (int64_t r = begin; r < end; r++) {
                ggml_api.cpu_traits(type)->from_float(rows[r].input, inputs + r * input_bytes_,
                                                      weights_.ne[0]);
            }
            return;
        }
        // Threads divide the blocks, so that each writes one stretch of every tile.
        const auto [begin, end] = share(thread, blocks_);
        for (int64_t r = 0; r < group.count; r++) {
            const int64_t first = r - r % kTileRows;
            const int count = tile_rows(group, first);
            char* place =
                inputs + first * input_bytes_ + (begin * count + r - first) * kernel_->input_bytes;
            kernel_->prepare(rows[r].input + begin * kernel_->block_values, end - begin, count,
                             place);
        }
    }

    // Weights that a GPU may also read, or that are mapped from a file, keep ggml's form. Each of
    // their panels is packed when its turn comes, while the next one's rows are prefetched.
    [[nodiscard]] const char* pack_into_spare(const char* rows, int columns) const {
        size_t stride = weights_.nb[1];
        if (columns < kLanes) {
            char* padded = spare_ + panel_bytes();
            const size_t bytes = kernel_->row_bytes(weights_);
            for (int lane = 0; lane < kLanes; lane++) {
                std::memcpy(padded + lane * bytes, rows + std::min(lane, columns - 1) * stride,
                            bytes);
            }
            rows = padded;
            stride = bytes;
        }
        kernel_->pack_panel(rows, stride, blocks_, spare_);
        return spare_;
    }

    void multiply_panel(const Group& group, int64_t column, int columns) const {
        const char* panel = group.weights + column * weights_.nb[1];
        const char* upcoming = panel + kPrefetchBytes;
        if (columns < kLanes || !is_packed(weights_)) {
            upcoming = panel + panel_bytes();
            panel = pack_into_spare(panel, columns);
        }
        for (int64_t first = 0; first < group.count; first += kTileRows) {
            Floats sums[kTileRows];
            const int count = tile_rows(group, first);
            const Row* rows = routing_.rows + group.first + first;
            kernel_->multiply(panel, upcoming, blocks_,
                              inputs_ + (group.first + first) * input_bytes_, count, sums);
            for (int r = 0; r < count; r++) {
                if (columns == kLanes) {
                    store(rows[r].output + column, sums[r]);
                } else {
                    std::memcpy(rows[r].output + column, sums + r, columns * sizeof(float));
                }
            }
        }
    }

    // A type without a kernel is slower, but ggml's one-row dot product is invariant too.
    void multiply_row_by_row(const Group& group, int64_t column, int columns) const {
        const ggml_vec_dot_t dot = ggml_api.cpu_traits(weights_.type)->vec_dot;
        for (int64_t r = group.first; r < group.first + group.count; r++) {
            for (int64_t c = column; c < column + columns; c++) {
                dot(static_cast<int>(weights_.ne[0]), routing_.rows[r].output + c, 0,
                    group.weights + c * weights_.nb[1], 0, inputs_ + r * input_bytes_, 0, 1);
            }
        }
    }

    const ggml_tensor& op_;
    const ggml_tensor& weights_;
    const Kernel* kernel_;
    int64_t panels_;  // This counts the panels of one matrix.
    int64_t blocks_ = 0;
    size_t input_bytes_ = 0;  // This is the size of one prepared row.
    std::atomic<int64_t>* next_panel_ = nullptr;
    char* inputs_ = nullptr;
    Routing routing_;
    char* spare_ = nullptr;
};

}  // namespace

bool can_multiply(const ggml_tensor& op) {
    const ggml_tensor& weights = *op.src[0];
    const ggml_tensor& inputs = *op.src[1];
    // ggml replaces this product with a fast transform of each row.
    if (op.op == GGML_OP_MUL_MAT && op.op_params[1] == GGML_HINT_SRC0_IS_HADAMARD) return false;
    if (inputs.type != GGML_TYPE_F32 || inputs.nb[0] != sizeof(float) || op.type != GGML_TYPE_F32)
        return false;
    // ggml itself requires that the values of a row of weights are contiguous.
    return find_kernel(weights) || ggml_api.cpu_traits(weights.type)->vec_dot;
}

size_t multiply_work_size(const ggml_tensor& op, int threads) {
    Arena arena;
    const Product measured(op, arena, 0, threads);
    return arena.size();
}

void multiply(const Thread& thread, const ggml_tensor& op) {
    Arena arena(thread.wdata);
    Product(op, arena, thread.ith, thread.nth).run(thread);
}

}  // namespace localspec
