// The cost model: cycles for each thing that a schedule does, fitted by least squares to the candidates of 500 random
// problems on two Zen 5 cores. It only has to rank schedules, so other processors use the same numbers.
#include "cpu/gemm/schedule.h"

namespace nybble::cpu {
namespace {

constexpr double kToMeet = 12000;     // for threads to start and end a parallel loop
constexpr double kToTransfer = 0.13;  // a packed byte from the core that wrote it
constexpr double kToStartTask = 800;
constexpr double kToStartRun = 5;     // of memory that runs across lines
constexpr double kToStartRow = 10;    // of a strip of the output
constexpr double kToStartTile = 100;  // of staged lines
constexpr double kToFinishDot = 20;
constexpr double kL2Bytes = 600e3;  // that are left for packed lines

double real(Index x) { return static_cast<double>(x); }

double element_bytes(const GemmInput& x) { return x.q ? (x.q->is_packed() ? 0.5 : 1) : real(size_of(x.plain.dtype)); }

bool needs_decoding(const GemmInput& x) { return x.q || x.precision != Precision::kFloat32; }

}  // namespace

double Workload::cycles(const Schedule& schedule) const {
  const bool blocked = schedule.flow == Flow::kBlocked;
  const GemmInput& packed = schedule.flow == Flow::kStreamA ? w : a;
  const GemmInput& other = schedule.flow == Flow::kStreamA ? a : w;
  const Index blocks = ceil_div(packed.rows, schedule.block);
  const Index strips = strip_count(schedule);
  const Index panels = ceil_div(other.rows, traits.lanes);
  const Index words = ceil_div(a.depth, elements_per_word(plan.family));
  const double depth = real(a.depth);
  const double meetings = schedule.threads > 1 ? real(blocks) : 0;

  // What the busiest thread has: its tasks, the lines of their strips, and the packed lines of each.
  const double tasks = real(blocks * ceil_div(strips * schedule.runs, schedule.threads));
  const double strip_lines =
      tasks * real(traits.lanes) *
      (strips <= schedule.threads ? real(ceil_div(panels, strips)) : real(panels) / real(strips));
  if (plan.is_dot) {
    const double per_token = plan.family == Family::kInt8 ? 0.01 : 0.026;
    const double per_element = per_token * real((a.rows + 1) * w.parts) + 0.07 * element_bytes(w);
    return strip_lines * (depth * per_element + kToFinishDot) + tasks * kToStartTask + meetings * kToMeet;
  }
  const double lines = real(round_up(ceil_div(packed.rows, blocks * schedule.runs), blocked ? 4 : traits.lanes));
  const double packed_bytes = 4 * lines * real(words * packed.parts);

  const double multiply = lines * real(words * plan.terms.count) / real(2 * traits.lanes);
  const double to_decode = plan.family == Family::kInt8 && !blocked ? 0.03 : 0.084;
  double per_line = needs_decoding(other) ? to_decode * depth * other.parts : 0;
  double per_task = kToStartTask;
  if (blocked) {
    const double packing =
        other.runs_across_lines() ? 0.11 * real(words * other.parts) : 0.42 * real(round_up(words, 16) * other.parts);
    per_line += multiply + 0.052 * depth * element_bytes(other) + packing + 0.44 * lines;
    per_task += kToStartRow * lines + (other.runs_across_lines() ? kToStartRun * depth : 0);
  } else {
    const double staging =
        real(ceil_div(words, kWordsPerPanel) * other.parts) * (6.3 + kToStartTile / real(traits.lanes));
    const double finishing = (schedule.flow == Flow::kStreamW ? 1.04 : 0.48) * lines;
    per_line += multiply * (packed_bytes > kL2Bytes ? 1.09 : 1.04) + staging + finishing;
    per_line = std::max(per_line, 0.1 * depth * element_bytes(other));
  }

  const double words_to_pack = real(round_up(packed.rows, traits.lanes) * words * packed.parts) / schedule.threads;
  const double per_word = (packed.runs_across_lines() ? 0.27 : 0.4) +
                          (needs_decoding(packed) ? 0.18 * real(elements_per_word(plan.family)) : 0) +
                          (4 * words_to_pack / real(blocks) > kL2Bytes ? 0.047 : 0);
  return strip_lines * per_line + tasks * per_task + words_to_pack * per_word +
         meetings * (kToMeet + kToTransfer * packed_bytes);
}

}  // namespace nybble::cpu
