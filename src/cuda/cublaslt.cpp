#include "cuda/cublaslt.h"

#include <atomic>
#include <map>

#include "cuda/kernels/gemm_arguments.h"
#include "jit/shared_library.h"

namespace nybble::cuda {
namespace {

// NOLINTBEGIN(readability-identifier-naming,performance-enum-size): these are CUDA's names and widths.
enum Constant : int {
  CUBLAS_STATUS_INVALID_VALUE = 7,
  CUBLAS_STATUS_ARCH_MISMATCH = 8,
  CUBLAS_STATUS_NOT_SUPPORTED = 15,
  CUBLAS_OP_N = 0,
  CUBLAS_OP_T = 1,
  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
  CUBLAS_POINTER_MODE_DEVICE = 1,
  CUBLASLT_EPILOGUE_BIAS = 4,
  CUBLASLT_EPILOGUE_GELU = 32,
  CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5,
  CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,
  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2,
  CUBLASLT_MATMUL_DESC_POINTER_MODE = 2,
  CUBLASLT_MATMUL_DESC_TRANSA = 3,
  CUBLASLT_MATMUL_DESC_TRANSB = 4,
  CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
  CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
  CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17,
  CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18,
  CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE = 26,
  CUBLASLT_MATMUL_DESC_A_SCALE_MODE = 31,
  CUBLASLT_MATMUL_DESC_B_SCALE_MODE = 32,
  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
};

/// cublasLtMatmulHeuristicResult_t.
struct Heuristic {
  LtAlgorithm algorithm;
  std::size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

#define NYBBLE_LT_FUNCTIONS(X)                                                                                        \
  X(int, cublasLtCreate, void** handle)                                                                               \
  X(std::size_t, cublasLtGetVersion)                                                                                  \
  X(const char*, cublasLtGetStatusString, int status)                                                                 \
  X(int, cublasLtMatmulDescCreate, void** descriptor, int compute_type, int scale_type)                               \
  X(int, cublasLtMatmulDescDestroy, void* descriptor)                                                                 \
  X(int, cublasLtMatmulDescSetAttribute, void* descriptor, int attribute, const void* value, std::size_t bytes)       \
  X(int, cublasLtMatrixLayoutCreate, void** layout, int type, std::uint64_t rows, std::uint64_t cols,                 \
    std::int64_t leading)                                                                                             \
  X(int, cublasLtMatrixLayoutSetAttribute, void* layout, int attribute, const void* value, std::size_t bytes)         \
  X(int, cublasLtMatrixLayoutDestroy, void* layout)                                                                   \
  X(int, cublasLtMatmulPreferenceCreate, void** preference)                                                           \
  X(int, cublasLtMatmulPreferenceDestroy, void* preference)                                                           \
  X(int, cublasLtMatmulPreferenceSetAttribute, void* preference, int attribute, const void* value, std::size_t bytes) \
  X(int, cublasLtMatmulAlgoGetHeuristic, void* handle, void* descriptor, void* a, void* b, void* c, void* d,          \
    void* preference, int wanted, Heuristic* results, int* found)                                                     \
  X(int, cublasLtMatmulAlgoCheck, void* handle, void* descriptor, void* a, void* b, void* c, void* d,                 \
    const void* algorithm, Heuristic* result)                                                                         \
  X(int, cublasLtMatmul, void* handle, void* descriptor, const void* alpha, const void* a, void* a_layout,            \
    const void* b, void* b_layout, const void* beta, const void* c, void* c_layout, void* d, void* d_layout,          \
    const void* algorithm, void* workspace, std::size_t workspace_bytes, void* stream)

struct Library {
#define NYBBLE_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__) = nullptr;
  NYBBLE_LT_FUNCTIONS(NYBBLE_DECLARE)
  // NOLINTEND(readability-identifier-naming,performance-enum-size)
  std::string path;
  std::size_t version;

