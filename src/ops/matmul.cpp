// Turns the arguments of `matmul` into jobs for a back end.
#include "nybble/matmul.h"

#include "nybble/function.h"
#include "ops/common.h"
#include "ops/destination.h"
#include "ops/gemm/arguments.h"
#include "ops/gemm/choice.h"
#include "ops/gemm/source.h"
#include "ops/gemm/views.h"

namespace nybble {
namespace {

class Matmul {
 public:
  Matmul(const Context& ctx, const Operand& a, const Operand& b, const MatmulOptions& options,
         const Scheme* out_scheme = nullptr, const QuantizeOptions& quantize_options = {})
      : ctx_(ctx),
        options_(options),
        shapes_(check_matmul(ctx, a, b, options, out_scheme)),
        a_(ctx, a, rotations_cancel(a, as_weight(b))),
        w_(ctx, as_weight(b), rotations_cancel(a, as_weight(b))),
        request_{options.group_sizes.has_value(), out_scheme, options.solution},
        quantize_options_(quantize_options),
        call_{.alpha = options.alpha,
              .beta = options.beta.value_or(0),
              .activation = options.activation,
              .formula =
                  options.function != nullptr ? &options.function->formula("matmul", 1, options.backward) : nullptr,
              .backward = options.backward,
              .amax = options.amax ? options.amax->as<float>() : nullptr,
              .precision = options.precision.value_or(Precision::kFloat32),
              .narrow_cores = options.narrow_cores,
              .quantize_options = &quantize_options_} {
    make_outputs(a.dtype());
    take_inputs();
    make_jobs();
  }

  [[nodiscard]] tuning::Explanation explain() const { return explain_gemm(ctx_, call_, request_); }

  Tensor run() {
    run_gemm(ctx_, call_, request_);
    if (const std::optional<TensorView>& total = options_.bias_grad) {
      // One for each job is a single long row, whose "sum" only rounds it.
      const Shape rows{total->shape.rank() == 1 ? std::ssize(jobs_) : 1, total->count()};
      backend::sum_rows(ctx_, TensorView(column_sums_.data, DType::kFloat32, rows, ctx_.device),
                        TensorView(total->data, total->dtype, {rows[1]}, ctx_.device));
    }
    return out_;
  }

  QuantizedTensor run_quantized() {
    run();
    if (call_.quantized == nullptr) {
      backend::quantize(ctx_, out_, std::array{&std::as_const(quantized_)}, quantize_options_);
    }
    return quantized_;
  }

 private:
  [[nodiscard]] Operand as_weight(const Operand& b) const { return shapes_.b_is_vector ? b : b.transposed(); }

  void make_outputs(DType a_dtype) {
    if (request_.out_scheme == nullptr) {
      out_ = options_.out ? Tensor{*options_.out, nullptr}
                          : ctx_.empty(shapes_.result, options_.out_dtype.value_or(a_dtype));
      return;
    }
    if (quantize_options_.delayed && !request_.out_scheme->can_be_delayed()) {
      throw ValueError("matmul: out_multiplier needs a scheme with one exact scale a tensor, such as fp8");
    }
    out_ = {{nullptr, DType::kFloat32, shapes_.result, ctx_.device}, nullptr};
    quantized_ =
        allocate_quantized(ctx_, shapes_.result, DType::kFloat32, *request_.out_scheme, Axis::kRow, quantize_options_);
    if (!shapes_.b_is_vector && backend::gemm_can_quantize(ctx_, quantized_, quantize_options_)) {
      call_.quantized = &quantized_;
    } else {
      out_ = ctx_.empty(shapes_.result, DType::kFloat32);
    }
  }

  [[nodiscard]] bool is_overwritten(const TensorView& x, bool may_be_out) const {
    return std::ranges::any_of(written_by(options_), [&](const auto& output) {
      return output.second != nullptr && may_overlap(x, *output.second) &&
             !(may_be_out && options_.out && is_same_view(x, *options_.out) && is_same_view(x, *output.second));
    });
  }

  /// `x`, or a copy if the call would write over it too soon.
  TensorView readable(const TensorView& x, bool may_be_out = false) {
    return is_overwritten(x, may_be_out) ? copies_.emplace_back(contiguous_copy(ctx_, x)) : x;
  }

  /// A tensor of the result's shape, with the dimensions that vectors left out.
  [[nodiscard]] TensorView as_matrices(TensorView x) const {
    x = shapes_.b_is_vector ? unsqueezed(x, 0) : x;
    return shapes_.a_is_vector ? unsqueezed(x, 1) : x;
  }

