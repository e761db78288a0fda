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
    return ((problem.m * kOdd + problem.n) * kOdd + problem.k) * kOdd + problem.batch;
  }
};

}  // namespace nybble
