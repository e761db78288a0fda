// How a product is cut into tasks: the CPU's solutions, and the cost model that picks one. None changes a bit.
#pragma once

#include "cpu/gemm/job.h"

namespace nybble::cpu {

/// One operand is packed by all threads, a block of lines at a time. Each task then takes a strip of the other.
enum class Flow : std::uint8_t {
  kBlocked,  ///< `a` is packed, and a task packs its strip of `w`
  kStreamW,  ///< `a` is packed, and `w` only passes through L1: for few rows
  kStreamA,  ///< the same with `w` packed: for few columns
  kDot,      ///< the one flow of a plan that `is_dot`
};

/// A size of 0 is one that the model is still to choose.
struct Schedule {
  std::optional<Flow> flow;
  Index strip = 0;  ///< the most lines in each
  Index block = 0;
  Index band = 0;  ///< lines of a block that stay in L2 while a strip goes by
  Index runs = 0;  ///< tasks that share out a block. They make more tasks, but each reads the strip again
  int threads = 0;
  ForcedOrder order = ForcedOrder::kNone;  ///< the one choice that does change bits

  /// Throws ValueError if there is no such solution.
  static Schedule of(const Solution& solution);
  [[nodiscard]] Solution solution() const;
};

/// Why a problem cannot take a flow, or null.
const char* obstacle(Flow flow, bool a_runs_across, bool w_runs_across);

/// A product whose plan is made.
struct Workload {
  const GemmInput& a;
  const GemmInput& w;
  const GemmPlan& plan;
  const KernelTraits& traits;

  /// The sizes that the model starts from.
  [[nodiscard]] Index strip_lines(Flow flow) const;
  [[nodiscard]] Index band_lines() const;
  [[nodiscard]] Index block_lines(Flow flow) const;
  /// The number of strips: so many that the threads end together.
  [[nodiscard]] Index strip_count(const Schedule& schedule) const;
  /// The cycles until the last thread ends.
  [[nodiscard]] double cycles(const Schedule& schedule) const;
  /// Fills in what `wish` leaves open, or asks for in vain, for up to `most_threads`.
  [[nodiscard]] Schedule complete(Schedule wish, int most_threads) const;
  /// What is worth trying beside the model's choice.
  [[nodiscard]] std::vector<Schedule> alternatives(const Schedule& chosen, int most_threads) const;
};

}  // namespace nybble::cpu
