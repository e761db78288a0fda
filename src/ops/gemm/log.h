#pragma once

#include "nybble/tuning.h"

namespace nybble {

/// Counts one call, if a log is open.
void log_problem(const tuning::GemmProblem& problem);

}  // namespace nybble
