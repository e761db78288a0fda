// What ranks compare before they trust each other's bytes.
#pragma once

#include "nybble/communicator.h"

namespace nybble::comm {

enum class Operation : std::uint8_t { kJoin, kBarrier, kAllReduce, kReduceScatter, kAllGather, kAllToAll, kBroadcast };

const char* operation_name(Operation operation);

/// Ranks that disagree all learn it in the same round, so they are still in step afterwards.
class Disagreement : public CollectiveError {
 public:
  using CollectiveError::CollectiveError;
};

/// It has no padding, and 0 stands for an option that is absent.
struct Signature {
  std::int64_t count = 0;
  std::uint64_t seed = 0;
  std::uint32_t scheme = 0;  ///< a hash
  std::int32_t root = 0;
  Operation operation = Operation::kBarrier;
  DType dtype = DType::kUInt8;
  Device::Type device = Device::Type::kCpu;
  ReduceOp op = ReduceOp::kSum;
  DType accumulate = DType::kFloat32;
  std::uint8_t format = 0;
  std::uint8_t algorithm = 0;
  std::uint8_t has_seed = 0;

  bool operator==(const Signature&) const = default;
};

Signature signature_of(Operation operation, const TensorView& x, const CollectiveOptions& options);

/// Throws Disagreement, naming a rank that differs from most, unless all are equal.
void check_agreement(std::span<const Signature> signatures);

}  // namespace nybble::comm
