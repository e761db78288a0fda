// Memory that the GPUs of one host share. It is kept until the process ends, since no rank can know that the others'
// streams have finished with it.
#pragma once

#include <map>

#include "comm/shared_memory.h"
#include "core/relay.h"

namespace nybble::comm {

/// Slots that other GPUs map by CUDA IPC, so that one kernel reads, decodes, sums and encodes all ranks' messages.
class PeerMemory final : public SlotTransport {
 public:
  /// Every rank must call it. Null, with the reason in `why_not`, if it fails on any.
  static std::unique_ptr<PeerMemory> connect(const Context& ctx, Transport& host, Seconds timeout,
                                             std::string& why_not);

  PeerMemory(const Context& ctx, const Transport& host, Seconds timeout);

  [[nodiscard]] Index capacity() const override;
  [[nodiscard]] Index latency_bytes() const override { return 512 << 10; }

  /// Calls on different streams follow each other, as they share the slots.
  void begin(const Context& ctx, const Signature& call) override;
  void end() noexcept override;

  /// Holds the stream until every rank's has come this far.
  void meet();

 private:
  [[nodiscard]] std::byte* slot(int rank, std::uint32_t round) const override;
  void synchronize(std::uint32_t /*round*/) override { meet(); }

  Context ctx_;
  Seconds timeout_;
  std::vector<std::byte*> bases_;
  void* last_call_ = nullptr;  // an event
  std::uint32_t meetings_ = 0;
};

/// A buffer on each GPU, and one multicast address for them all: a load from it is their sum, and a store reaches each.
class SwitchMemory {
 public:
  /// Every rank must call this and `why_not` together.
  SwitchMemory(const Context& ctx, SharedMemory& host, PeerMemory& peers);

  /// Empty if the switch can sum such elements. The first call for each tries to compile the kernel.
  std::string why_not(const Context& ctx, const Wire& wire);

  void all_reduce(const Context& ctx, const Wire& wire, const std::byte* x, std::byte* out, Index count);

 private:
  std::string connect(const Context& ctx);
  void sum(const Context& ctx, const Wire& wire, Index first_chunk, Index chunks) const;

  SharedMemory& host_;
  PeerMemory& peers_;
  Index bytes_ = 0;
  std::byte* own_ = nullptr;
  std::byte* multicast_ = nullptr;
  std::string why_not_connected_;
  std::map<std::pair<DType, std::optional<Format>>, std::string> trials_;
};

}  // namespace nybble::comm
