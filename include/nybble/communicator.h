// Collectives that can send 4 or 8 bits an element. With R(x) for quantizing the flattened tensor and dequantizing it,
//
//     all_reduce = cast(R(R(x_0) + R(x_1) + ... + R(x_last)))
//
// with float32 sums in rank order. Every rank gets the same bits, whatever the algorithm and the transport.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "nybble/context.h"
#include "nybble/scheme.h"

namespace nybble {

using Seconds = std::chrono::duration<double>;

/// A rank has ended, is stuck or has made another call. The message names the operation and that rank.
class NYBBLE_API CollectiveError : public Error {
 public:
  using Error::Error;
};

enum class ReduceOp : std::uint8_t { kSum, kAvg, kMax, kMin };

/// One-shot sends everything to everyone. Two-shot gives each rank a share to reduce, and then gathers the shares.
enum class Algorithm : std::uint8_t { kOneShot, kTwoShot };

/// How tensors on GPUs travel. The last two need all ranks on one host, and have never run on hardware.
enum class GpuRoute : std::uint8_t {
  kNetwork,
  kPeer,   ///< kernels read the other GPUs' memory, through CUDA IPC
  kSwitch  ///< the NVSwitch sums (NVLS), in an order of its own
};

/// Every rank must pass the same.
struct CollectiveOptions {
  std::optional<Scheme> scheme;  ///< the wire format; none sends the elements as they are
  std::optional<Format> format;  ///< says that the tensors are uint8 codes of this 8-bit format
  ReduceOp op = ReduceOp::kSum;
  DType accumulate = DType::kFloat32;  ///< float16 rounds every term and every partial sum to it
  std::optional<Algorithm> algorithm;  ///< of `all_reduce`; none chooses by size
  std::optional<std::uint64_t> seed;   ///< of stochastic rounding; by default the number of earlier collectives
};

struct CommunicatorOptions {
  Seconds timeout{600};       ///< of each wait for another rank
  bool shared_memory = true;  ///< whether to leave the network if all ranks are on one host
  /// The best route that may be taken. A call that cannot take it takes the one before: see `explain`.
  GpuRoute gpu_route = GpuRoute::kNetwork;
  std::function<void()> while_waiting;  ///< called every few milliseconds of a long wait in shared memory; may throw
};

/// Moves bytes between ranks. "nybble/mpi.h" has one, and Python makes one of any PyTorch process group.
class NYBBLE_API Network {
 public:
  struct Extent {
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
  };

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Sends `sends[r]` of `outbox` to each rank r, and fills `receives[r]` of `inbox` from it. A rank's own entries are
  /// empty. Both tensors are uint8 on `ctx.device`. Throws CollectiveError, naming the rank, if one fails or is late.
  virtual void exchange(const Context& ctx, const Tensor& outbox, std::span<const Extent> sends, const Tensor& inbox,
                        std::span<const Extent> receives, Seconds timeout) = 0;
};

namespace comm {
class Segment;
class Pipe;
struct State;
}  // namespace comm

/// Shared memory in which the processes or threads of one user on one host can meet, with no network. It has no name
/// in any file system, so it goes with the last process that uses it, however that ends.
class NYBBLE_API Venue {
 public:
  explicit Venue(int size);

  /// Pass it to the ranks by any means. It works while this object lives.
  [[nodiscard]] const std::string& address() const;

 private:
  std::shared_ptr<comm::Segment> segment_;
};

/// A window of memory on each of two ranks, and a counter in each direction.
class NYBBLE_API Channel {
 public:
  /// This rank's window, as uint8. It starts as zeros.
  [[nodiscard]] Tensor window() const;

  /// Copy contiguous host memory to and from the peer's window, from byte `offset` on.
  void put(const TensorView& x, std::int64_t offset = 0) const;
  void get(const TensorView& out, std::int64_t offset = 0) const;

  /// Lets one `wait` of the peer return. The peer then sees all that this rank wrote before.
  void signal() const;
  /// Throws CollectiveError if the peer ends, or after `timeout`, which is by default the communicator's.
  void wait(std::optional<Seconds> timeout = {}) const;

 private:
  friend class Communicator;
  explicit Channel(std::shared_ptr<comm::Pipe> pipe) : pipe_(std::move(pipe)) {}

  std::shared_ptr<comm::Pipe> pipe_;
};

/// All ranks make the same calls in the same order, one at a time. Inputs have any strides, and outputs are contiguous
/// and of the same type. Only their element counts matter. They may overlap.
///
/// Ranks that disagree about a call all get a CollectiveError, and can go on. After any other, every call fails.
class NYBBLE_API Communicator {
 public:
  /// Both wait for every rank.
  explicit Communicator(std::shared_ptr<Network> network, CommunicatorOptions options = {});
  Communicator(const std::string& address, int rank, int size, CommunicatorOptions options = {});
  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] bool uses_shared_memory() const;

  void all_reduce(const Context& ctx, const TensorView& x, const TensorView& out,
                  const CollectiveOptions& options = {});

  /// Leaves the r-th of the equal shards of the reduction on rank r, without the outer R. Blocks start anew in each
  /// shard, and a tensor-wide scale spans all of `x`.
  void reduce_scatter(const Context& ctx, const TensorView& x, const TensorView& out,
                      const CollectiveOptions& options = {});

  /// Fills `out` with R(x) of each rank in turn.
  void all_gather(const Context& ctx, const TensorView& x, const TensorView& out,
                  const CollectiveOptions& options = {});

  /// Sends `counts[r]` elements of `x` to rank r, and takes `out_counts[r]` of `out` from it. Empty counts mean equal
  /// shards. Scales are as in `reduce_scatter`.
  void all_to_all(const Context& ctx, const TensorView& x, std::span<const std::int64_t> counts, const TensorView& out,
                  std::span<const std::int64_t> out_counts, const CollectiveOptions& options = {});

  /// Replaces `x` by R(x) of rank `root`, on that rank too.
  void broadcast(const Context& ctx, const TensorView& x, int root, const CollectiveOptions& options = {});

  void barrier();

  /// This end of a channel, whose two windows have `nbytes` each. The n-th calls of two ranks for each other make one
  /// channel, and neither waits. It needs shared memory.
  [[nodiscard]] Channel channel(int peer, std::int64_t nbytes);

  /// The route and algorithm that `all_reduce` would take and, if that is not the route that was asked for, why.
  /// Every rank must call it, as it sets routes up.
  [[nodiscard]] std::string explain(const Context& ctx, const TensorView& x, const CollectiveOptions& options = {});

 private:
  std::unique_ptr<comm::State> state_;
};

}  // namespace nybble
