// Joining an unmodified ggml, as an extra buffer type of its CPU back end.
//
// llama.cpp offers such a type the weights of each model that it loads, and ggml asks it about
// every operation, whichever buffer the operands are in. The back end's graphs go through graph.h.

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "ggml_api.h"
#include "graph.h"
#include "matmul/packed.h"
#include "traits.h"

// The library has its own copies of these, so that it loads without any of ggml's symbols.
ggml::cpu::tensor_traits::~tensor_traits() = default;
ggml::cpu::extra_buffer_type::~extra_buffer_type() = default;

namespace localspec {
namespace {

ggml_backend_buffer_type buffer_type;
ggml_backend_buffer_type_t plain_type;  // This is the CPU's own, which does the allocating.
decltype(&ggml_nbytes) size_of;

struct Hooks final : ggml::cpu::extra_buffer_type, ggml::cpu::tensor_traits {
    // While a model loads, this decides which tensors come here. It takes every matrix, or else one
    // of ggml's own extra types would, and those are not invariant.
    bool supports_op(ggml_backend_dev_t /*device*/, const ggml_tensor* op) override {
        if (op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID) return true;
        if (op->op == GGML_OP_GET_ROWS && std::strcmp(op->src[0]->name, "token_embd.weight") == 0)
            return true;
        // The loader asks about nameless operations. A graph's nodes all have names, and each of
        // them can run, if need be on a tensor that was unpacked.
        return op->name[0] != 0;
    }

    ggml::cpu::tensor_traits* get_tensor_traits(const ggml_tensor* /*op*/) override { return this; }

    // ggml calls this for each node, on one thread, before it computes a graph.
    bool work_size(int threads, const ggml_tensor* op, size_t& size) override {
        Run* run = Run::of(*op);
        if (run) size = run->work_size(threads);
        if (!run && !ggml_op_is_empty(op->op)) unpack_sources(*op, 0);
        return run;
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        Run* run = Run::of(*op);
        if (run) run->compute(*params);
        return run;
    }
};

decltype(ggml_backend_device_i::init_backend) start_plain_backend;
decltype(ggml_backend_i::graph_compute) compute_plain_graph;

ggml_backend_t start_backend(ggml_backend_dev_t device, const char* options) {
    ggml_backend_t backend = start_plain_backend(device, options);
    if (!backend) return nullptr;
    compute_plain_graph = backend->iface.graph_compute;
    backend->iface.graph_compute = [](ggml_backend_t self, ggml_cgraph* graph) {
        return compute_plain_graph(self, ShortGraph(*graph).get());
    };
    return backend;
}

void set_tensor(ggml_backend_buffer_t /*buffer*/, ggml_tensor* tensor, const void* data,
                size_t offset, size_t size) {
    if (size == size_of(tensor) && pack(*tensor, static_cast<const char*>(data))) return;
    unpack(*tensor);
    std::memcpy(row_of(*tensor, 0) + offset, data, size);
}

void get_tensor(ggml_backend_buffer_t /*buffer*/, const ggml_tensor* tensor, void* data,
                size_t offset, size_t size) {
    unpack(*const_cast<ggml_tensor*>(tensor));
    std::memcpy(data, row_of(*tensor, 0) + offset, size);
}

// Every step streams through all the weights and the cache, and huge pages spare it most misses of
// the TLB.
void ask_for_huge_pages([[maybe_unused]] char* start, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
    constexpr size_t kHugePage = 2 << 20;
    const size_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
    if (size >= skipped + kHugePage)
        madvise(start + skipped, (size - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

decltype(ggml_backend_buffer_type_i::alloc_buffer) allocate_plainly;

ggml_backend_buffer_t allocate_in_huge_pages(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = allocate_plainly(type, size);
    if (buffer) ask_for_huge_pages(static_cast<char*>(buffer->iface.get_base(buffer)), size);
    return buffer;
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t /*type*/, size_t size) {
    ggml_backend_buffer_t buffer = plain_type->iface.alloc_buffer(plain_type, size);
    if (!buffer) return nullptr;
    const ggml_backend_buffer_i plain = buffer->iface;
    buffer->buft = &buffer_type;
    buffer->iface = {};
    buffer->iface.free_buffer = plain.free_buffer;
    buffer->iface.get_base = plain.get_base;
    buffer->iface.clear = plain.clear;
    buffer->iface.set_tensor = set_tensor;
    buffer->iface.get_tensor = get_tensor;
    return buffer;
}

// This looks functions up in one copy of llama.cpp and what it links, and notes the first that it
// lacks.
struct Symbols {
    void* library;
    const char* missing = nullptr;

    template <class Function>
    Function find(const char* name) {
        void* address = dlsym(library, name);
        if (!address && !missing) missing = name;
        return reinterpret_cast<Function>(address);
    }
};

}  // namespace
}  // namespace localspec

#define FIND(function) symbols.find<decltype(&(function))>(#function)

// Plugs the kernels into the ggml behind `llama`, a handle from dlopen, before its first model
// loads. Returns null, or else what differs from the headers that this was built with, having
// changed nothing.
extern "C" __attribute__((visibility("default"))) const char* localspec_install(void* llama) {
    using namespace localspec;
    Symbols symbols{llama};
    ggml_api = {FIND(ggml_get_type_traits), FIND(ggml_get_type_traits_cpu), FIND(ggml_graph_plan),
                FIND(ggml_graph_compute)};
    size_of = FIND(ggml_nbytes);
    const auto op_name = FIND(ggml_op_name);
    const auto tensor_overhead = FIND(ggml_tensor_overhead);
    const auto cpu_registry = FIND(ggml_backend_cpu_reg);
    const auto cpu_buffer_type = FIND(ggml_backend_cpu_buffer_type);
    const auto extra_types = symbols.find<decltype(&ggml_backend_cpu_get_extra_buffer_types)>(
        "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
    if (symbols.missing) return symbols.missing;

    constexpr size_t kObjectHeader = 32;  // ggml.c puts this before each tensor.
    if (tensor_overhead() != kObjectHeader + sizeof(ggml_tensor)) return "ggml_tensor";
    ggml_backend_reg_t registry = cpu_registry();
    if (registry->api_version != GGML_BACKEND_API_VERSION) return "GGML_BACKEND_API_VERSION";
    if (std::strcmp(op_name(GGML_OP_FLASH_ATTN_EXT), "FLASH_ATTN_EXT") != 0) return "ggml_op";

    plain_type = cpu_buffer_type();
    allocate_plainly = std::exchange(plain_type->iface.alloc_buffer, allocate_in_huge_pages);
    buffer_type.iface.get_name = [](ggml_backend_buffer_type_t /*type*/) {
        return "CPU_LOCALSPEC";
    };
    buffer_type.iface.get_alignment = [](ggml_backend_buffer_type_t /*type*/) -> size_t {
        return 64;
    };
    buffer_type.iface.alloc_buffer = allocate;
    buffer_type.device = registry->iface.get_device(registry, 0);
    buffer_type.context =
        static_cast<ggml::cpu::extra_buffer_type*>(new Hooks);  // It lives as long as ggml.
    start_plain_backend = std::exchange(buffer_type.device->iface.init_backend, start_backend);
    extra_types().insert(extra_types().begin(), &buffer_type);
    return nullptr;
}
