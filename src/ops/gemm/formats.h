// The lines of logs and of record files. Parsing throws ValueError.
#pragma once

#include "nybble/tuning.h"

namespace nybble {

struct StoredRecord {
  tuning::Record record;
  std::string device;
};

std::string record_line(const StoredRecord& stored);
StoredRecord parse_record(std::string_view line);

std::string log_line(const tuning::LoggedProblem& logged);
/// A record or a bare problem counts as one call.
tuning::LoggedProblem parse_logged(std::string_view line);

struct ProblemHash {
  std::size_t operator()(const tuning::GemmProblem& problem) const {
    constexpr std::size_t kOdd = 0x9E3779B97F4A7C15;
    std::size_t hash = 0;
    for (const auto size : {problem.m, problem.n, problem.k, problem.batch, problem.groups}) {
      hash = hash * kOdd + size;
    }
    return hash * kOdd + problem.threads;
  }
};

}  // namespace nybble
