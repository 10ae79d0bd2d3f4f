#include "matmul/matmul.h"

#include <new>

#include "matmul/packed.h"
#include "matmul/panel.h"
#include "matmul/routing.h"

namespace localspec {
namespace {

constexpr int64_t kMostAheadBytes =
    32768;  // So much of each strip of a later product is prefetched.
constexpr int64_t kLeastClaimBytes = 16384;

// A thread's share of the panels is one stream of weights. Others join in when theirs are done, so
// that fast and slow cores end together.
struct Cursor {
    std::atomic<int64_t> next;
    char padding[2 * kCacheLine]{};  // Processors fetch lines in pairs.
};

// This is one thread's view of a product. All of them prepare the inputs, and then take panels.
class Product {
  public:
    Product(const ggml_tensor& op, Arena& arena, int thread, int threads)
        : op_(op),
          weights_(*op.src[0]),
          kernel_(find_kernel(weights_)),
          panels_(Panel::count(weights_)),
          blocks_(kernel_->blocks(weights_)),
          strip_bytes_(kLanes * static_cast<int64_t>(std::max<size_t>(weights_.nb[1], 1))),
          cursors_(arena.take<Cursor>(threads)),
          product_(weights_, kernel_) {
        prepared_.row_bytes = blocks_ * kernel_->input_bytes;
        prepared_.data = arena.take<char>(count_rows(*op.src[1]) * prepared_.row_bytes);
        for (int other = 0; other < threads; other++) {
            const Routing routing(op, arena, threads);
            if (other == thread) routing_ = routing;
        }
    }

    void run(Thread& thread) {
        if (op_.op == GGML_OP_MUL_MAT) {
            routing_.route_slices(op_, prepared_);
            if (panels_ < thread.count) routing_.divide_rows(thread.count / panels_);
        } else {
            routing_.route_experts(op_, prepared_, thread.index == 0);
        }
        const int64_t total = routing_.group_count * panels_;
        if (total == 0) return;
        const Range own = thread.share(total);
        const int64_t middle = own.begin + (own.end - own.begin) / 2;
        new (cursors_ + thread.index) Cursor{middle};
        prepare(thread);
        // This wait is better spent on the first weights of this product than on those of the next.
        Thread waiting = thread;
        waiting.upcoming = panel_at(std::min(own.begin, total - 1)).upcoming();
        waiting.unfetched = kMostAheadBytes;
        waiting.wait_for_all();
        thread.waits = waiting.waits;
        fetch_from_others(prepared_.data, count_rows(*op_.src[1]) * prepared_.row_bytes);

        multiply_panels(thread, {own.begin, middle}, own.end);
        for (int turn = 0; turn < thread.count; turn++) {
            const int owner = (thread.index + turn) % thread.count;
            take_panels(thread, cursors_[owner].next, thread.share(total, owner).end);
        }
    }

  private:
    // Threads divide the blocks of all the rows.
    void prepare(const Thread& thread) const {
        const ggml_tensor& inputs = *op_.src[1];
        auto [at, end] = thread.share(count_rows(inputs) * blocks_);
        const size_t block_bytes = prepared_.row_bytes / blocks_;
        fetch_from_others<true>(prepared_.data + at * block_bytes, (end - at) * block_bytes);
        while (at < end) {
            const int64_t row = at / blocks_;
            const int64_t first = at % blocks_;
            const int64_t count = std::min(end - at, blocks_ - first);
            const int64_t skipped = first * kernel_->block_values;
            const float* from = nth_row<float>(inputs, row) + skipped;
            char* to = prepared_.row(row) + first * block_bytes;
            if (inputs.ne[0] - skipped >= count * kernel_->block_values) {
                kernel_->prepare(from, count, to);
            } else {  // Floats take their inputs as they are, and zeros fill the last block.
                std::memset(to, 0, count * block_bytes);
                std::memcpy(to, from, (inputs.ne[0] - skipped) * sizeof(float));
            }
            at += count;
        }
    }