  Library() {
    jit::SharedLibrary library(
        jit::SharedLibrary::versions_of("libcublasLt"),
        "install a CUDA build of PyTorch, the package nvidia-cublas, or the CUDA toolkit 12.6 or later");
#define NYBBLE_BIND(Result, name, ...) library.bind(name, #name);
    NYBBLE_LT_FUNCTIONS(NYBBLE_BIND)
    path = library.path();
    version = cublasLtGetVersion();
  }
};

const Library& lt() {
  static const Library library;
  return library;
}

void check(int status, const char* what) {
  if (status != 0) {
    throw DeviceError(what, " failed: ", lt().cublasLtGetStatusString(status));
  }
}

/// Whether it has no kernel for the problem, so that another route may be tried.
bool is_refusal(int status) { return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH; }

#define NYBBLE_LT(name, ...) check(lt().name(__VA_ARGS__), #name)

using Owned = std::unique_ptr<void, int (*)(void*)>;

template <class Create, class... Arguments>
Owned create(Create* make, int (*destroy)(void*), Arguments... arguments) {
  void* object = nullptr;
  check(make(&object, arguments...), "creating a cuBLASLt descriptor");
  return {object, destroy};
}

Owned layout(DataType type, Index rows, Index cols, Index leading, Index batch, Index stride) {
  Owned made = create(lt().cublasLtMatrixLayoutCreate, lt().cublasLtMatrixLayoutDestroy, type, rows, cols, leading);
  if (const auto count = static_cast<std::int32_t>(batch); count > 1) {
    NYBBLE_LT(cublasLtMatrixLayoutSetAttribute, made.get(), CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof(count));
    NYBBLE_LT(cublasLtMatrixLayoutSetAttribute, made.get(), CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride,
              sizeof(stride));
  }
  return made;
}

// cuBLASLt is column-major, so lines that are contiguous along the sum are its columns.
Owned layout(const LtProblem::Side& side, Index depth, Index batch) {
  return side.sum_is_contiguous ? layout(side.type, depth, side.lines, side.leading, batch, side.stride)
                                : layout(side.type, side.lines, depth, side.leading, batch, side.stride);
}

}  // namespace

/// Its A is `w` and its B is `a`, which makes its column-major result our row-major one.
class LtKernel {
 public:
  LtKernel(void* handle, const LtProblem& problem)
      : handle_(handle),
        problem_(problem),
        descriptor_(create(lt().cublasLtMatmulDescCreate, lt().cublasLtMatmulDescDestroy,
                           problem.is_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)),
        w_(layout(problem.w, problem.depth, problem.batch)),
        a_(layout(problem.a, problem.depth, problem.batch)),
        out_(layout(problem.out_type, problem.w.lines, problem.a.lines, problem.out_leading, problem.batch,
                    problem.out_stride)) {
    set(CUBLASLT_MATMUL_DESC_TRANSA, problem.w.sum_is_contiguous ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, problem.a.sum_is_contiguous ? CUBLAS_OP_N : CUBLAS_OP_T);
    if (problem.w.mode != CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F) {  // older versions lack these attributes
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, problem.w.mode);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, problem.a.mode);
    }
    if (problem.has_bias || problem.has_gelu) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE,
          (problem.has_bias ? CUBLASLT_EPILOGUE_BIAS : 0) | (problem.has_gelu ? CUBLASLT_EPILOGUE_GELU : 0));
    }
    if (problem.has_bias) {
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, problem.out_type);
    }
    if (problem.alpha_on_device) {
      set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLAS_POINTER_MODE_DEVICE);
    }
    // The heuristic reads only the alignment of these.
    const auto* aligned = std::bit_cast<const void*>(std::uintptr_t{0x1010});
    set_pointers({.a_scales = aligned, .w_scales = aligned, .bias = aligned});
  }

  [[nodiscard]] std::vector<Heuristic> suggest(int capability, int most) const {
    const Owned preference = create(lt().cublasLtMatmulPreferenceCreate, lt().cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](Constant attribute, auto value) {
      NYBBLE_LT(cublasLtMatmulPreferenceSetAttribute, preference.get(), attribute, &value, sizeof(value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{capability >= 90 ? 32U : 4U} << 20);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);  // split sums stay float32
    for (const Constant attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(attribute, std::uint32_t{16});
    }
    std::vector<Heuristic> results(most);
    int found = 0;
    const int status = lt().cublasLtMatmulAlgoGetHeuristic(handle_, descriptor_.get(), w_.get(), a_.get(), out_.get(),
                                                           out_.get(), preference.get(), most, results.data(), &found);
    if (is_refusal(status) || status == CUBLAS_STATUS_INVALID_VALUE) {
      return {};
    }
    check(status, "cublasLtMatmulAlgoGetHeuristic");
    results.resize(found);
    std::erase_if(results, [](const Heuristic& result) { return result.status != 0; });
    return results;
  }

  bool choose(int capability, const std::optional<LtAlgorithm>& algorithm) {
    if (algorithm) {
      choice_.algorithm = *algorithm;
      return lt().cublasLtMatmulAlgoCheck(handle_, descriptor_.get(), w_.get(), a_.get(), out_.get(), out_.get(),
                                          algorithm->data(), &choice_) == 0;
    }
    const std::vector<Heuristic> best = suggest(capability, 1);
    choice_ = best.empty() ? choice_ : best[0];
    return !best.empty();
  }

  [[nodiscard]] bool was_refused() const { return refused_; }

  bool run(const Context& ctx, const LtPointers& pointers) {
    constexpr Index kWorkspaceAlignment = 256;
    const auto bytes = static_cast<Index>(choice_.workspace_bytes);
    const Tensor workspace = bytes != 0 ? ctx.empty({bytes + kWorkspaceAlignment}, DType::kUInt8) : Tensor{};
    void* aligned = std::bit_cast<void*>(round_up(std::bit_cast<Index>(workspace.data), kWorkspaceAlignment));
    const float* alpha = pointers.alpha;

    const std::scoped_lock lock(mutex_);  // the descriptor holds this call's pointers
    set_pointers(pointers);
    const int status = lt().cublasLtMatmul(handle_, descriptor_.get(), alpha, pointers.w, w_.get(), pointers.a,
                                           a_.get(), alpha + kBetaOffset, pointers.c, out_.get(), pointers.out,
                                           out_.get(), choice_.algorithm.data(), aligned, bytes, ctx.stream);
    if (is_refusal(status)) {
      refused_ = true;
      return false;
    }
    check(status, "cublasLtMatmul");
    return true;
  }

 private:
  template <class T>
  void set(Constant attribute, T value) {
    NYBBLE_LT(cublasLtMatmulDescSetAttribute, descriptor_.get(), attribute, static_cast<const void*>(&value),
              sizeof(T));
  }

  void set_pointers(const LtPointers& pointers) {
    if (problem_.w.scaled) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointers.w_scales);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointers.a_scales);
    }
    if (problem_.has_bias) {
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
    }
  }

  void* handle_;
  LtProblem problem_;
  Owned descriptor_;
  Owned w_;
  Owned a_;
  Owned out_;
  Heuristic choice_{};
  std::mutex mutex_;
  std::atomic<bool> refused_ = false;
};

