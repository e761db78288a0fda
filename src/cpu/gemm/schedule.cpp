#include "cpu/gemm/schedule.h"

#include <limits>

#include "nybble/names.h"

namespace nybble::cpu {
namespace {

// The first four in the order of Flow. `w` is the transpose of what users call `b`.
constexpr std::string_view kNames[] = {"blocked", "stream_b", "stream_a", "dot", "per_group"};
constexpr std::string_view kParameters[] = {"band", "block", "runs", "strip", "threads", "family"};
constexpr std::string_view kFamilies[] = {"fp32", "panels"};

constexpr std::size_t kPerGroup = 4;

constexpr Index kStripLines = 192;
constexpr Index kLongestStrip = 2048;
constexpr Index kBandLines = 128;
constexpr Index kMinBlockLines = 256;
constexpr Index kMaxBlockLines = 3072;
constexpr Index kBlockBytes = 24 << 20;
constexpr Index kStreamedBlockBytes = 4 << 20;

}  // namespace

Schedule Schedule::of(const Solution& solution) {
  const std::size_t name = find_name("solution", solution.name, kNames);
  constexpr std::size_t kFirstParameter[] = {0, 1, 1, 3, 4};
  solution.check_parameters(std::span(kParameters).subspan(kFirstParameter[name]));
  const auto lines = [&](std::string_view parameter, Index most) {
    const Index value = solution.number(parameter, 16, most).value_or(0);
    if (value % 16 != 0) {
      throw ValueError("solution '", solution.name, "' has ", parameter, "=", value, ", expected a multiple of 16");
    }
    return value;
  };
  const std::optional<std::string_view> family = solution.find("family");
  return {name == kPerGroup ? std::nullopt : std::optional(static_cast<Flow>(name)),
          lines("strip", 4096),
          lines("block", 16384),
          lines("band", 16384),
          solution.number("runs", 1, 4096).value_or(0),
          static_cast<int>(solution.number("threads", 1, 4096).value_or(0)),
          static_cast<ForcedOrder>(family ? 1 + find_name("family", *family, kFamilies) : 0)};
}

Solution Schedule::solution() const {
  Solution solution{std::string(kNames[flow ? static_cast<std::size_t>(*flow) : kPerGroup])};
  for (const auto& [name, value] : {std::pair<const char*, Index>{"strip", strip},
                                    {"block", flow != Flow::kDot ? block : 0},
                                    {"band", flow == Flow::kBlocked ? band : 0},
                                    {"runs", flow != Flow::kDot ? runs : 0},
                                    {"threads", threads}}) {
    if (value != 0) {
      solution.parameters.emplace_back(name, std::to_string(value));
    }
  }
  return solution;
}

const char* obstacle(Flow flow, bool a_runs_across, bool w_runs_across) {
  if (flow == Flow::kBlocked || flow == Flow::kDot) {
    return nullptr;
  }
  return (flow == Flow::kStreamA ? a_runs_across : w_runs_across)
             ? "the streamed operand's memory does not run along the sum"
             : nullptr;
}

Index Workload::strip_lines(Flow flow) const {
  if (flow != Flow::kBlocked) {
    return kLongestStrip;
  }
  // Few rows are bound by reading `w`, and a short sum by writing the result. Both go fastest in long runs.
  const Index words = ceil_div(std::max<Index>(a.depth, 1), elements_per_word(plan.family));
  const Index for_few_rows = a.rows > 2 * kBandLines ? 0 : (w.runs_across_lines() ? 1024 : 768);
  return std::max(std::min(kStripLines * ceil_div(2 * kWordsPerPanel, words), kLongestStrip), for_few_rows);
}

Index Workload::band_lines() const {
  // A short sum has long strips, and the outputs of two bands must fit L2.
  return a.depth * 2 < kWordsPerPanel * elements_per_word(plan.family) ? kBandLines / 4 : kBandLines;
}

Index Workload::block_lines(Flow flow) const {
  const GemmInput& packed = flow == Flow::kStreamA ? w : a;
  const Index line_bytes = std::max<Index>(a.depth * packed.parts * 4 / elements_per_word(plan.family), 1);
  // A narrow product cannot pay for a trip to memory, so its block stays in cache, unless that shortens its reads.
  const Index blocked_bytes =
      a.runs_across_lines() ? kBlockBytes : std::clamp(w.rows * (kBlockBytes / 1024), kBlockBytes / 16, kBlockBytes);
  const Index bytes = flow == Flow::kBlocked ? blocked_bytes : kStreamedBlockBytes;
  return std::clamp(bytes / line_bytes / 16 * 16, kMinBlockLines, kMaxBlockLines);
}

Index Workload::strip_count(const Schedule& schedule) const {
  const Index panels = ceil_div(schedule.flow == Flow::kStreamA ? a.rows : w.rows, traits.lanes);
  const Index fewest = ceil_div(panels * traits.lanes, schedule.strip);
  const Index most = schedule.flow == Flow::kBlocked ? ceil_div(panels, traits.tile_panels) : panels;
  return std::max(std::min(round_up(fewest * schedule.runs, schedule.threads) / schedule.runs, most), fewest);
}

Schedule Workload::complete(Schedule wish, int most_threads) const {
  const auto can_take = [&](Flow flow) {
    return (flow == Flow::kDot) == plan.is_dot &&
           obstacle(flow, a.runs_across_lines(), w.runs_across_lines()) == nullptr;
  };
  // A solution does not know each group's rows.
  if (wish.flow && !can_take(*wish.flow)) {
    wish = {.threads = wish.threads};
  }
  wish.runs = plan.is_dot ? 1 : wish.runs;
  const auto either = [](Index wished, Index otherwise) { return wished != 0 ? wished : otherwise; };
  Schedule best;
  double least = std::numeric_limits<double>::infinity();
  for (const Flow flow : {Flow::kBlocked, Flow::kStreamW, Flow::kStreamA, Flow::kDot}) {
    if (wish.flow.value_or(flow) != flow || !can_take(flow)) {
      continue;
    }
    Schedule schedule{flow, either(wish.strip, strip_lines(flow)), either(wish.block, block_lines(flow)),
                      either(wish.band, band_lines())};
    const Index panels = ceil_div(flow == Flow::kStreamA ? w.rows : a.rows, traits.lanes);
    const int most = wish.threads != 0 ? std::min(wish.threads, most_threads) : most_threads;
    for (schedule.threads = most; schedule.threads >= (wish.threads != 0 ? most : 1); schedule.threads /= 2) {
      const Index most_runs = either(wish.runs, std::min<Index>(schedule.threads, panels));
      for (schedule.runs = either(wish.runs, 1); schedule.runs <= most_runs; schedule.runs *= 2) {
        if (const double time = cycles(schedule); time < least) {
          least = time;
          best = schedule;
        }
      }
    }
  }
  return best;
}

std::vector<Schedule> Workload::alternatives(const Schedule& chosen, int most_threads) const {
  constexpr double kHopeless = 2.5;
  std::vector<Schedule> found;
  const auto consider = [&](const Schedule& wish) {
    const Schedule schedule = complete(wish, most_threads);
    const auto effect = [&](const Schedule& s) {  // many settings cut a small product alike
      const Index lines = s.flow == Flow::kStreamA ? w.rows : a.rows;
      const Index blocks = ceil_div(lines, s.block);
      return std::tuple(s.flow, strip_count(s), blocks, std::min(s.band, ceil_div(lines, blocks)), s.runs, s.threads);
    };
    if (cycles(schedule) < kHopeless * cycles(chosen) && effect(schedule) != effect(chosen) &&
        std::ranges::find(found, effect(schedule), effect) == found.end()) {
      found.push_back(schedule);
    }
  };
  for (const Flow flow : {Flow::kBlocked, Flow::kStreamW, Flow::kStreamA, Flow::kDot}) {
    const int threads = chosen.threads;
    for (const int other : {threads, std::max(threads / 2, 1), 2 * threads}) {
      consider({.flow = flow, .threads = other});
    }
    consider({.flow = flow, .runs = 1, .threads = threads});
    consider({.flow = flow, .runs = 2, .threads = threads});
    for (const Index strip : {96, 192, 384, 768, 2048}) {
      consider({.flow = flow, .strip = strip, .threads = threads});
    }
    for (const Index block : {64, 128, 256, 1024, 4096}) {
      consider({.flow = flow, .block = block, .threads = threads});
    }
  }
  consider({.flow = Flow::kBlocked, .band = 512, .threads = chosen.threads});
  consider({.flow = Flow::kBlocked, .strip = 384, .band = 32, .threads = chosen.threads});
  return found;
}

}  // namespace nybble::cpu
