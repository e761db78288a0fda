// Problems cross as JSON text.
#include "nybble/tuning.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "nybble/cuda.h"

namespace nybble::python {
namespace {

using tuning::GemmProblem;

nb::tuple to_python(const tuning::Record& record) {
  return nb::make_tuple(record.problem.to_json(), record.solution, record.seconds);
}

nb::tuple to_python(const tuning::LoggedProblem& logged) {
  return nb::make_tuple(logged.problem.to_json(), logged.count);
}

template <class Entry>
nb::tuple to_python(const tuning::Lines<Entry>& lines) {
  nb::list entries;
  for (const Entry& entry : lines.entries) {
    entries.append(to_python(entry));
  }
  nb::list warnings;
  for (const std::string& warning : lines.warnings) {
    warnings.append(to_text(warning));
  }
  return nb::make_tuple(entries, warnings);
}

/// With no solutions at all, it tunes.
nb::tuple bench(std::string_view json, int gpu, const std::optional<std::vector<std::string>>& solutions,
                double seconds, std::int64_t rotating_bytes) {
  const GemmProblem problem = GemmProblem::from_json(json);
  cuda::StreamAllocator allocator(gpu, nullptr);
  const Context ctx = problem.device == Device::Type::kCpu ? Context{} : allocator.context();
  const tuning::BenchOptions options{seconds, rotating_bytes, run_signal_handlers};
  tuning::BenchResult result;
  {
    const Unlocked unlocked;
    result = solutions ? tuning::bench(ctx, problem, *solutions, options) : tuning::tune(ctx, problem, options);
  }
  nb::list timings;
  for (const tuning::Timing& timing : result.timings) {
    timings.append(nb::make_tuple(timing.solution, timing.seconds, timing.error, timing.failure));
  }
  return nb::make_tuple(result.problem.to_json(), timings, result.best);
}

void bind(nb::module_& module) {
  using Path = std::filesystem::path;
  using namespace nb::literals;
  module.def("read_records", [](const Path& path) { return to_python(tuning::read_records(path)); });
  module.def("load_records", [](const Path& path) { return to_python(tuning::load(path)); });
  module.def("unload_records", tuning::unload);
  module.def("save_record", [](const Path& path, std::string_view json, int gpu, std::string solution, double seconds) {
    const GemmProblem problem = GemmProblem::from_json(json);
    tuning::save({{problem.device, gpu}}, path, {problem, std::move(solution), seconds});
  });
  module.def("start_log", tuning::start_log);
  module.def("stop_log", tuning::stop_log);
  module.def("read_log", [](const Path& path) { return to_python(tuning::read_log(path)); });
  module.def("bench", bench, "problem"_a, "gpu"_a, "solutions"_a.none(), "seconds"_a, "rotating_bytes"_a);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