    // Claims shrink with the work that is left, since each of them stalls the processor.
    void take_panels(Thread& thread, std::atomic<int64_t>& next, int64_t end) {
        const int64_t least = divide_up(kLeastClaimBytes, kStrips * strip_bytes_);
        for (int64_t left = 0; (left = end - next.load(std::memory_order_relaxed)) > 0;) {
            const int64_t count = std::max(least, left / 2);
            const int64_t begin = next.fetch_add(count, std::memory_order_relaxed);
            multiply_panels(thread, {begin, std::min(begin + count, end)}, end);
        }
    }

    // Panels are numbered [group][panel].
    [[nodiscard]] Panel panel_at(int64_t at) const {
        return {weights_, routing_.groups[at / panels_].weights, at % panels_};
    }

    // The share that these panels belong to stops at `end`.
    void multiply_panels(Thread& thread, Range panels, int64_t end) {
        for (int64_t at = panels.begin; at < panels.end;) {
            const Group& group = routing_.groups[at / panels_];
            const int64_t base = at - at % panels_;
            const int64_t stop = std::min(panels.end, base + panels_);
            // Weights in ggml's form are read across all of a strip's rows at once, so the
            // prefetching must be whole strips ahead.
            const int64_t lead = product_.prefetch_lead(group.count);
            const int64_t ahead = divide_up(lead, strip_bytes_);
            const int64_t distance = is_packed(weights_) ? lead : ahead * strip_bytes_;
            // From here on, the weights that follow in memory are not the next to be read.
            const int64_t jump = std::min(end, base + panels_) - ahead;
            for (int64_t row = 0; row < group.count; row += PanelProduct::kMostRows) {
                const int64_t count = std::min<int64_t>(PanelProduct::kMostRows, group.count - row);
                product_.set_rows(routing_.inputs + group.first + row,
                                  routing_.outputs + group.first + row, static_cast<int>(count));
                for (int64_t n = at; n < stop; n++) {
                    const Panel panel(weights_, group.weights, n - base);
                    const bool jumps = n >= jump && strip_bytes_ <= kMostAheadBytes;
                    product_.multiply(
                        panel, jumps ? beyond(thread, n + ahead, end) : panel.upcoming(distance));
                }
            }
            at = stop;
        }
    }

    // Returns a later panel of a share, or after its end one of the next product.
    Upcoming beyond(Thread& thread, int64_t at, int64_t end) const {
        if (at < end || thread.unfetched <= 0) return panel_at(std::min(at, end - 1)).upcoming();
        const Upcoming of_next_product = thread.upcoming;
        thread.upcoming.skip(strip_bytes_);
        thread.unfetched -= strip_bytes_;
        return of_next_product;
    }

    const ggml_tensor& op_;
    const ggml_tensor& weights_;
    const Kernel* kernel_;
    int64_t panels_;  // This counts the panels of one matrix.
    int64_t blocks_, strip_bytes_;
    Cursor* cursors_;
    PreparedRows prepared_{};
    Routing routing_;
    PanelProduct product_;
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
    return find_kernel(weights) != nullptr;
}

size_t multiply_work_size(const ggml_tensor& op, int threads) {
    Arena arena;
    const Product measured(op, arena, 0, threads);
    return arena.size();
}

void multiply(Thread& thread, const ggml_tensor& op) {
    Arena arena(thread.work);
    Product(op, arena, thread.index, thread.count).run(thread);
}

void announce(Thread& thread, const ggml_tensor& op) {
    const ggml_tensor& weights = *op.src[0];
    const auto [begin, end] = thread.share(Panel::count(weights));
    thread.upcoming = Panel(weights, row_of(weights, 0), begin).upcoming();
    thread.unfetched =
        std::min((end - begin) * kLanes * static_cast<int64_t>(weights.nb[1]), kMostAheadBytes);
}

}  // namespace localspec
