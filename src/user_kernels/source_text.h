// What can be told from the text of CUDA C++ and PTX, without a compiler.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace nybble::jit {

bool is_identifier(std::string_view text);

/// A qualified name with template arguments, and so nothing that could end the expression that it goes into.
bool is_kernel_name(std::string_view text);

/// The kernels that seem to be neither templates nor in a namespace. Macros and conditions can make this wrong.
std::vector<std::string> plain_kernels(std::string_view source);

/// Binds each `extern __shared__` array to the harness's memory, which no macro could do. Lines keep their numbers.
std::string bind_dynamic_shared(std::string source);

/// In a source that has `volatile`, makes each `while` loop count as polling, since the harness cannot see a load.
std::string poll_in_loops(std::string source);

/// Whether `symbol`, or a function that it calls in any of these modules, has cooperative groups' grid sync.
bool syncs_grid(std::span<const std::string> ptx, const std::string& symbol);

}  // namespace nybble::jit
