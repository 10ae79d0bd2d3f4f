// Runs the kernels without ggml, so that they can be sanitized or emulated.
//
// A job on standard input is a Job and then, for the result and each source, a TensorRecord with
// its data. The result's data goes to standard output. Every buffer has exactly its stated size.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "matmul/packed.h"
#include "operations.h"

namespace {

using namespace localspec;

constexpr int kSources = 6;
constexpr ggml_op kKinds[] = {GGML_OP_MUL_MAT,         GGML_OP_MUL_MAT_ID, GGML_OP_FLASH_ATTN_EXT,
                              GGML_OP_GATED_DELTA_NET, GGML_OP_MUL,        GGML_OP_GET_ROWS};
enum Packing : int64_t { kNever, kPacked, kPackedAndUnpacked };

struct Job {
    int64_t operation, threads;
    Packing packing;
    int32_t options[4];
};

struct TensorRecord {
    int64_t type, bytes;  // A source that is absent has no bytes.
    int64_t ne[4], nb[4];
};

void read_or_exit(void* to, size_t size) {
    if (size && std::fread(to, size, 1, stdin) != 1) std::exit(0);
}

void read_tensor(ggml_tensor& tensor, std::vector<char>& data) {
    TensorRecord record{};
    read_or_exit(&record, sizeof record);
    data.resize(record.bytes);
    read_or_exit(data.data(), data.size());
    tensor.type = static_cast<ggml_type>(record.type);
    tensor.data = data.data();
    std::copy_n(record.ne, 4, tensor.ne);
    std::copy_n(record.nb, 4, tensor.nb);
}

void compute(const ggml_tensor& op, int threads) {
    const Operation* operation = find_operation(op);
    if (!operation) std::abort();
    // These bytes make NaNs, so that reading what was never written shows in the result.
    std::vector<char> work(operation->work_size(op, threads), static_cast<char>(0xff));
    Barrier barrier;
    std::vector<std::thread> workers(threads);
    for (int index = 0; index < threads; index++) {
        workers[index] = std::thread([&, index] {
            Thread thread{index, threads, work.data(), &barrier};
            operation->run(thread, op);
        });
    }
    for (std::thread& worker : workers) worker.join();
}

}  // namespace

int main() {
    while (true) {
        Job job{};
        read_or_exit(&job, sizeof job);
        ggml_tensor op{};
        ggml_tensor sources[kSources] = {};
        std::vector<char> result;
        std::vector<char> data[kSources];
        read_tensor(op, result);
        for (int i = 0; i < kSources; i++) {
            read_tensor(sources[i], data[i]);
            op.src[i] = data[i].empty() ? nullptr : &sources[i];
        }
        op.op = kKinds[job.operation];
        std::memcpy(op.op_params, job.options, sizeof job.options);
        if (job.packing != kNever && !pack(sources[0], std::vector<char>(data[0]).data())) {
            std::abort();
        }
        if (job.packing == kPackedAndUnpacked) unpack(sources[0]);
        compute(op, static_cast<int>(job.threads));
        std::fwrite(result.data(), 1, result.size(), stdout);
        std::fflush(stdout);
    }
}
