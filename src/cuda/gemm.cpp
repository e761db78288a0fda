// A product: choose a route, stage both operands for it, run it, and finish what it could not fuse.
#include "core/backend.h"
#include "cuda/operand.h"

namespace nybble::cuda {
namespace {

constexpr Index kLongestSum = Index{1} << 28;  // cuBLASLt is wrong from a leading dimension of 2^31 bytes

DataType type_of(DType dtype) {
  return dtype == DType::kFloat32 ? CUDA_R_32F : (dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F);
}

bool is_tensor_wide(const std::optional<Encoded>& owed) {
  return !owed || (owed->encoding.along_shift == kWhole ? owed->encoding.across_shift == kWhole
                                                        : owed->encoding.global_per_line == 0);
}

struct Epilogue {
  std::optional<Encoded> a;
  std::optional<Encoded> w;
  std::optional<TensorView> bias;

  [[nodiscard]] FinishConfig config(int out_dtype) const {
    return {a ? 1 : 0,
            a.value_or(Encoded{}).encoding,
            w ? 1 : 0,
            w.value_or(Encoded{}).encoding,
            bias ? static_cast<int>(bias->dtype) : kAbsent,
            out_dtype};
  }

  void apply(const Queue& queue, const Matrix& sums, const Matrix& out) const {
    queue.launch_threads(config(static_cast<int>(out.dtype)), out.rows * ceil_div(out.cols, kRun),
                         {reinterpret_cast<const float*>(sums.data), sums.row_stride, a.value_or(Encoded{}).view,
                          w.value_or(Encoded{}).view, bias ? view_of(matrix_of(*bias)) : PlainView{}, view_of(out)});
  }

  /// The product of two tensor-wide scales, and a zero, for cuBLASLt to take as alpha and beta.
  [[nodiscard]] Tensor alpha(const Queue& queue) const {
    Tensor scalars = queue.context().empty({kBetaOffset + 1}, DType::kFloat32);
    queue.launch_threads(Epilogue{a, w}.config(kAbsent), 1,
                         {.a = a.value_or(Encoded{}).view, .w = w.value_or(Encoded{}).view, .out = {scalars.data}});
    return scalars;
  }
};

class Product {
 public:
  Product(const Queue& queue, const GemmInput& a, const GemmInput& w, const GemmOptions& options, const Matrix& out)
      : queue_(queue), a_(a), w_(w), options_(options), out_(out), platform_{queue.capability(), cublaslt_version()} {}

  void run() const {
    if (a_.depth == 0) {
      Epilogue{.bias = options_.bias}.apply(queue_, {}, out_);
      return;
    }
    for (const NarrowCores cores : {options_.narrow_cores, NarrowCores::kNever}) {
      const Route route = choose_route(a_.route, w_.route, platform_, cores);
      if (route == Route::kScaledBFloat16) {
        run_scaled();
        return;
      }
      if (try_cublaslt(route, true) || try_cublaslt(route, false)) {
        return;
      }
    }
    throw DeviceError("linear: cuBLASLt has no kernel for ", a_.lines, " x ", a_.depth, " x ", w_.lines);
  }

 private:
  [[nodiscard]] bool takes_line_scales(Route route) const {
    if (route == Route::kRegroupedFp8) {
      const Scheme rows{.block = Block::row()};
      return choose_route({&rows}, {&rows}, platform_, NarrowCores::kAuto) == Route::kRowFp8;
    }
    return route == Route::kRowFp8 || (route == Route::kTensorFp8 && a_.route.scheme->block == Block::tensor() &&
                                       w_.route.scheme->block == Block::tensor());
  }

  /// cuBLASLt has no float32 bias, and older versions get a bias wrong for a single row.
  [[nodiscard]] bool can_fuse_bias() const {
    const std::optional<TensorView>& bias = options_.bias;
    return !bias || (bias->dtype == out_.dtype && out_.dtype != DType::kFloat32 && bias->is_contiguous() &&
                     is_aligned(bias->data) && out_.rows > 1);
  }

