#include "cuda/stack.h"

namespace nybble::cuda {

JobStack::JobStack(std::span<const GemmJob> jobs) : first(jobs[0]) {
  const auto is_even = [&](const auto& member, Index& stride) {
    const std::optional<Matrix> x = member(first);
    const Index bytes = x ? member(jobs[1]).value_or(*x).data - x->data : 0;
    stride = x ? bytes / size_of(x->dtype) : 0;
    const auto key = [](const std::optional<Matrix>& y, Index offset) {
      return y ? std::optional(std::tuple(y->data + offset, y->dtype, y->rows, y->cols, y->row_stride, y->col_stride))
               : std::nullopt;
    };
    return std::ranges::all_of(
        jobs, [&](const GemmJob& job) { return key(member(job), 0) == key(x, (&job - &first) * bytes); });
  };
  const auto is_plain = [](const GemmJob& job) { return job.a.q == nullptr && job.w.q == nullptr; };
  if (jobs.size() > 1 && jobs.size() <= INT32_MAX && std::ranges::all_of(jobs, is_plain) &&
      is_even([](const GemmJob& job) { return std::optional(job.a.plain); }, a) &&
      is_even([](const GemmJob& job) { return std::optional(job.w.plain); }, w) &&
      is_even([](const GemmJob& job) { return std::optional(job.out); }, out) && is_even(std::mem_fn(&GemmJob::c), c) &&
      is_even(std::mem_fn(&GemmJob::bias), bias) && is_even(std::mem_fn(&GemmJob::aux), aux)) {
    count = std::ssize(jobs);
  } else {
    a = w = out = c = bias = aux = 0;
  }
}

}  // namespace nybble::cuda
