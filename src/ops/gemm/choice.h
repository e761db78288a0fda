// From a call to the solution that runs it.
#pragma once

#include "core/gemm_call.h"

namespace nybble {

/// What names a call's problem and picks its solution, beside the call itself.
struct GemmRequest {
  bool are_groups = false;             ///< or else the jobs are a batch
  const Scheme* out_scheme = nullptr;  ///< whether or not the back end is the one to apply it
  std::string_view forced;
};

/// Logs the problem, chooses its solution and runs that.
void run_gemm(const Context& ctx, const GemmCall& call, const GemmRequest& request = {});

tuning::Explanation explain_gemm(const Context& ctx, const GemmCall& call, const GemmRequest& request);

/// The fields of `scheme` that a product depends on.
Scheme gemm_view_of(Scheme scheme);

}  // namespace nybble