  /// With `direct` cuBLASLt writes the result itself, and otherwise float32 sums. Returns false if it cannot.
  [[nodiscard]] bool try_cublaslt(Route route, bool direct) const {
    StagedOperand a(a_, route, takes_line_scales(route));
    StagedOperand w(w_, route, takes_line_scales(route));
    LtProblem problem{a.side, w.side, a.depth};
    if (route != Route::kBlockFp8) {
      problem.a.lines = a_.lines;  // only that route's scales depend on the padded count
      problem.w.lines = std::min(problem.w.lines, round_up(w_.lines, 8));
    }
    const bool fits =
        problem.a.lines == out_.rows && problem.w.lines == out_.cols && out_.cols % 8 == 0 && is_aligned(out_.data);
    if (direct && !(fits && can_fuse_bias() && is_tensor_wide(a.owed) && is_tensor_wide(w.owed))) {
      return false;
    }
    problem.out_type = direct ? type_of(out_.dtype) : CUDA_R_32F;
    problem.out_leading = round_up(problem.w.lines, 8);
    problem.has_bias = direct && options_.bias;
    problem.alpha_on_device = direct && (a.owed || w.owed);
    const std::shared_ptr<LtKernel> kernel = find_lt_kernel(queue_, problem);
    if (!kernel) {
      return false;
    }

    a.stage(queue_);
    w.stage(queue_);
    const Epilogue epilogue{a.owed, w.owed, options_.bias};
    const Tensor alpha = problem.alpha_on_device ? epilogue.alpha(queue_) : Tensor{};
    const Tensor sums =
        direct ? Tensor{} : queue_.context().empty({problem.a.lines, problem.out_leading}, DType::kFloat32);
    const bool ran =
        run_lt_kernel(queue_, *kernel,
                      {a.values, a.scales, w.values, w.scales, options_.bias ? options_.bias->data : nullptr,
                       alpha.as<float>(), direct ? out_.data : sums.data});
    if (ran && !direct) {
      epilogue.apply(queue_, matrix_of(sums), out_);
    }
    return ran;
  }

  void run_scaled() const {
    StagedOperand a(a_, Route::kScaledBFloat16, false);
    StagedOperand w(w_, Route::kScaledBFloat16, false);
    a.stage(queue_);
    w.stage(queue_);
    ScaledGemmConfig config{.period_shift = kWhole};
    const auto scale_sums = [&](const GemmInput& x, int& is_scaled, Encoding& encoding) {
      if (x.route.needs_scaled_sums()) {
        is_scaled = 1;
        encoding = x.q.encoding;
        config.period_shift = std::min(config.period_shift, encoding.along_shift);
      }
    };
    scale_sums(a_, config.a_is_scaled, config.a);
    scale_sums(w_, config.w_is_scaled, config.w);
    const Tensor sums = queue_.context().empty({out_.rows, round_up(out_.cols, 4)}, DType::kFloat32);
    queue_.launch(config, ceil_div(out_.rows, kTile) * ceil_div(out_.cols, kTile),
                  {view_of(a.decoded), view_of(w.decoded), a_.q.view, w_.q.view, view_of(matrix_of(sums))},
                  ScaledGemmConfig::kSharedBytes);
    Epilogue{a.owed, w.owed, options_.bias}.apply(queue_, matrix_of(sums), out_);
  }

  const Queue& queue_;
  const GemmInput& a_;
  const GemmInput& w_;
  const GemmOptions& options_;
  Matrix out_;
  Platform platform_;
};

}  // namespace

void gemm(const Context& ctx, const Operand& a, const Operand& w, const GemmOptions& options, const TensorView& out) {
  if (a.shape()[-1] > kLongestSum) {
    throw ShapeError("linear: a has shape ", a.shape(), ", but a GPU sums at most 2^28 elements");
  }
  if (out.count() == 0) {
    return;
  }
  const Queue queue(ctx);
  const Matrix whole = matrix_of(out);
  const GemmInput right(w, 0, 1);
  const Index parts = a.quantized() != nullptr ? part_count(*a.quantized()) : 1;
  for (Index part = 0; part < parts; ++part) {
    const GemmInput left(a, part, parts);
    Product(queue, left, right, options, whole.slice(part * left.lines, left.lines)).run();
  }
}

}  // namespace nybble::cuda
