#include "cuda/operand.h"

#include "cuda/convert.h"

namespace nybble::cuda {
namespace {

/// The type to which a route converts its operands, unless it takes their codes.
std::optional<DType> wide_type(Route route) {
  switch (route) {
    case Route::kBFloat16:
    case Route::kScaledBFloat16:
      return DType::kBFloat16;
    case Route::kFloat16:
      return DType::kFloat16;
    case Route::kFloat32:
    case Route::kTf32:
      return DType::kFloat32;
    default:
      return std::nullopt;
  }
}

/// The scheme in which the tensor cores of a narrow route take an operand of `scheme`.
Scheme native_scheme(const Scheme& scheme, Route route) {
  const Format fp8 = scheme.format == Format::kE5M2 ? Format::kE5M2 : Format::kE4M3;
  switch (route) {
    case Route::kMxFp8:
      return {.format = fp8, .block = Block::run(32), .scale_format = Format::kE8M0};
    case Route::kRegroupedFp8:
      return {.format = fp8, .block = Block::row()};
    default:
      return scheme;
  }
}

ScaleMode mode_of(const Scheme& native) {
  if (native.scale_format) {
    return native.block.along == 16 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3
                                    : CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
  }
  if (native.block.along == Block::kWhole) {
    return native.block == Block::row() ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
                                        : CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  }
  return native.block.across == 1 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                  : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

bool has_codes_of(const Encoded& q, const Encoded& target) {
  return q.encoding.format == target.encoding.format && is_aligned(q.view.codes) && q.view.pitch % 16 == 0 &&
         q.view.stored_lines == target.view.stored_lines && q.view.stored_depth >= target.view.stored_depth;
}

bool has_scales_of(const Encoded& q, const Encoded& target) {
  const auto key = [](const Encoded& x) {
    const Encoding& e = x.encoding;
    const QuantizedView& v = x.view;
    return std::tuple(e.scale_format, e.along_shift, e.scale_line_shift(), e.swizzled, v.scale_lines, v.scale_blocks,
                      v.scale_lines > 1 ? v.scale_line_stride : 0, v.scale_blocks > 1 ? v.scale_block_stride : 0);
  };
  return is_aligned(q.view.scales) && key(q) == key(target);
}

}  // namespace

GemmInput::GemmInput(const GemmCall& call, const JobStack& jobs, bool is_a)
    : count(jobs.count), stride(is_a ? jobs.a : jobs.w) {
  const GemmOperand& x = is_a ? jobs.first.a : jobs.first.w;
  const auto parts_of = [&](const GemmOperand& y) {
    return call.narrows(y) ? numerics::part_count(call.precision) : 1;
  };
  const numerics::Terms all = numerics::terms_of(parts_of(jobs.first.a), parts_of(jobs.first.w));
  terms = all.count;
  for (int term = 0; term < terms; ++term) {
    parts |= (is_a ? all.a : all.w)[term] << (2 * term);
  }
  if (x.q == nullptr) {
    lines = x.lines;
    depth = x.depth;
    route = {.dtype = x.plain.dtype,
             .sum_is_contiguous = !x.runs_across_lines(),
             .precision = call.narrows(x) ? call.precision : Precision::kFloat32};
    plain = route.sum_is_contiguous ? x.plain : x.plain.transposed();
    return;
  }
  QuantizedTensor tensor = *x.q;
  const Axis along_sum = x.transposed ? Axis::kColumn : Axis::kRow;
  const Block block = tensor.scheme.block;
  if (tensor.layout == Layout::kPlain && block.across == block.along && !tensor.scheme.hadamard &&
      (!tensor.global || tensor.global->values.count() == 1)) {
    tensor.axis = along_sum;  // square blocks run both ways
  }
  q = encoded(tensor, x.part, x.parts);
  route.scheme = &x.q->scheme;
  route.blocks_follow_sum = tensor.axis == along_sum;
  route.sum_is_contiguous = route.blocks_follow_sum == (q.encoding.line_major != 0);
  route.scales_are_ours = tensor.layout == Layout::kPacked;
  lines = route.blocks_follow_sum ? q.view.lines : q.view.depth;
  depth = route.blocks_follow_sum ? q.view.depth : q.view.lines;
}

StagedOperand::StagedOperand(const GemmInput& x, Route route, bool takes_line_scales) : x_(x), route_(route) {
  side.sum_is_contiguous = x.route.sum_is_contiguous;
  if (const std::optional<DType> dtype = wide_type(route)) {
    plan_wide(*dtype);
  } else {
    plan_narrow(takes_line_scales);
  }
}

void StagedOperand::plan_wide(DType dtype) {
  term_depth_ =
      round_up(x_.depth, route_ == Route::kScaledBFloat16 ? ScaledGemmConfig::kStep : (x_.terms > 1 ? kRun : 1));
  depth = x_.terms * term_depth_;
  const Index rows = side.sum_is_contiguous ? x_.lines : depth;
  const Index cols = side.sum_is_contiguous ? depth : x_.lines;
  const Matrix& plain = x_.plain;
  const bool in_place = !x_.is_quantized() && plain.dtype == dtype && plain.cols == cols && plain.col_stride == 1 &&
                        plain.row_stride >= cols && plain.row_stride % 8 == 0 && plain.row_stride < kLongestLine &&
                        is_aligned(plain.data) && x_.terms == 1 && x_.route.precision == Precision::kFloat32 &&
                        x_.stride % 8 == 0 && x_.stride >= 0;
  decoded = in_place ? plain : Matrix{nullptr, dtype, rows, cols, round_up(cols, 8), 1};
  side.type = type_of(dtype);
  side.stride = in_place || x_.stride == 0 ? x_.stride : decoded.rows * decoded.row_stride;
  side.lines = x_.lines;
  side.leading = decoded.row_stride;
  const Encoding& encoding = x_.q.encoding;
  if (x_.is_quantized() && route_ != Route::kFloat32 &&
      (encoding.along_shift == kWhole || encoding.global_form != kAbsent)) {
    owed = x_.q;
  }
}

void StagedOperand::plan_narrow(bool takes_line_scales) {
  const Scheme native = native_scheme(*x_.route.scheme, route_);
  target_ = packed(native, x_.lines, x_.depth);
  if (has_codes_of(x_.q, target_)) {
    target_.view.codes = x_.q.view.codes;
    target_.view.pitch = x_.q.view.pitch;
  }
  depth = target_.view.stored_depth;
  side.type = native.format == Format::kE2M1 ? CUDA_R_4F_E2M1
                                             : (native.format == Format::kE5M2 ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3);
  side.lines = target_.view.stored_lines;
  side.leading = target_.view.pitch * (target_.encoding.is_packed() ? 2 : 1);
  side.scaled = native.block.along != Block::kWhole || takes_line_scales;
  if (side.scaled) {
    side.mode = mode_of(native);
  }
  if (x_.q.encoding.global_form != kAbsent || !side.scaled) {
    owed = route_ == Route::kRegroupedFp8 ? target_ : x_.q;
  }
}

void* StagedOperand::allocate(const Queue& queue, const Shape& shape, DType dtype) {
  return scratch_.emplace_back(queue.context().empty(shape, dtype)).data;
}

void StagedOperand::stage(const Queue& queue) { wide_type(route_) ? stage_wide(queue) : stage_narrow(queue); }

void StagedOperand::stage_wide(const Queue& queue) {
  if (decoded.data != nullptr) {
    values = decoded.data;
    return;
  }
  const Index count = side.stride == 0 ? 1 : x_.count;
  values = decoded.data =
      static_cast<std::byte*>(allocate(queue, {count, decoded.rows, decoded.row_stride}, decoded.dtype));
  Matrix term = decoded;
  (side.sum_is_contiguous ? term.cols : term.rows) = term_depth_;
  const Index term_stride = term_depth_ * (side.sum_is_contiguous ? 1 : decoded.row_stride);
  if (!x_.is_quantized()) {
    queue.launch_threads(SplitConfig{static_cast<int>(x_.plain.dtype), static_cast<int>(decoded.dtype),
                                     static_cast<int>(x_.route.precision), x_.terms, x_.parts},
                         count * term.rows * ceil_div(term.cols, kRun),
                         {{view_of(x_.plain), x_.stride}, {view_of(term), side.stride}, term_stride, count});
    return;
  }
  const bool elsewhere = x_.q.encoding.along_shift == kWhole || x_.route.needs_scaled_sums();
  const Scaling scaling = route_ == Route::kFloat32 ? Scaling::kAll : (elsewhere ? Scaling::kNone : Scaling::kBlock);
  for (int i = 0; i < x_.terms; ++i, term.data += term_stride * size_of(term.dtype)) {
    decode_into(queue, x_.q, scaling, term);
  }
}

void StagedOperand::stage_narrow(const Queue& queue) {
  const bool regrouped = route_ == Route::kRegroupedFp8;
  QuantizedView& view = target_.view;
  if ((!side.scaled && !regrouped) || has_scales_of(x_.q, target_)) {
    view.scales = x_.q.view.scales;
  } else {
    view.scales = allocate(queue, {view.scale_lines, view.scale_blocks},
                           target_.encoding.scale_format == kAbsent ? DType::kFloat32 : DType::kUInt8);
    rescale_into(queue, x_.q, target_);
  }
  if (view.codes == nullptr) {
    view.codes = static_cast<u8*>(allocate(queue, {view.stored_lines, view.pitch}, DType::kUInt8));
    recode_into(queue, x_.q, target_, regrouped);
  }
  if (regrouped && owed) {
    owed = target_;
  }
  values = view.codes;
  scales = view.scales;
}

}  // namespace nybble::cuda
