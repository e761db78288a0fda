// The log of a program's problems. Each is appended when it first occurs, so that a killed program leaves them all.
#include "ops/gemm/log.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <iostream>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "ops/gemm/formats.h"
#include "ops/gemm/text_file.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;
using tuning::GemmProblem;
using tuning::LoggedProblem;

/// Problems in the order in which they came.
class Tally {
 public:
  /// Returns whether the problem is new.
  bool add(const LoggedProblem& logged) {
    const auto [place, is_new] = places_.try_emplace(logged.problem, entries_.size());
    if (is_new) {
      entries_.push_back({logged.problem, 0});
    }
    entries_[place->second].count += logged.count;
    return is_new;
  }

  [[nodiscard]] const std::vector<LoggedProblem>& entries() const { return entries_; }

 private:
  std::unordered_map<GemmProblem, std::size_t, ProblemHash> places_;
  std::vector<LoggedProblem> entries_;
};

/// A log is never a reason for a product to fail.
template <class Work>
bool warn_on_failure(const Work& work) {
  try {
    work();
    return true;
  } catch (const ValueError& error) {
    std::cerr << "nybble: warning: the GEMM log stops: " << error.what() << '\n';
    return false;
  }
}

class Log {
 public:
  explicit Log(const fs::path& pattern) : pattern_(fs::current_path() / pattern) { append_line(path(), ""); }

  void add(const GemmProblem& problem) {
    if (works_ && calls_.add({problem, 1})) {
      works_ = warn_on_failure([&] { append_line(path(), log_line({problem, 1})); });
    }
  }

  void write_counts() const {
    std::error_code error;
    if (works_ && !calls_.entries().empty() && fs::is_regular_file(path(), error)) {
      rewrite_file(path(), [&] { return merged(calls_); });
    }
  }

  void forget() { calls_ = {}; }

 private:
  [[nodiscard]] fs::path path() const {
    std::string name = pattern_.filename();
    if (const std::size_t mark = name.find("%i"); mark != std::string::npos) {
      name.replace(mark, 2, std::to_string(getpid()));
    }
    return pattern_.parent_path() / name;
  }

  /// The file with one line a problem. Lines that no log wrote stay as they are.
  [[nodiscard]] std::string merged(const Tally& calls) const {
    Tally all;
    std::string text;
    const std::vector<std::string> unread = for_each_line(path(), [&](std::string_view line, const std::string&) {
      try {
        if (const LoggedProblem logged = parse_logged(line); log_line(logged) == line) {
          all.add(logged);
          return;
        }
      } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch)
      }
      text.append(line).append("\n");
    });
    if (!unread.empty()) {
      throw ValueError("its counts are not updated, since ", unread[0]);
    }
    for (const LoggedProblem& logged : calls.entries()) {
      all.add({logged.problem, logged.count - 1});
    }
    for (const LoggedProblem& logged : all.entries()) {
      text.append(log_line(logged)).append("\n");
    }
    return text;
  }

  fs::path pattern_;
  Tally calls_;
  bool works_ = true;
};

/// Logs nest, and each gets every call.
class OpenLogs {
 public:
  static OpenLogs& instance() {
    static OpenLogs* const logs = [] {
      auto* made = new OpenLogs;
      const char* path = std::getenv("NYBBLE_GEMM_LOG");  // NOLINT(concurrency-mt-unsafe): read once
      if (path != nullptr && *path != '\0') {
        warn_on_failure([&] { made->start(path); });
      }
      scheme_names();  // the handler reads this table, which must therefore be made first and destroyed later
      static_cast<void>(std::atexit([] {
        while (instance().is_any_open_) {
          warn_on_failure([] { instance().stop(); });
        }
      }));
      pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] {
                       std::ranges::for_each(instance().logs_, &Log::forget);  // the calls are the parent's to report
                       instance().mutex_.unlock();
                     });
      return made;
    }();
    return *logs;
  }

  void start(const fs::path& pattern) {
    const std::scoped_lock lock(mutex_);
    logs_.emplace_back(pattern);
    is_any_open_ = true;
  }

  void add(const GemmProblem& problem) {
    if (is_any_open_) {
      const std::scoped_lock lock(mutex_);
      for (Log& log : logs_) {
        log.add(problem);
      }
    }
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    if (!logs_.empty()) {
      const Log last = std::move(logs_.back());
      logs_.pop_back();
      is_any_open_ = !logs_.empty();
      last.write_counts();
    }
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> is_any_open_ = false;
  std::vector<Log> logs_;
};

}  // namespace

void log_problem(const GemmProblem& problem) { OpenLogs::instance().add(problem); }

namespace tuning {

void start_log(const fs::path& path) { OpenLogs::instance().start(path); }

void stop_log() { OpenLogs::instance().stop(); }

Lines<LoggedProblem> read_log(const fs::path& path) {
  Tally all;
  std::vector<std::string> warnings =
      for_each_line(path, [&](std::string_view line, const std::string&) { all.add(parse_logged(line)); });
  return {all.entries(), std::move(warnings)};
}

}  // namespace tuning
}  // namespace nybble
