#pragma once

#include "comm/membership.h"

namespace nybble::comm {

/// One end of a channel. Its place in the segment follows from its ranks and its number, so the ends need not meet.
class Pipe {
 public:
  static constexpr Index kLongestWindow = Index{1} << 34;

  Pipe(std::shared_ptr<Membership> membership, int peer, Index number, Index nbytes);
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  [[nodiscard]] TensorView window() const;
  /// Where `x` goes in the peer's window. Throws unless it fits.
  [[nodiscard]] std::byte* remote(const char* op, const char* name, const TensorView& x, Index offset) const;
  void signal();
  void wait(std::optional<Seconds> timeout);

 private:
  struct End;

  [[nodiscard]] End& end(int side) const;
  [[nodiscard]] std::byte* window_of(int side) const;
  void check_sizes(const char* op) const;

  std::shared_ptr<Membership> membership_;
  int peer_;
  int side_;
  Index nbytes_;
  Index offset_;
  std::shared_ptr<std::byte> memory_;
  std::uint32_t signals_ = 0;
  std::uint32_t waits_ = 0;
};

}  // namespace nybble::comm
