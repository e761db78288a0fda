// What the algorithms run on. A transport lends them memory, so that they encode straight into what is sent and decode
// straight from what has come.
#pragma once

#include <cstring>
#include <vector>

#include "comm/signature.h"
#include "core/arithmetic.h"

namespace nybble::comm {

/// One message from every rank to every rank. Each vector has an entry for each.
struct Round {
  explicit Round(int size) : sent(size), received(size), outbox(size), inbox(size) {}

  bool is_shared = false;  ///< whether all get the same message
  bool is_reply = false;   ///< whether it is as long as those that just came, and may be written over one as it is read
  std::vector<Index> sent;
  std::vector<Index> received;
  std::vector<std::byte*> outbox;
  std::vector<const std::byte*> inbox;
};

class Transport {
 public:
  static constexpr Index kUnlimited = Index{1} << 60;

  Transport(int rank, int size) : rank_(rank), size_(size) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// The bytes that a rank can send in a round, if it has one message or one for each rank.
  [[nodiscard]] virtual Index capacity() const = 0;
  /// The bytes that take about as long to send as a round takes to start.
  [[nodiscard]] virtual Index latency_bytes() const = 0;

  /// Whether it takes up the offer of `Round::is_reply`.
  [[nodiscard]] virtual bool replies_in_place() const { return false; }

  /// The rounds of a call lie between these. If ranks differ in `call`, this or the first round throws Disagreement.
  virtual void begin(const Context& ctx, const Signature& call) = 0;
  virtual void end() noexcept {}

  /// Sets `outbox` from `is_shared` and `sent`. The last round's inbox can still be read.
  virtual void open(Round& round) = 0;
  /// Sets `inbox` from `received`, which ranks agree on.
  virtual void exchange(Round& round) = 0;

 private:
  int rank_;
  int size_;
};

/// Ranks that read each other's memory. Each has two slots, and fills one while the others may be reading the other:
/// whoever has reached a round has finished with the one before.
class SlotTransport : public Transport {
 public:
  using Transport::Transport;

  void open(Round& round) final;
  void exchange(Round& round) final;

 protected:
  [[nodiscard]] virtual std::byte* slot(int rank, std::uint32_t round) const = 0;
  /// Returns, or lets the stream go on, once every rank has filled its slot.
  virtual void synchronize(std::uint32_t round) = 0;

 private:
  std::uint32_t next_round_ = 1;
  std::byte* reply_ = nullptr;  // where the other rank's comes, if it does in place
};

/// `bytes` from each rank, one after another, inside a call on a transport of host memory.
std::vector<std::byte> gather_bytes(Transport& transport, std::span<const std::byte> bytes);

template <class T>
std::vector<T> gather(Transport& transport, std::span<const T> values) {
  const std::vector<std::byte> bytes = gather_bytes(transport, std::as_bytes(values));
  std::vector<T> all(bytes.size() / sizeof(T));
  std::memcpy(static_cast<void*>(all.data()), bytes.data(), bytes.size());
  return all;
}

template <class T>
std::vector<T> gather_one(Transport& transport, const T& value) {
  return gather(transport, std::span(&value, 1));
}

/// A string that can be gathered.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view text) { text.copy(letters_.data(), letters_.size() - 1); }

  [[nodiscard]] std::string str() const { return letters_.data(); }

 private:
  std::array<char, 256> letters_{};
};

/// Runs `step` on every rank. Returns why it failed on the first rank where it did, or else nothing.
std::string attempt(Transport& transport, const std::function<void()>& step);

}  // namespace nybble::comm
