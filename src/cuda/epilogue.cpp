#include "cuda/epilogue.h"

#include "core/backend.h"
#include "cuda/kernels/gemm_arguments.h"

namespace nybble::cuda {
namespace {

bool is_tensor_wide(const std::optional<Encoded>& owed) {
  return !owed || (owed->encoding.along_shift == kWhole ? owed->encoding.across_shift == kWhole
                                                        : owed->encoding.global_per_line == 0);
}

int dtype_of(const std::optional<Matrix>& x) { return x ? static_cast<int>(x->dtype) : kAbsent; }

StackView stack_of(const std::optional<Matrix>& x, Index stride) { return {x ? view_of(*x) : PlainView{}, stride}; }

FinishConfig config_of(const Epilogue& epilogue, int out_dtype) {
  return {epilogue.a ? 1 : 0, epilogue.a.value_or(Encoded{}).encoding, epilogue.w ? 1 : 0,
          epilogue.w.value_or(Encoded{}).encoding, out_dtype};
}

FinishConfig::Arguments arguments_of(const Epilogue& epilogue, const StackView& out) {
  return {epilogue.a.value_or(Encoded{}).view, epilogue.w.value_or(Encoded{}).view, epilogue.call.alpha,
          epilogue.jobs.first.c ? epilogue.call.beta : 0, out};
}

}  // namespace

bool Epilogue::fits_cublaslt() const {
  const GemmJob& job = jobs.first;
  const Matrix& out = job.out;
  const bool out_fits = out.col_stride == 1 && out.cols % 8 == 0 && out.row_stride % 8 == 0 &&
                        out.row_stride >= out.cols && is_aligned(out.data) && jobs.out % 8 == 0 && jobs.out >= 0;
  // It has no float32 bias, and older versions get a bias wrong for a single row.
  const bool bias_fits = !job.bias || (job.bias->dtype == out.dtype && out.dtype != DType::kFloat32 && out.rows > 1 &&
                                       job.bias->col_stride == 1 && is_aligned(job.bias->data) && jobs.bias == 0);
  const bool c_fits = !job.c || (job.c->dtype == out.dtype && job.c->col_stride == 1 && jobs.c == jobs.out &&
                                 job.c->row_stride == out.row_stride && is_aligned(job.c->data));
  // Its ReLU is not known to keep a NaN.
  const bool activation_fits =
      call.formula == nullptr && (call.activation == Activation::kIdentity || call.activation == Activation::kGeluTanh);
  return out_fits && bias_fits && c_fits && activation_fits && !job.aux && !call.alphas && call.amax == nullptr &&
         job.bias_grad == nullptr && is_tensor_wide(a) && is_tensor_wide(w);
}

Tensor Epilogue::scalars(const Queue& queue) const {
  Tensor scalars = queue.context().empty({kBetaOffset + 1}, DType::kFloat32);
  queue.launch_threads(config_of(*this, kAbsent), 1, arguments_of(*this, {{scalars.data}}));
  return scalars;
}

void Epilogue::apply(const Queue& queue, const TensorView& sums) const {
  const GemmJob& job = jobs.first;
  FinishConfig config = config_of(*this, dtype_of(job.out));
  config.alphas_dtype = dtype_of(call.alphas);
  config.bias_dtype = dtype_of(job.bias);
  config.c_dtype = dtype_of(job.c);
  config.aux_dtype = dtype_of(job.aux);
  config.activation = static_cast<int>(call.activation);
  config.backward = call.backward ? 1 : 0;
  config.has_amax = call.amax != nullptr ? 1 : 0;
  config.keeps_float32 = job.bias_grad != nullptr ? 1 : 0;

  FinishConfig::Arguments arguments = arguments_of(*this, stack_of(job.out, jobs.out));
  arguments.sums = {{sums.data, job.out.rows, job.out.cols, sums.strides[1], 1}, sums.strides[0]};
  arguments.alphas = stack_of(call.alphas, 0).first;
  arguments.bias = stack_of(job.bias, jobs.bias);
  arguments.c = stack_of(job.c, jobs.c);
  arguments.aux = stack_of(job.aux, jobs.aux);
  arguments.amax = reinterpret_cast<u32*>(call.amax);
  arguments.count = jobs.count;
  const Index runs = jobs.count * job.out.rows * ceil_div(job.out.cols, kRun);
  if (call.formula != nullptr) {
    queue.launch(FinishFormulaConfig{config}, ceil_div(runs, kThreads), arguments, 0, call.formula);
  } else {
    queue.launch_threads(config, runs, arguments);
  }

  for (Index i = 0; job.bias_grad != nullptr && i < jobs.count; ++i) {
    TensorView results = sums[i];
    results.shape = {job.out.rows, job.out.cols};
    cuda::sum_rows(queue.context(), results, {(&job)[i].bias_grad, DType::kFloat32, {job.out.cols}, sums.device});
  }
}

}  // namespace nybble::cuda
