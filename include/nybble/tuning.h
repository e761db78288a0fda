// Which kernel runs a product, and how to find a faster one. A solution is a name and parameters, such as
// "blocked,strip=192,threads=2". A forced one comes first, then the user's record for the exact problem, then a record
// that ships with nybble, and then a cost model.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "nybble/matmul.h"

namespace nybble::tuning {

struct OperandType {
  DType dtype = DType::kFloat32;  ///< of a plain operand
  std::optional<Scheme> scheme;   ///< with only the fields that a product depends on
  bool transposed = false;        ///< whether it is stored column by column
  bool blocks_follow_sum = true;
  bool packed = false;  ///< see `Layout`

  bool operator==(const OperandType&) const = default;
};

/// All that the choice of a solution depends on: the key of a record, and a line of a log.
struct NYBBLE_API GemmProblem {
  std::int64_t m = 0;  ///< with groups, the rows of them all
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t batch = 1;
  std::int64_t groups = 0;
  OperandType a;
  OperandType b;
  DType out_dtype = DType::kFloat32;
  std::optional<Scheme> out_scheme;
  Precision precision = Precision::kFloat32;
  NarrowCores narrow_cores = NarrowCores::kAuto;
  Activation activation = Activation::kIdentity;
  bool alpha = false;
  std::optional<DType> c;
  std::optional<DType> bias;
  std::optional<DType> aux;
  bool backward = false;
  bool amax = false;
  bool bias_grad = false;
  Device::Type device = Device::Type::kCpu;
  int threads = 0;  ///< that the program lets a CPU use

  /// One line, without the fields that have their defaults. Reading throws ValueError, naming the field.
  [[nodiscard]] std::string to_json() const;
  static GemmProblem from_json(std::string_view text);

  bool operator==(const GemmProblem&) const = default;
};

enum class Origin : std::uint8_t { kForced, kTuned, kShipped, kModel };

struct Explanation {
  GemmProblem problem;
  std::string solution;
  Origin origin = Origin::kModel;
  std::string reason;
  std::vector<std::string> candidates;  ///< what the tuner would try, with the model's choice first
};

/// What `matmul` or, given a scheme, `matmul_quantized` would run. It writes to no tensor.
NYBBLE_API Explanation explain(const Context& ctx, const Operand& a, const Operand& b,
                               const MatmulOptions& options = {}, const std::optional<Scheme>& out_scheme = {});

/// What was read from a file of JSON lines. Each skipped line has a warning that names it.
template <class Entry>
struct Lines {
  std::vector<Entry> entries;
  std::vector<std::string> warnings;
};

struct Record {
  GemmProblem problem;
  std::string solution;
  double seconds = 0;
};

/// The records of a file that this machine can use. Throws ValueError if it cannot be read.
NYBBLE_API Lines<Record> read_records(const std::filesystem::path& path);
/// Reads them and puts them to use; of two for one problem, the later wins. The first product does this with the file
/// that the environment variable NYBBLE_TUNING_FILE names, and prints the warnings.
NYBBLE_API Lines<Record> load(const std::filesystem::path& path);
/// Forgets the user's records.
NYBBLE_API void unload();
/// Adds a line to the file, for the context's device, and leaves all earlier lines as they are.
NYBBLE_API void save(const Context& ctx, const std::filesystem::path& path, const Record& record);

struct LoggedProblem {
  GemmProblem problem;
  std::int64_t count = 0;
};

/// Adds each distinct problem to the file as it first occurs, and its count at `stop_log` or at exit. "%i" in its name
/// becomes the process id. The environment variable NYBBLE_GEMM_LOG starts a log too. Logs nest.
NYBBLE_API void start_log(const std::filesystem::path& path);
NYBBLE_API void stop_log();
/// Each problem once, in the order of the file.
NYBBLE_API Lines<LoggedProblem> read_log(const std::filesystem::path& path);

struct BenchOptions {
  double seconds = 0.05;  ///< for each solution that is not dropped early
  /// Cycles through copies of `b` that take this much, so that it comes from memory as a model's weights do.
  std::int64_t rotating_bytes = std::int64_t{96} << 20;
  std::function<void()> heartbeat;  ///< called between runs; throw from it to stop
};

struct Timing {
  std::string solution;
  double seconds = 0;   ///< 0 if it failed
  double error = 0;     ///< against float64 on sampled outputs, over the largest output
  std::string failure;  ///< why it was not timed
};

struct BenchResult {
  GemmProblem problem;  ///< as a program's call would name it, and so the key for a record
  std::vector<Timing> timings;
  std::size_t best = 0;  ///< the first, unless another is clearly faster
};

/// Checks and then times solutions on random buffers of its own, taking turns. With none, it takes the one in use.
/// The problem's threads, if it has any, replace the context's.
NYBBLE_API BenchResult bench(const Context& ctx, const GemmProblem& problem,
                             std::span<const std::string> solutions = {}, const BenchOptions& options = {});

/// Benches every candidate, with the model's choice first. On a CPU a candidate must have the bits of that one.
NYBBLE_API BenchResult tune(const Context& ctx, const GemmProblem& problem, const BenchOptions& options = {});

}  // namespace nybble::tuning
