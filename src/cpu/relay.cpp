// Takes each frame from its sources to its results while it stays in cache, through the one quantizer.
#include "cpu/relay.h"

#include <cstring>

#include "core/backend.h"
#include "cpu/parallel.h"
#include "cpu/quantize/job.h"

namespace nybble::cpu {
namespace {

constexpr double kCyclesPerElement = 0.25;
constexpr Index kPlainRun = 16 * kFrame;

class FrameRelay {
 public:
  explicit FrameRelay(const Relay& work) : work_(work) {
    if (work.to.scheme != nullptr && work.to.has_global()) {
      global_ = numerics::stored_global(work.to.scheme->two_level_rule(), *work.amax, work.to.global_form());
      if (work.message != nullptr) {
        std::memcpy(work.message + work.to.global_offset(work.count), &global_, sizeof(global_));
      }
    }
  }

  void run(Index first, std::byte* workspace) const {
    alignas(64) float reduced[kFrame];
    const Index count = std::min(kFrame, work_.count - first);
    Matrix x{static_cast<std::byte*>(static_cast<void*>(reduced)), DType::kFloat32, 1, count, count};
    if (reads_in_place()) {
      x.data = const_cast<std::byte*>(work_.sources[0]) + work_.from.bytes(first);
      x.dtype = work_.from.dtype;
    } else {
      kernels_.reduce(work_, first, count, reduced);
    }
    if (work_.measured != nullptr) {
      const WideAmax request{.out = work_.measured, .hadamard = work_.measures_hadamard};
      measure_(job_of(x, kTileAlignment, workspace), {&request, 1});
    }
    if (work_.to.scheme != nullptr) {
      quantize(x, first, workspace, reduced);
    } else {
      write(reduced, first, count, work_.message);
    }
    write(reduced, first, count, work_.values);
  }

 private:
  /// Whether the quantizer is all that needs the values, and can take them as they lie.
  [[nodiscard]] bool reads_in_place() const {
    return work_.passes_through() && work_.from.scheme == nullptr && !work_.from.format &&
           (work_.to.scheme != nullptr || (work_.message == nullptr && work_.values == nullptr));
  }

  static TileJob job_of(const Matrix& x, Index alignment, std::byte* workspace) {
    const Region region{0, 0, 1, x.cols};
    return {.x = x,
            .region = region,
            .width = round_up(x.cols, alignment),
            .height = 1,
            .next = region,
            .lookahead = {x.at(0, x.cols), 0, size_of(x.dtype)},
            .workspace = workspace,
            .needs_zero_padding = true};
  }

  /// Leaves in `decoded` what the codes stand for, if that is wanted.
  void quantize(const Matrix& x, Index first, std::byte* workspace, float* decoded) const {
    const Wire& wire = work_.to;
    alignas(64) std::byte unsent[2 * kFrame];
    float global = global_;
    QuantizeTarget target{.q = work_.message != nullptr ? frame_of(wire, work_.message, work_.count, first, x.cols)
                                                        : frame_of(wire, unsent, x.cols, 0, x.cols),
                          .amax = {.out = const_cast<float*>(work_.amax)},
                          .largest_multiplier = largest_multiplier(*wire.scheme, work_.source_dtype),
                          .seed = work_.seed,
                          .first_row = work_.first_frame + first / kFrame};
    target.q.globals = wire.has_global() ? &global : nullptr;
    if (wire.has_one_scale() && first != 0) {  // so that only one thread writes the message's
      target.q.scales = unsent + kFrame;
    }
    cast_(job_of(x, std::max<Index>(kTileAlignment, wire.scheme->block.along), workspace), {&target, 1});
    if (work_.values != nullptr) {
      kernels_.decode(target.q, decoded);
    }
  }

  void write(const float* values, Index first, Index count, std::byte* result) const {
    if (result == nullptr) {
      return;
    }
    std::byte* out = result + first * size_of(work_.to.dtype);
    if (const std::optional<Format> format = work_.to.format) {
      encode({.threads = 1}, TensorView(values, {count}), *format, {}, TensorView(out, DType::kUInt8, {count}));
    } else {
      kernels_.store(values, count, work_.to.dtype, out);
    }
  }

  const Relay& work_;
  const RelayKernels& kernels_ = relay_kernels();
  MeasureTile* measure_ = measure_tile_kernel();
  QuantizeTile* cast_ = quantize_tile_kernel();
  float global_ = 1;
};

bool is_plain_sum(const Relay& work) {
  const auto [op, in_float16] = work.reduction;
  return work.from == work.to && work.to.scheme == nullptr && !work.to.format && work.sources.size() > 1 &&
         (op == ReduceOp::kSum || op == ReduceOp::kAvg) && !in_float16 && work.values != nullptr &&
         work.measured == nullptr;
}

/// Without the fence of `parallel_for`, which a small call would feel.
void add_on_one_thread(const Relay& work) {
  const auto add = relay_kernels().add_plain;
  const auto is_source = [&](const std::byte* result) { return std::ranges::count(work.sources, result) != 0; };
  if (work.message == nullptr || (is_source(work.message) && is_source(work.values))) {
    add(work, 0, work.count);
    return;
  }
  // A store first fetches its line, from memory or from another core. A long copy does not.
  Relay first = work;
  first.values = is_source(work.message) ? work.message : work.values;
  first.message = nullptr;
  add(first, 0, work.count);
  std::memcpy(first.values == work.values ? work.message : work.values, first.values, work.to.bytes(work.count));
}

int threads_of(const Context& ctx, const Relay& work) {
  return ctx.threads == 1 ? 1 : threads_for(ctx, kCyclesPerElement * static_cast<double>(work.count));
}

}  // namespace

void relay(const Context& ctx, const Relay& work) {
  if (work.is_copy()) {
    for (std::byte* out : {work.message, work.values}) {
      if (out != nullptr && out != work.sources[0]) {
        std::memcpy(out, work.sources[0], work.to.bytes(work.count));
      }
    }
    return;
  }
  const DefaultFloatMode mode;
  const int threads = threads_of(ctx, work);
  if (is_plain_sum(work)) {
    if (threads == 1) {
      add_on_one_thread(work);
      return;
    }
    const auto add = relay_kernels().add_plain;
    parallel_for(threads, ceil_div(work.count, kPlainRun), [&](Index run, int) {
      add(work, run * kPlainRun, std::min(kPlainRun, work.count - run * kPlainRun));
    });
    return;
  }
  const FrameRelay frames(work);
  const bool quantizes = work.to.scheme != nullptr || work.measured != nullptr;
  const Scratch scratch(ctx, threads, quantizes ? TileWorkspace(nullptr, 1, kFrame).bytes : 0);
  parallel_for(threads, ceil_div(work.count, kFrame),
               [&](Index frame, int thread) { frames.run(frame * kFrame, scratch.of(thread)); });
}

}  // namespace nybble::cpu
