#include "cuda/convert.h"

#include "core/backend.h"

namespace nybble::cuda {
namespace {

Index run_count(const PlainView& out) { return out.rows * ceil_div(out.cols, kRun); }

}  // namespace

void decode_into(const Queue& queue, const Encoded& q, Scaling scaling, const Matrix& out, bool undo_hadamard) {
  const ConvertConfig config{q.encoding, static_cast<int>(scaling), undo_hadamard ? 1 : 0, static_cast<int>(out.dtype)};
  const bool down = undo_hadamard && q.encoding.line_major == 0;
  queue.launch_threads(config, down ? q.view.lines * (q.view.depth / kRun) : run_count(view_of(out)),
                       {.q = q.view, .out = view_of(out)});
}

void recode_into(const Queue& queue, const Encoded& from, const Encoded& to, bool regrouped) {
  const ConvertConfig config{
      .from = from.encoding, .to_dtype = kCodes, .to_format = to.encoding.format, .regrouped = regrouped ? 1 : 0};
  const PlainView out{to.view.codes, to.view.stored_lines, to.view.stored_depth, to.view.pitch, 1};
  queue.launch_threads(config, run_count(out),
                       {.q = from.view,
                        .out = out,
                        .line_scales = static_cast<const float*>(to.view.scales),
                        .inexact = regrouped ? queue.inexact_counter() : nullptr});
}

void rescale_into(const Queue& queue, const Encoded& from, const Encoded& to) {
  constexpr Index kWidestWarp = 64;
  const bool regrouped = to.encoding.along_shift > from.encoding.along_shift;
  queue.launch_threads(RescaleConfig{from.encoding, to.encoding},
                       to.view.scale_lines * (regrouped ? kWidestWarp : to.view.scale_blocks), {from.view, to.view});
}

void dequantize(const Context& ctx, const QuantizedTensor& q, const TensorView& out) {
  const Queue queue(ctx);
  const Matrix whole = matrix_of(out);
  const Index parts = part_count(q);
  for (Index part = 0; part < parts; ++part) {
    decode_into(queue, encoded(q, part, parts), Scaling::kAll,
                whole.slice(part * (whole.rows / parts), whole.rows / parts), q.scheme.hadamard);
  }
}

}  // namespace nybble::cuda
