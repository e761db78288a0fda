#include "comm/channel.h"

#include "ops/common.h"

namespace nybble {
namespace comm {
namespace {

constexpr Index kSpacing = 4 * Pipe::kLongestWindow;
constexpr Index kAlignment = 4096;

Index mapped_bytes(Index nbytes) { return kAlignment + 2 * round_up(nbytes, kAlignment); }

Index offset_of(const Membership& membership, int peer, Index number) {
  const Index size = membership.size();
  const Index place =
      1 + (number * size + std::min(peer, membership.rank())) * size + std::max(peer, membership.rank());
  if (place >= INT64_MAX / kSpacing) {
    throw ValueError("channel: this is number ", number, " to rank ", peer, ", which is more than can be made");
  }
  return place * kSpacing;
}

}  // namespace

struct alignas(256) Pipe::End {
  Flag signals;
  alignas(128) std::atomic<Index> nbytes;  ///< 0 until this end is made
  std::atomic<int> closed;                 ///< the first end's counts both
};

Pipe::Pipe(std::shared_ptr<Membership> membership, int peer, Index number, Index nbytes)
    : membership_(std::move(membership)),
      peer_(peer),
      side_(membership_->rank() < peer ? 0 : 1),
      nbytes_(nbytes),
      offset_(offset_of(*membership_, peer, number)),
      memory_(membership_->segment().map(offset_, mapped_bytes(nbytes))) {
  end(side_).nbytes = nbytes;
}

Pipe::~Pipe() {
  if (membership_->process_of(membership_->rank()) == process_id() && end(0).closed.fetch_add(1) == 1) {
    membership_->segment().discard(offset_, kSpacing);
  }
}

Pipe::End& Pipe::end(int side) const { return static_cast<End*>(static_cast<void*>(memory_.get()))[side]; }

std::byte* Pipe::window_of(int side) const { return memory_.get() + kAlignment + side * round_up(nbytes_, kAlignment); }

TensorView Pipe::window() const { return {window_of(side_), DType::kUInt8, {nbytes_}}; }

void Pipe::check_sizes(const char* op) const {
  if (const Index theirs = end(1 - side_).nbytes; theirs != 0 && theirs != nbytes_) {
    throw CollectiveError(op, ": rank ", peer_, " made this channel with ", theirs, " bytes, expected ", nbytes_);
  }
}

std::byte* Pipe::remote(const char* op, const char* name, const TensorView& x, Index offset) const {
  check_device(op, name, x.device, {});
  if (!x.is_contiguous()) {
    throw ValueError(op, ": ", name, " has strides ", x.strides, ", expected a contiguous tensor");
  }
  if (offset < 0 || offset > nbytes_ - x.nbytes()) {
    throw ShapeError(op, ": ", name, " has ", x.nbytes(), " bytes and offset is ", offset,
                     ", expected them to lie within the window's ", nbytes_);
  }
  check_sizes(op);
  return window_of(1 - side_) + offset;
}

void Pipe::signal() {
  end(side_).signals.raise(++signals_);
  end(side_).signals.wake();
}

void Pipe::wait(std::optional<Seconds> timeout) {
  if (timeout && !(timeout->count() >= 0)) {
    throw ValueError("wait: timeout is ", timeout->count(), " s, expected 0 or more");
  }
  Flag& flag = end(1 - side_).signals;
  if (!flag.spin_until(waits_ + 1)) {
    try {
      membership_->await(
          peer_, peer_ + 1, [&](int) -> Flag& { return flag; }, waits_ + 1, timeout.value_or(membership_->timeout()));
    } catch (const CollectiveError& error) {
      throw CollectiveError("wait: ", error.what());
    }
  }
  ++waits_;
  check_sizes("wait");
}

}  // namespace comm

Tensor Channel::window() const { return {pipe_->window(), pipe_}; }

void Channel::put(const TensorView& x, std::int64_t offset) const {
  std::copy_n(x.as<const std::byte>(), x.nbytes(), pipe_->remote("put", "x", x, offset));
}

void Channel::get(const TensorView& out, std::int64_t offset) const {
  std::copy_n(pipe_->remote("get", "out", out, offset), out.nbytes(), out.as<std::byte>());
}

void Channel::signal() const { pipe_->signal(); }

void Channel::wait(std::optional<Seconds> timeout) const { pipe_->wait(timeout); }

}  // namespace nybble