namespace {

struct OfDevice {
  void* handle = nullptr;
  std::map<std::pair<LtProblem, std::optional<LtAlgorithm>>, std::shared_ptr<LtKernel>> kernels;
};

struct LockedDevice {
  explicit LockedDevice(const Queue& queue) : lock(mutex), device((*devices)[queue.context().device.index]) {
    if (device.handle == nullptr) {
      NYBBLE_LT(cublasLtCreate, &device.handle);
    }
  }

  inline static std::mutex mutex;
  inline static auto* const devices = new std::map<int, OfDevice>;  // never destroyed: cuBLASLt may be gone by then
  std::scoped_lock<std::mutex> lock;
  OfDevice& device;
};

}  // namespace

std::shared_ptr<LtKernel> find_lt_kernel(const Queue& queue, const LtProblem& problem,
                                         const std::optional<LtAlgorithm>& algorithm) {
  constexpr std::size_t kMostCached = 8192;  // token counts can differ at every step
  const LockedDevice locked(queue);
  auto& kernels = locked.device.kernels;
  if (const auto found = kernels.find({problem, algorithm}); found != kernels.end()) {
    return found->second && !found->second->was_refused() ? found->second : nullptr;
  }
  if (kernels.size() >= kMostCached) {
    kernels.clear();
  }
  auto kernel = std::make_shared<LtKernel>(locked.device.handle, problem);
  const bool usable = kernel->choose(queue.capability(), algorithm);
  return kernels[{problem, algorithm}] = usable ? std::move(kernel) : nullptr;
}

std::vector<LtAlgorithm> suggest_lt_algorithms(const Queue& queue, const LtProblem& problem) {
  constexpr int kMostSuggested = 32;
  std::vector<LtAlgorithm> algorithms;
  for (const Heuristic& result :
       LtKernel(LockedDevice(queue).device.handle, problem).suggest(queue.capability(), kMostSuggested)) {
    algorithms.push_back(result.algorithm);
  }
  return algorithms;
}

bool run_lt_kernel(const Queue& queue, LtKernel& kernel, const LtPointers& pointers) {
  return kernel.run(queue.context(), pointers);
}

std::size_t cublaslt_version() { return lt().version; }

const std::string& cublaslt_path() { return lt().path; }

}  // namespace nybble::cuda