  // NOLINTBEGIN(bugprone-unchecked-optional-access): the checks have shown that these broadcast.
  void take_inputs() {
    for (GemmSource* operand : {&a_, &w_}) {
      if (operand->plain() != nullptr && is_overwritten(*operand->plain(), false)) {
        operand->copy();
      }
    }
    if (a_.plain() != nullptr && shapes_.b_batch.count() == 1 && !a_.merged()) {
      a_.copy();  // so that it is one tall matrix, whatever its strides
    }
    if (quantize_options_.delayed) {
      quantize_options_.delayed->multiplier = readable(quantize_options_.delayed->multiplier);
    }
    if (options_.alphas) {
      TensorView alphas = readable(*options_.alphas);
      alphas = alphas.count() == 1 ? TensorView(alphas.data, alphas.dtype, {1}, alphas.device) : alphas;
      call_.alphas = matrix_of(*broadcast_to(alphas, {shapes_.cols}));
    }
    if (options_.beta.value_or(0) != 0) {
      c_ = as_matrices(*broadcast_to(readable(*options_.c, true), shapes_.result));
    }
    if (options_.bias) {
      bias_ = unsqueezed(readable(*options_.bias), 1);
    }
    if (options_.aux) {
      aux_ = as_matrices(options_.backward ? readable(*options_.aux, true) : *options_.aux);
    }
  }
  // NOLINTEND(bugprone-unchecked-optional-access)

  /// `take` gives the job's share of a tensor of the result's shape.
  template <class Take>
  void add_job(const GemmOperand& a, Index index, const Take& take) {
    const Index first_row = jobs_.empty() ? 0 : jobs_.back().first_row + jobs_.back().a.lines;
    jobs_.push_back({.a = a,
                     .w = w_.matrix(broadcast_index(index, shapes_.batch, shapes_.b_batch)),
                     .out = take(as_matrices(out_)),
                     .c = c_ ? std::optional(take(*c_)) : std::nullopt,
                     .bias = bias_ ? std::optional(matrix_at(*bias_, index)) : std::nullopt,
                     .aux = aux_ ? std::optional(take(*aux_)) : std::nullopt,
                     .first_row = first_row});
  }

  /// Under one matrix `b`, a batch is a taller `a` if every tensor's strides agree.
  [[nodiscard]] bool can_merge() const {
    const auto is_shared = [](const std::optional<TensorView>& x) { return !x || x->shape.rank() == 1; };
    return shapes_.b_batch.count() == 1 && is_shared(options_.bias) && is_shared(options_.bias_grad) &&
           merge_rows(as_matrices(out_)) && (!c_ || merge_rows(*c_)) && (!aux_ || merge_rows(*aux_));
  }

  void make_jobs() {
    if (options_.group_sizes) {
      Index first = 0;
      for (const Index rows : *options_.group_sizes) {
        add_job(a_.lines(first, rows), std::ssize(jobs_),
                [&](const TensorView& x) { return matrix_at(x, 0).slice(first, rows); });
        first += rows;
      }
    } else if (const std::optional<GemmOperand> merged = a_.merged(); merged && can_merge()) {
      add_job(*merged, 0, [](const TensorView& x) { return matrix_of(x); });
    } else {
      jobs_.reserve(shapes_.batch.count());
      for (Index i = 0; i < shapes_.batch.count(); ++i) {
        add_job(a_.matrix(broadcast_index(i, shapes_.batch, shapes_.a_batch)), i,
                [i](const TensorView& x) { return matrix_at(x, i); });
      }
    }
    if (options_.bias_grad) {
      column_sums_ = ctx_.empty({std::ssize(jobs_), shapes_.cols}, DType::kFloat32);
      for (Index i = 0; i < std::ssize(jobs_); ++i) {
        jobs_[i].bias_grad = column_sums_.as<float>() + i * shapes_.cols;
      }
    }
    call_.jobs = jobs_;
  }

  const Context& ctx_;
  const MatmulOptions& options_;
  MatmulShapes shapes_;
  GemmSource a_;
  GemmSource w_;
  GemmRequest request_;
  QuantizeOptions quantize_options_;
  GemmCall call_;
  Tensor out_;  ///< with no memory, if the back end quantizes
  QuantizedTensor quantized_;
  std::optional<TensorView> c_;
  std::optional<TensorView> bias_;
  std::optional<TensorView> aux_;
  Tensor column_sums_;
  std::list<Tensor> copies_;
  std::vector<GemmJob> jobs_;
};

}  // namespace

Tensor matmul(const Context& ctx, const Operand& a, const Operand& b, const MatmulOptions& options) {
  return Matmul(ctx, a, b, options).run();
}

QuantizedTensor matmul_quantized(const Context& ctx, const Operand& a, const Operand& b, const Scheme& scheme,
                                 const MatmulOptions& options, const QuantizeOptions& quantize_options) {
  QuantizedTensor q = Matmul(ctx, a, b, options, &scheme, quantize_options).run_quantized();
  q.dtype = a.dtype();  // so that a chain of products keeps its type
  return q;
}

tuning::Explanation tuning::explain(const Context& ctx, const Operand& a, const Operand& b,
                                    const MatmulOptions& options, const std::optional<Scheme>& out_scheme) {
  return Matmul(ctx, a, b, options, out_scheme ? &*out_scheme : nullptr).explain();
}

}  // namespace nybble
