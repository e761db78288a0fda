// The collectives, each written once for every transport, device and wire format.
#pragma once

#include "comm/transport.h"
#include "core/relay.h"

namespace nybble::comm {

/// A run of elements that one rank gets or gives.
struct Shard {
  Index start = 0;
  Index count = 0;
  Index first_frame = 0;  ///< keys its random bits

  /// Up to `length` elements from `offset` on, a multiple of `kFrame`.
  [[nodiscard]] Shard piece(Index offset, Index length) const {
    return {start + std::min(offset, count), std::clamp<Index>(count - offset, 0, length),
            first_frame + offset / kFrame};
  }
};

/// One after another, each with blocks and random bits of its own.
std::vector<Shard> shards_of(std::span<const Index> counts);

Algorithm choose_algorithm(const Transport& transport, const Wire& wire, Index count);

/// One call, on contiguous memory and arguments that have been checked. Each method takes at least one round.
class Collective {
 public:
  Collective(const Context& ctx, Transport& transport, Round& round, const Wire& wire, Reduction reduction,
             std::uint64_t seed)
      : ctx_(ctx), transport_(transport), round_(round), wire_(wire), reduction_(reduction), seed_(seed) {}

  void all_reduce(const std::byte* x, std::byte* out, Index count, Algorithm algorithm);
  /// `count` is that of one rank's share, in both.
  void reduce_scatter(const std::byte* x, std::byte* out, Index count);
  void all_gather(const std::byte* x, std::byte* out, Index count);
  /// No rank has a shard of more than `longest`, unless the transport has no limit.
  void all_to_all(const std::byte* x, std::span<const Shard> sent, std::byte* out, std::span<const Shard> received,
                  Index longest);
  void broadcast(std::byte* x, Index count, int root);
  void barrier();

 private:
  /// The amax of a whole tensor, on the device, if the wire needs one.
  struct Amax {
    Tensor storage;
    [[nodiscard]] float* get() const { return storage.as<float>(); }
  };

  void one_shot(const std::byte* x, std::byte* out, Index count);
  void two_shot(const std::byte* x, std::byte* out, Index count);

  [[nodiscard]] Index piece_length(int messages) const;
  [[nodiscard]] Amax zero_amax() const;
  [[nodiscard]] Amax measure(const std::byte* x, std::span<const Shard> shards) const;

  /// One round each. The first sends every rank its piece, and the second sends one piece to all.
  void scatter(const std::byte* x, std::span<const Shard> shards, Index offset, Index length, const Amax& amax);
  void share(const std::byte* x, Shard piece, const Amax& amax);
  void open_shared(Index count, bool is_reply = false);
  /// Exchanges what is open, and decodes each rank's piece but that of `skipped` into `out`.
  void collect(std::byte* out, std::span<const Shard> shards, Index offset, Index length, int skipped = -1);
  void expect(Index count);

  void encode(const std::byte* x, Shard piece, const Amax& amax, std::byte* message) const;
  void decode(const std::byte* message, Shard piece, std::byte* out) const;
  /// Reduces the inbox to float32, while its amax is not yet known.
  void hold_sum(Index count, float* sums, const Amax& amax) const;
  /// Rounds the reduction as the wire does. It comes from `sums` if they are held, and else from the inbox.
  void finish_sum(const float* sums, Shard piece, const Amax& amax, std::byte* message, std::byte* out) const;
  void run(const Relay& work) const;

  template <class Byte>
  [[nodiscard]] Byte* at(Byte* x, Shard piece) const {
    return x + piece.start * size_of(wire_.dtype);
  }

  const Context& ctx_;
  Transport& transport_;
  Round& round_;
  Wire wire_;
  Reduction reduction_;
  std::uint64_t seed_;
};

}  // namespace nybble::comm
