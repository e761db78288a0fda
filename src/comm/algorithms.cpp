#include "comm/algorithms.h"

#include "core/backend.h"

namespace nybble::comm {
namespace {

constexpr std::uint64_t kSeedSpacing = 0x9E3779B97F4A7C15U;
constexpr Index kFramesApart = Index{1} << 32;

/// Calls `body(offset)` for each piece, and once if there is none.
template <class Body>
void for_each_offset(Index count, Index length, const Body& body) {
  Index offset = 0;
  do {
    body(offset);
  } while ((offset += length) < count);
}

template <class T>
auto* bytes_of(T* values) {
  return std::bit_cast<std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>*>(values);
}

}  // namespace

std::vector<Shard> shards_of(std::span<const Index> counts) {
  std::vector<Shard> shards;
  for (Index start = 0; const Index count : counts) {
    shards.push_back({start, count, std::ssize(shards) * kFramesApart});
    start += count;
  }
  return shards;
}

Algorithm choose_algorithm(const Transport& transport, const Wire& wire, Index count) {
  const Index bytes = wire.bytes(count);
  bool one_shot = bytes * (transport.size() - 1) <= transport.latency_bytes();
  if (transport.size() <= 2) {  // the bytes are the same either way, but two-shot halves the work of a scheme
    one_shot = wire.scheme != nullptr ? count <= kFrame
                                      : !transport.replies_in_place() || bytes <= 4 * transport.latency_bytes();
  }
  return one_shot ? Algorithm::kOneShot : Algorithm::kTwoShot;
}

void Collective::all_reduce(const std::byte* x, std::byte* out, Index count, Algorithm algorithm) {
  algorithm == Algorithm::kOneShot ? one_shot(x, out, count) : two_shot(x, out, count);
}

void Collective::one_shot(const std::byte* x, std::byte* out, Index count) {
  const Shard whole{0, count};
  const Index length = piece_length(1);
  const Amax amax = measure(x, {&whole, 1});
  if (!wire_.is_wide()) {
    for_each_offset(count, length, [&](Index offset) {
      share(x, whole.piece(offset, length), amax);
      finish_sum(nullptr, whole.piece(offset, length), amax, nullptr, out);
    });
    return;
  }
  const Tensor sums = ctx_.empty({count}, DType::kFloat32);
  const Amax of_sums = zero_amax();
  for_each_offset(count, length, [&](Index offset) {
    share(x, whole.piece(offset, length), amax);
    hold_sum(whole.piece(offset, length).count, sums.as<float>() + offset, of_sums);
  });
  finish_sum(sums.as<float>(), whole, of_sums, nullptr, out);
}

void Collective::two_shot(const std::byte* x, std::byte* out, Index count) {
  const int rank = transport_.rank();
  const Shard whole{0, count};
  const Index longest = round_up(ceil_div(count, transport_.size()), kFrame);
  std::vector<Shard> shards(transport_.size());
  for (int peer = 0; peer < transport_.size(); ++peer) {
    shards[peer] = whole.piece(peer * longest, longest);
  }
  const Index length = piece_length(transport_.size());
  const Amax amax = measure(x, {&whole, 1});
  const auto first_shot = [&](Index offset) {
    expect(shards[rank].piece(offset, length).count);
    scatter(x, shards, offset, length, amax);
  };
  const auto second_shot = [&](Index offset, const float* sums, const Amax& of_sums) {
    const Shard own = shards[rank].piece(offset, length);
    open_shared(own.count, sums == nullptr);
    finish_sum(sums, own, of_sums, round_.outbox[rank], out);
    collect(out, shards, offset, length, rank);
  };
  if (!wire_.is_wide()) {
    for_each_offset(longest, length, [&](Index offset) {
      first_shot(offset);
      second_shot(offset, nullptr, amax);
    });
    return;
  }
  const Tensor sums = ctx_.empty({longest}, DType::kFloat32);
  const Amax of_sums = zero_amax();
  for_each_offset(longest, length, [&](Index offset) {
    first_shot(offset);
    hold_sum(shards[rank].piece(offset, length).count, sums.as<float>() + offset, of_sums);
  });
  Collective(ctx_, transport_, round_, {}, {ReduceOp::kMax}, 0)
      .one_shot(bytes_of(of_sums.get()), bytes_of(of_sums.get()), 1);
  for_each_offset(longest, length, [&](Index offset) { second_shot(offset, sums.as<float>() + offset, of_sums); });
}

void Collective::reduce_scatter(const std::byte* x, std::byte* out, Index count) {
  const std::vector<Shard> shards = shards_of(std::vector(transport_.size(), count));
  const Index length = piece_length(transport_.size());
  const Amax amax = measure(x, shards);
  for_each_offset(count, length, [&](Index offset) {
    const Shard own = Shard{0, count}.piece(offset, length);
    expect(own.count);
    scatter(x, shards, offset, length, amax);
    run({own.count, wire_, round_.inbox, reduction_, wire_.plain(), nullptr, at(out, own)});
  });
}

void Collective::all_gather(const std::byte* x, std::byte* out, Index count) {
  const Shard whole{0, count};
  const std::vector<Shard> shards = shards_of(std::vector(transport_.size(), count));
  const Index length = piece_length(1);
  const Amax amax = measure(x, {&whole, 1});
  for_each_offset(count, length, [&](Index offset) {
    share(x, whole.piece(offset, length), amax);
    for (int peer = 0; peer < transport_.size(); ++peer) {
      decode(round_.inbox[peer], shards[peer].piece(offset, length), out);
    }
  });
}

void Collective::all_to_all(const std::byte* x, std::span<const Shard> sent, std::byte* out,
                            std::span<const Shard> received, Index longest) {
  const Index length = piece_length(transport_.size());
  const Amax amax = measure(x, sent);
  for_each_offset(longest, length, [&](Index offset) {
    for (int peer = 0; peer < transport_.size(); ++peer) {
      round_.received[peer] = wire_.bytes(received[peer].piece(offset, length).count);
    }
    scatter(x, sent, offset, length, amax);
    for (int peer = 0; peer < transport_.size(); ++peer) {
      decode(round_.inbox[peer], received[peer].piece(offset, length), out);
    }
  });
}

void Collective::broadcast(std::byte* x, Index count, int root) {
  const bool is_root = transport_.rank() == root;
  const Shard given{0, is_root ? count : 0};
  std::vector<Shard> shards(transport_.size());
  shards[root].count = count;
  const Index length = piece_length(1);
  const Amax amax = measure(x, {&given, 1});
  for_each_offset(count, length, [&](Index offset) {
    open_shared(given.piece(offset, length).count);
    encode(x, given.piece(offset, length), amax, round_.outbox[root]);
    collect(x, shards, offset, length, is_root && wire_.scheme == nullptr ? root : -1);
  });
}

void Collective::barrier() { share(nullptr, {}, {}); }

Index Collective::piece_length(int messages) const {
  // A frame's own scales and padding cover those of a longer message.
  return transport_.capacity() / messages / round_up(wire_.bytes(kFrame), 256) * kFrame;
}

Collective::Amax Collective::zero_amax() const {
  Amax amax{ctx_.empty({1}, DType::kFloat32)};
  backend::amax(ctx_, TensorView(amax.get(), DType::kFloat32, {0}, ctx_.device), amax.storage);
  return amax;
}

Collective::Amax Collective::measure(const std::byte* x, std::span<const Shard> shards) const {
  if (!wire_.is_wide()) {
    return {};
  }
  Amax amax = zero_amax();
  for (const Shard shard : shards) {
    const std::byte* source = at(x, shard);
    run({.count = shard.count,
         .from = wire_.plain(),
         .sources = {&source, 1},
         .measured = amax.get(),
         .measures_hadamard = wire_.scheme->hadamard});
  }
  return amax;
}

void Collective::scatter(const std::byte* x, std::span<const Shard> shards, Index offset, Index length,
                         const Amax& amax) {
  const int kept = wire_.scheme == nullptr ? transport_.rank() : -1;  // a plain piece can be read where it lies
  round_.is_shared = round_.is_reply = false;
  for (int peer = 0; peer < transport_.size(); ++peer) {
    round_.sent[peer] = peer == kept ? 0 : wire_.bytes(shards[peer].piece(offset, length).count);
  }
  transport_.open(round_);
  for (int peer = 0; peer < transport_.size(); ++peer) {
    if (peer != kept) {
      encode(x, shards[peer].piece(offset, length), amax, round_.outbox[peer]);
    }
  }
  transport_.exchange(round_);
  if (kept >= 0) {
    round_.inbox[kept] = at(x, shards[kept].piece(offset, length));
  }
}

void Collective::share(const std::byte* x, Shard piece, const Amax& amax) {
  open_shared(piece.count);
  encode(x, piece, amax, round_.outbox[0]);
  expect(piece.count);
  transport_.exchange(round_);
  if (wire_.scheme == nullptr) {
    round_.inbox[transport_.rank()] = at(x, piece);
  }
}

void Collective::open_shared(Index count, bool is_reply) {
  round_.is_reply = is_reply;
  round_.is_shared = true;
  std::ranges::fill(round_.sent, wire_.bytes(count));
  transport_.open(round_);
}

void Collective::collect(std::byte* out, std::span<const Shard> shards, Index offset, Index length, int skipped) {
  for (int peer = 0; peer < transport_.size(); ++peer) {
    round_.received[peer] = wire_.bytes(shards[peer].piece(offset, length).count);
  }
  transport_.exchange(round_);
  for (int peer = 0; peer < transport_.size(); ++peer) {
    if (peer != skipped) {
      decode(round_.inbox[peer], shards[peer].piece(offset, length), out);
    }
  }
}

void Collective::expect(Index count) { std::ranges::fill(round_.received, wire_.bytes(count)); }

void Collective::encode(const std::byte* x, Shard piece, const Amax& amax, std::byte* message) const {
  const std::byte* source = at(x, piece);
  run({.count = piece.count,
       .from = wire_.plain(),
       .sources = {&source, 1},
       .to = wire_,
       .message = message,
       .source_dtype = wire_.dtype,
       .amax = amax.get(),
       .seed = seed_ + (transport_.rank() + 1) * kSeedSpacing,
       .first_frame = piece.first_frame});
}

void Collective::decode(const std::byte* message, Shard piece, std::byte* out) const {
  run({.count = piece.count, .from = wire_, .sources = {&message, 1}, .to = wire_.plain(), .values = at(out, piece)});
}

void Collective::hold_sum(Index count, float* sums, const Amax& amax) const {
  run({count, wire_, round_.inbox, reduction_, Wire{}, nullptr, bytes_of(sums), amax.get(), wire_.scheme->hadamard});
}

void Collective::finish_sum(const float* sums, Shard piece, const Amax& amax, std::byte* message,
                            std::byte* out) const {
  const std::byte* held = bytes_of(sums);
  run({.count = piece.count,
       .from = held != nullptr ? Wire{} : wire_,
       .sources = held != nullptr ? std::span(&held, 1) : std::span(round_.inbox),
       .reduction = held != nullptr ? Reduction{} : reduction_,
       .to = wire_,
       .message = message,
       .values = at(out, piece),
       .amax = amax.get(),
       .seed = seed_,
       .first_frame = piece.first_frame});
}

void Collective::run(const Relay& work) const {
  if (work.count != 0) {
    backend::relay(ctx_, work);
  }
}

}  // namespace nybble::comm
