#include "ops/gemm/records.h"

#include <pthread.h>

#include <atomic>
#include <iostream>
#include <mutex>
#include <unordered_map>

#include "nybble/cpu.h"
#include "nybble/cuda.h"
#include "ops/gemm/formats.h"
#include "ops/gemm/text_file.h"

namespace nybble {
namespace {

using tuning::GemmProblem;
using tuning::Origin;
using tuning::Record;

class Table {
 public:
  void add(const StoredRecord& stored, Origin origin, std::string reason) {
    choices_[stored.record.problem][stored.device] =
        std::make_shared<Choice>(Choice{Solution::parse(stored.record.solution), origin, std::move(reason)});
  }

  [[nodiscard]] std::shared_ptr<const Choice> find(const Context& ctx, const GemmProblem& problem) const {
    const auto by_device = choices_.find(problem);
    if (by_device == choices_.end()) {
      return nullptr;
    }
    const auto found = by_device->second.find(backend::device_name(ctx, ctx.device));
    return found == by_device->second.end() ? nullptr : found->second;
  }

 private:
  std::unordered_map<GemmProblem, std::unordered_map<std::string, std::shared_ptr<const Choice>>, ProblemHash> choices_;
};

/// The table that changes while other threads multiply.
class UsersTable {
 public:
  void add(const StoredRecord& stored, std::string reason) {
    const std::scoped_lock lock(mutex);
    table_.add(stored, Origin::kTuned, std::move(reason));
    is_empty_ = false;
  }

  void clear() {
    const std::scoped_lock lock(mutex);
    table_ = {};
    is_empty_ = true;
  }

  [[nodiscard]] std::shared_ptr<const Choice> find(const Context& ctx, const GemmProblem& problem) {
    if (is_empty_) {
      return nullptr;
    }
    const std::scoped_lock lock(mutex);
    return table_.find(ctx, problem);
  }

  inline static std::mutex mutex;

 private:
  Table table_;
  std::atomic<bool> is_empty_ = true;
};

// A child must not inherit the lock from a thread that it does not have.
[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] { UsersTable::mutex.lock(); }, [] { UsersTable::mutex.unlock(); }, [] { UsersTable::mutex.unlock(); });

/// A record that names no threads is for the default.
void complete_and_check(StoredRecord& stored) {
  const Device::Type type = stored.record.problem.device;
  if (int& threads = stored.record.problem.threads; type == Device::Type::kCpu && threads == 0) {
    threads = cpu::default_threads();
  }
  const int devices = type == Device::Type::kCpu ? 1 : static_cast<int>(cuda::gpus().size());
  std::string present = "no GPU";
  for (int index = 0; index < devices; ++index) {
    const Context ctx{.device = {type, index}};
    present = backend::device_name(ctx, ctx.device);
    if (present == stored.device) {
      backend::check_gemm_solution(ctx, stored.record.problem, Solution::parse(stored.record.solution), false);
      return;
    }
  }
  throw ValueError("it is for the device '", stored.device, "', but this machine has ", present);
}

/// Adds them to `table`, if there is one.
tuning::Lines<Record> read_into(UsersTable* table, const std::filesystem::path& path) {
  tuning::Lines<Record> lines;
  std::vector<std::pair<StoredRecord, std::string>> usable;
  lines.warnings = for_each_line(path, [&](std::string_view line, const std::string& place) {
    StoredRecord stored = parse_record(line);
    complete_and_check(stored);
    usable.emplace_back(std::move(stored), place);
  });
  for (const auto& [stored, place] : usable) {
    lines.entries.push_back(stored.record);
    if (table != nullptr) {
      table->add(stored, "it is the record at " + place);
    }
  }
  return lines;
}

// The tables are never destroyed, because other threads may multiply while the process exits.
UsersTable& users_records() {
  static UsersTable* const table = [] {
    auto* made = new UsersTable;
    const char* path = std::getenv("NYBBLE_TUNING_FILE");  // NOLINT(concurrency-mt-unsafe): read once
    std::vector<std::string> warnings;
    try {
      warnings = path != nullptr && *path != '\0' ? read_into(made, path).warnings : warnings;
    } catch (const ValueError& error) {
      warnings = {error.what()};
    }
    for (const std::string& warning : warnings) {
      std::cerr << "nybble: warning: NYBBLE_TUNING_FILE: " << warning << '\n';
    }
    return made;
  }();
  return *table;
}

const Table& shipped_records() {
  static const Table* const table = [] {
    auto* made = new Table;
    std::istringstream lines{std::string(kShippedRecords)};
    for (std::string line; std::getline(lines, line);) {
      made->add(parse_record(line), Origin::kShipped, "nybble ships a record of this problem on this device");
    }
    return made;
  }();
  return *table;
}

}  // namespace

std::shared_ptr<const Choice> find_record(const Context& ctx, const GemmProblem& problem) {
  const std::shared_ptr<const Choice> tuned = users_records().find(ctx, problem);
  return tuned ? tuned : shipped_records().find(ctx, problem);
}

namespace tuning {

Lines<Record> read_records(const std::filesystem::path& path) { return read_into(nullptr, path); }

Lines<Record> load(const std::filesystem::path& path) { return read_into(&users_records(), path); }

void unload() { users_records().clear(); }

void save(const Context& ctx, const std::filesystem::path& path, const Record& record) {
  if (!(record.seconds >= 0 && record.seconds < 1e9)) {
    throw ValueError("save: seconds is ", record.seconds, ", expected a time");
  }
  StoredRecord stored{record, backend::device_name(ctx, ctx.device)};
  complete_and_check(stored);
  append_line(path, record_line(stored));
}

}  // namespace tuning
}  // namespace nybble
