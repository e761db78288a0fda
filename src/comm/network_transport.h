#pragma once

#include "comm/transport.h"

namespace nybble::comm {

/// A collective takes one round for each of its steps, whatever its size, so a rank needs no count of the others'.
class NetworkTransport final : public Transport {
 public:
  NetworkTransport(std::shared_ptr<Network> network, Seconds timeout);

  [[nodiscard]] Index capacity() const override { return kUnlimited; }
  [[nodiscard]] Index latency_bytes() const override { return 32 << 10; }

  /// Compares calls in a round of its own, because a network cannot survive a message of the wrong length. On a GPU it
  /// does not, as that would wait for the stream.
  void begin(const Context& ctx, const Signature& call) override;
  void end() noexcept override;
  void open(Round& round) override;
  void exchange(Round& round) override;

 private:
  /// A buffer for messages of `bytes`, and where each lies in it.
  Tensor lay_out(std::span<const Index> bytes, bool overlapping, std::vector<Network::Extent>& extents) const;

  std::shared_ptr<Network> network_;
  Seconds timeout_;
  Context ctx_;
  Tensor next_outbox_;
  Tensor outbox_;  // holds this rank's message to itself
  Tensor inbox_;
  std::vector<Network::Extent> sends_;
  std::vector<Network::Extent> receives_;
};

}  // namespace nybble::comm
