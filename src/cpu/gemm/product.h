// One product on the CPU. All threads pack a block of one operand, to its whole depth. Each task then takes a strip of
// the other, one panel depth at a time.
#pragma once

#include "cpu/gemm/schedule.h"
#include "cpu/interruption.h"
#include "cpu/quantize/tile_quantizer.h"

namespace nybble::cpu {

class CpuProduct {
 public:
  /// The job's output is not empty. `quantizer` is null unless the call has a quantized output.
  CpuProduct(const GemmCall& call, const GemmJob& job, const Schedule& wish, int most_threads,
             const TileQuantizer* quantizer);

  /// The plan of `model` for another job, which `is_alike`. As it ends, it fetches `following`.
  CpuProduct(const CpuProduct& model, const GemmJob& job, const Ahead& following = {}) : CpuProduct(model) {
    job_ = &job;
    following_ = following;
    a_.plain = job.a.plain;
    w_.plain = job.w.plain;
  }
  [[nodiscard]] static bool is_alike(const GemmJob& left, const GemmJob& right);

  [[nodiscard]] Workload workload() const { return {a_, w_, plan_, traits_}; }
  [[nodiscard]] const Schedule& schedule() const { return schedule_; }
  [[nodiscard]] Index scratch_bytes() const { return shared_bytes_ + schedule_.threads * task_bytes_; }

  /// What a job with this plan reads first of its large operand.
  [[nodiscard]] Ahead first_read(const GemmJob& job) const;

  /// Never throws, and ends early if `interruption` is requested. The caller holds the default float mode.
  void run(std::byte* scratch, Interruption& interruption) const;

 private:
  struct Task;

  [[nodiscard]] bool streams_a() const { return schedule_.flow == Flow::kStreamA; }
  [[nodiscard]] const GemmInput& packed() const { return streams_a() ? w_ : a_; }
  [[nodiscard]] const GemmInput& other() const { return streams_a() ? a_ : w_; }
  [[nodiscard]] Index piece_lines() const { return packed().runs_across_lines() ? 4 * kMaxPackLines : traits_.lanes; }
  [[nodiscard]] Index depth_of(Index index) const;
  [[nodiscard]] Index panel_offset(Index depth, int part) const;

  void pack_piece(Index first, Index lines, Index index, std::byte* panels) const;
  void run_task(Task& task) const;
  void multiply_blocked(const Task& task) const;
  void multiply_streamed(const Task& task) const;
  [[nodiscard]] Epilogue epilogue_at(const Task& task, Index row) const;
  void multiply_dots(const Task& task) const;
  void multiply_plain_dots(const Task& task) const;
  void push_outputs(AheadQueue& ahead, Region region) const;
  [[nodiscard]] AheadQueue ahead_of_band(Region region, Index depth, Index row) const;
  void quantize(const Task& task, Index row, Index rows) const;
  void add_column_sums(const float* sums) const;

  const GemmCall& call_;
  const GemmJob* job_;
  const TileQuantizer* quantizer_;
  Ahead following_;
  GemmInput a_;
  GemmInput w_;
  KernelTraits traits_;
  GemmPlan plan_;
  Schedule schedule_;
  PanelLayout layout_;
  Index depths_;
  Index strips_;
  Index packed_unit_;  ///< tasks start on a multiple of these many lines
  Index other_unit_;
  Index block_lines_;
  Index run_lines_;  ///< the most that a task has
  Index strip_lines_;
  Index packed_bytes_;
  Index shared_bytes_;
  Index task_bytes_;
};

}  // namespace nybble::cpu
