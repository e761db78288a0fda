// Plans the quantizer's one or two launches for each matrix.
#include "cuda/quantize.h"

#include "core/backend.h"

namespace nybble::cuda {
namespace {

Index blocks_in(Index size, int shift) { return ((size - 1) >> shift) + 1; }

/// The pass that measures does not care how codes will be made or stored, so few kernels serve all schemes.
OutputConfig for_measuring(const OutputConfig& output) {
  const Encoding& e = output.encoding;
  const bool wide = output.has_wide_blocks();
  const bool by_line = (wide && e.across_shift == 0) || e.global_per_line != 0;
  return {.encoding = {.scale_format = kAbsent,
                       .across_shift = wide ? e.across_shift : 0,
                       .along_shift = wide ? e.along_shift : kTileShift,
                       .global_form = output.has_global() ? 0 : kAbsent,
                       .global_per_line = e.global_per_line,
                       .line_major = 1},
          .by_columns = by_line || output.hadamard != 0 || (wide && e.across_shift != kWhole) ? output.by_columns : 0,
          .hadamard = output.hadamard};
}

}  // namespace

Quantization::Quantization(const Queue& queue, const Matrix& x, std::span<const QuantizedTensor* const> outputs,
                           const QuantizeOptions& options)
    : queue_(queue), x_(x), outputs_(outputs) {
  cast_ = {.dtype = static_cast<int>(x.dtype),
           .delayed = options.delayed ? 1 : 0,
           .calibrated = options.calibrated ? 1 + static_cast<int>(options.calibrated->form) : 0,
           .count = static_cast<int>(outputs.size())};
  measure_ = {.dtype = cast_.dtype, .measuring = 1};
  shared_ = {.seed = options.seed, .seed_offset = options.seed_offset ? options.seed_offset->as<u64>() : nullptr};
  if (options.delayed) {
    shared_.delayed_multiplier = options.delayed->multiplier.as<float>();
    shared_.delayed_amax = options.delayed->amax ? options.delayed->amax->as<u32>() : nullptr;
  }
  for (const QuantizedTensor* q : outputs) {
    parts_ = std::max(parts_, part_count(*q));
  }
  Index words = 0;
  for (int i = 0; i < cast_.count; ++i) {
    plan_output(i, words);
  }
  if (options.calibrated) {
    amaxes_ = {options.calibrated->values, nullptr};
  } else if (words != 0) {
    amaxes_ = queue.context().empty({words}, DType::kFloat32);
    queue.zero(amaxes_);
  }
}

void Quantization::plan_output(int i, Index& words) {
  const QuantizedTensor& q = *outputs_[i];
  const Scheme& scheme = q.scheme;
  const auto [encoding, view] = encoded(q, 0, parts_);
  const OutputConfig& output = cast_.outputs[i] = {encoding,
                                                   q.axis == Axis::kColumn ? 1 : 0,
                                                   static_cast<int>(scheme.rule),
                                                   scheme.rounding == Rounding::kStochastic ? 1 : 0,
                                                   scheme.hadamard ? 1 : 0,
                                                   static_cast<int>(scheme.four_over_six)};
  if (q.layout == Layout::kPacked && scheme.block.across > 1 && encoding.swizzled == 0 &&
      view.scale_blocks != blocks_in(view.depth, encoding.along_shift)) {
    queue_.zero(q.scales);  // no tile reaches this padding
  }
  if (cast_.delayed != 0 || !(output.has_wide_blocks() || output.has_global())) {
    return;
  }
  if (cast_.calibrated != 0) {
    const bool per_line = scheme.block == Block::row() || encoding.global_per_line != 0;
    places_[i].blocks_step = places_[i].global_step = per_line ? view.lines : 0;
    return;
  }
  const OutputConfig measured = for_measuring(output);
  const bool one_amax = scheme.block == Block::tensor() || (!output.has_wide_blocks() && encoding.global_per_line == 0);
  if (measure_.count == 1 && one_amax && measured == measure_.outputs[0]) {
    places_[i] = places_[0];  // both copies have the same one
    return;
  }
  first_measured_ = measure_.count == 0 ? i : first_measured_;
  measure_.outputs[measure_.count++] = measured;
  const auto reserve = [&](Index each, bool shared, Index& start, Index& step) {
    start = words;
    step = shared ? 0 : each;
    words += shared ? 1 : each * parts_;
  };
  if (output.has_wide_blocks()) {
    reserve(blocks_in(view.lines, encoding.across_shift) * blocks_in(view.depth, encoding.along_shift),
            scheme.block == Block::tensor(), places_[i].blocks_start, places_[i].blocks_step);
  }
  if (output.has_global()) {
    reserve(view.lines, encoding.global_per_line == 0, places_[i].global_start, places_[i].global_step);
  }
}

QuantizeConfig::Arguments Quantization::arguments_of(Index part) const {
  QuantizeConfig::Arguments arguments = shared_;
  arguments.x = view_of(x_.slice(part * (x_.rows / parts_), x_.rows / parts_));
  for (int i = 0; i < cast_.count; ++i) {
    const QuantizedTensor& q = *outputs_[i];
    const auto [encoding, view] = encoded(q, part, parts_);
    const Amaxes& place = places_[i];
    arguments.outputs[i] = {view,
                            amaxes_.as<u32>() + place.blocks_start + part * place.blocks_step,
                            blocks_in(view.depth, encoding.along_shift),
                            amaxes_.as<u32>() + place.global_start + part * place.global_step,
                            part * (q.axis == Axis::kRow ? view.lines : view.depth),
                            q.scheme.amax_floor,
                            largest_multiplier(q.scheme, x_.dtype)};
  }
  return arguments;
}

QuantizerPass Quantization::measuring(Index part) const {
  QuantizerPass pass{measure_, arguments_of(part)};
  pass.arguments.outputs[0] = pass.arguments.outputs[first_measured_];
  return pass;
}

u32* Quantization::tensor_amax() const {
  const OutputConfig& output = measure_.outputs[0];
  if (measure_.count != 1 || output.hadamard != 0 || output.has_wide_blocks() == output.has_global()) {
    return nullptr;
  }
  const Amaxes& place = places_[first_measured_];
  if (output.has_global()) {
    return output.encoding.global_per_line == 0 ? amaxes_.as<u32>() + place.global_start : nullptr;
  }
  return output.encoding.across_shift == kWhole ? amaxes_.as<u32>() + place.blocks_start : nullptr;
}

void launch(const Queue& queue, const QuantizerPass& pass) {
  queue.launch(pass.config, tile_count(pass.arguments.x), pass.arguments, pass.config.shared_bytes());
}

void amax(const Context& ctx, const TensorView& x, const TensorView& out) {
  const Queue queue(ctx);
  queue.zero(out);
  const Matrix matrix = matrix_of(x);
  const OutputConfig whole{{.across_shift = kWhole, .along_shift = kWhole, .global_form = kAbsent}};
  const QuantizeConfig config{
      .dtype = static_cast<int>(x.dtype), .measuring = 1, .count = 1, .outputs = {for_measuring(whole)}};
  launch(queue,
         {config, {.x = view_of(matrix), .outputs = {{.q = {.lines = matrix.rows}, .block_amax = out.as<u32>()}}}});
}

void quantize(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
              const QuantizeOptions& options) {
  const Queue queue(ctx);
  if (x.count() == 0) {
    for (const QuantizedTensor* q : outputs) {
      queue.zero(q->buffer());
    }
    return;
  }
  const Quantization quantization(queue, matrix_of(x), outputs, options);
  for (Index part = 0; quantization.needs_measuring() && part < quantization.parts(); ++part) {
    launch(queue, quantization.measuring(part));
  }
  for (Index part = 0; part < quantization.parts(); ++part) {
    launch(queue, quantization.casting(part));
  }
}

}  // namespace nybble::cuda
