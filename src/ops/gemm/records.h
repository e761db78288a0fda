// The tuning records in use: the user's, and those that ship with nybble.
#pragma once

#include "core/gemm_call.h"

namespace nybble {

struct Choice {
  Solution solution;
  tuning::Origin origin;
  std::string reason;
};

/// Null if there is none for this problem on this device.
std::shared_ptr<const Choice> find_record(const Context& ctx, const tuning::GemmProblem& problem);

/// The lines of shipped_records.jsonl, which the build embeds.
extern const std::string_view kShippedRecords;

}  // namespace nybble
