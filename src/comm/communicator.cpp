// Checks each call's arguments, picks its route, and keeps ranks from going on once they are out of step.
#include <numeric>

#include "comm/algorithms.h"
#include "comm/channel.h"
#include "comm/routes.h"
#include "nybble/names.h"
#include "ops/common.h"

namespace nybble {
namespace comm {

struct State {
  explicit State(auto&&... arguments)
      : routes(std::forward<decltype(arguments)>(arguments)...), round(routes.size()), channels(routes.size()) {}

  Routes routes;
  Round round;
  std::vector<Index> channels;  ///< made so far with each rank
  std::uint64_t calls = 0;
  std::string failure;
  std::atomic_flag is_busy;
};

namespace {

constexpr Seconds kLongestTimeout{1e9};

/// The options of a call, checked, with the scheme as it acts on one row.
class Settings {
 public:
  Settings(Operation operation, const Context& ctx, const TensorView& x, const CollectiveOptions& options)
      : op_(operation_name(operation)), signature(signature_of(operation, x, options)), wire{x.dtype, options.format} {
    check_device(op_, "x", x.device, ctx);
    if (options.format) {
      check_format(x, options);
    }
    if (options.scheme) {
      check_floating(op_, "x", x.dtype);
      options.scheme->validate();
      scheme_ = *options.scheme;
      scheme_->block.across = scheme_->block.along == Block::kWhole ? Block::kWhole : 1;
      scheme_->global_scope = std::min(scheme_->global_scope, GlobalScope::kTensor);
      wire.scheme = &*scheme_;
    }
    refuse_if(options.algorithm && operation != Operation::kAllReduce, "algorithm");
    if (operation == Operation::kAllReduce || operation == Operation::kReduceScatter) {
      check_reduction(x, options);
      reduction = {options.op, options.accumulate == DType::kFloat16};
    } else {
      refuse_if(options.op != ReduceOp::kSum, "op");
      refuse_if(options.accumulate != DType::kFloat32, "accumulate");
    }
  }
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;
  ~Settings() = default;

  void check_output(const Context& ctx, const char* name, const TensorView& out, Index count) const {
    check_device(op_, name, out.device, ctx);
    if (out.dtype != wire.dtype) {
      throw TypeError(op_, ": ", name, " is ", out.dtype, ", expected ", wire.dtype, " like x");
    }
    if (out.count() != count || !out.is_contiguous()) {
      throw ShapeError(op_, ": ", name, " has shape ", out.shape, " and strides ", out.strides, ", expected ", count,
                       " contiguous elements");
    }
  }

 private:
  void refuse_if(bool given, const char* name) const {
    if (given) {
      throw ValueError(op_, ": ", name, " is given, but this operation takes none");
    }
  }

  void check_format(const TensorView& x, const CollectiveOptions& options) const {
    if (x.dtype != DType::kUInt8) {
      throw TypeError(op_, ": x is ", x.dtype, ", expected uint8 codes since format is given");
    }
    const Format format = options.format.value_or(Format{});
    const bool carries_nan = numerics::spec(format).bits() == 8 && numerics::spec(format).has_nan();
    if (format == Format::kE8M0 || !(carries_nan || format == Format::kE4M3B15)) {
      throw ValueError(op_, ": format is ", name_of(format), ", expected an FP8 format");
    }
    if (options.scheme) {
      throw ValueError(op_, ": scheme is given, but x is already FP8 and travels as it is");
    }
  }

  void check_reduction(const TensorView& x, const CollectiveOptions& options) const {
    if (!options.format) {
      check_floating(op_, "x", x.dtype);
    }
    if (options.accumulate != DType::kFloat32 && options.accumulate != DType::kFloat16) {
      throw ValueError(op_, ": accumulate is ", options.accumulate, ", expected float32 or float16");
    }
    if (options.accumulate == DType::kFloat16 && options.op > ReduceOp::kAvg) {
      throw ValueError(op_, ": accumulate is float16, but op '", name_of(options.op), "' adds nothing up");
    }
  }

  const char* op_;
  std::optional<Scheme> scheme_;

 public:
  Signature signature;
  Wire wire;
  Reduction reduction;
};

/// The elements of `x` in a row, where writing `out` cannot change one before it is read.
class Input {
 public:
  /// Pieces are read before they are written, so `out` may start `harmless` bytes after `x`.
  Input(const Context& ctx, const TensorView& x, const TensorView& out, std::optional<Index> harmless)
      : data_(x.as<std::byte>()) {
    const Index ahead = std::bit_cast<Index>(out.data) - std::bit_cast<Index>(x.data);
    if (!x.is_contiguous() || (ahead != harmless && ahead < x.nbytes() && -ahead < out.nbytes())) {
      const Tensor copy = contiguous_copy(ctx, x);
      data_ = copy.as<std::byte>();
      owner_ = copy.owner;
    }
  }

  [[nodiscard]] const std::byte* data() const { return data_; }

 private:
  const std::byte* data_;
  std::shared_ptr<void> owner_;
};

/// Runs `body(route)`, and puts the operation's name on its errors.
template <class Body>
void communicate(State& state, const Context& ctx, const Signature& call, const Body& body) {
  const char* op = operation_name(call.operation);
  if (state.is_busy.test_and_set(std::memory_order_acquire)) {
    throw ValueError(op, ": another thread is in a call on this communicator, expected one call at a time");
  }
  const auto finish = [](State* finished) {
    finished->routes.end();
    finished->is_busy.clear(std::memory_order_release);
  };
  const std::unique_ptr<State, decltype(finish)> guard(&state);
  if (!state.failure.empty()) {
    throw CollectiveError(op, ": the ranks are out of step since an earlier call failed: ", state.failure);
  }
  try {
    body(state.routes.begin(ctx, call));
  } catch (const Disagreement& error) {
    throw CollectiveError(op, ": ", error.what());
  } catch (const CollectiveError& error) {
    state.failure = error.what();
    state.routes.give_up();
    throw CollectiveError(op, ": ", error.what());
  } catch (const ValueError&) {  // every rank lacks the route alike
    throw;
  } catch (...) {
    state.failure = std::string(op) + " was interrupted";
    state.routes.give_up();
    throw;
  }
}

/// The same for `body(collective, route)`.
template <class Body>
void run(State& state, const Context& ctx, const Settings& settings, const Body& body) {
  communicate(state, ctx, settings.signature, [&](const Route& route) {
    const Signature& call = settings.signature;
    Collective collective(route.ctx, *route.data, state.round, settings.wire, settings.reduction,
                          call.has_seed != 0 ? call.seed : state.calls);
    body(collective, route);
    ++state.calls;
  });
}

CommunicatorOptions checked(CommunicatorOptions options) {
  if (!(options.timeout.count() > 0)) {
    throw ValueError("Communicator: timeout is ", options.timeout.count(), " s, expected more than 0");
  }
  options.timeout = std::min(options.timeout, kLongestTimeout);
  return options;
}

template <class... Arguments>
std::unique_ptr<State> join(Arguments&&... arguments) {
  try {
    return std::make_unique<State>(std::forward<Arguments>(arguments)...);
  } catch (const CollectiveError& error) {
    throw CollectiveError("Communicator: ", error.what());
  }
}

Index share_of(const char* op, const char* name, const TensorView& x, int size) {
  if (x.count() % size != 0) {
    throw ShapeError(op, ": ", name, " has ", x.count(), " elements, expected a multiple of the ", size, " ranks");
  }
  return x.count() / size;
}

std::vector<Index> checked_counts(const char* name, std::span<const Index> counts, const TensorView& x, int size) {
  if (counts.empty()) {
    return std::vector(size, share_of("all_to_all", name, x, size));
  }
  if (std::ssize(counts) != size || std::ranges::min(counts) < 0 || std::ranges::max(counts) > x.count() ||
      std::reduce(counts.begin(), counts.end()) != x.count()) {
    throw ShapeError("all_to_all: ", name, " has ", x.count(), " elements, expected its ", counts.size(),
                     " counts to share them out among ", size, " ranks");
  }
  return {counts.begin(), counts.end()};
}

/// The longest shard that any rank sends. Throws Disagreement unless each is as long as its receiver expects.
Index compare_counts(Transport& host, std::vector<Index> sent, std::span<const Index> received) {
  const Index size = host.size();
  sent.insert(sent.end(), received.begin(), received.end());
  const std::vector<Index> all = gather<Index>(host, sent);
  for (Index from = 0; from < size; ++from) {
    for (Index to = 0; to < size; ++to) {
      if (const Index given = all[2 * size * from + to], taken = all[2 * size * to + size + from]; given != taken) {
        throw Disagreement("rank ", from, " sends ", given, " elements to rank ", to, ", which expects ", taken);
      }
    }
  }
  return std::ranges::max(all);
}

void check_rank(const char* op, const char* name, int rank, int size) {
  if (rank < 0 || rank >= size) {
    throw ValueError(op, ": ", name, " is ", rank, ", expected 0 to ", size - 1);
  }
}

}  // namespace
}  // namespace comm

using namespace comm;

Venue::Venue(int size) : segment_(Membership::make_segment(size)) {}

const std::string& Venue::address() const { return segment_->address(); }

Communicator::Communicator(std::shared_ptr<Network> network, CommunicatorOptions options) {
  if (!network) {
    throw ValueError("Communicator: network is null");
  }
  check_rank("Communicator", "the network's rank", network->rank(), network->size());
  state_ = join(std::move(network), checked(std::move(options)));
}

Communicator::Communicator(const std::string& address, int rank, int size, CommunicatorOptions options) {
  if (!options.shared_memory) {
    throw ValueError("Communicator: shared_memory is false, but a venue has nothing else");
  }
  state_ = join(address, rank, size, checked(std::move(options)));
}

Communicator::Communicator(Communicator&&) noexcept = default;
Communicator& Communicator::operator=(Communicator&&) noexcept = default;
Communicator::~Communicator() = default;

int Communicator::rank() const { return state_->routes.rank(); }
int Communicator::size() const { return state_->routes.size(); }
bool Communicator::uses_shared_memory() const { return state_->routes.membership() != nullptr; }

void Communicator::all_reduce(const Context& ctx, const TensorView& x, const TensorView& out,
                              const CollectiveOptions& options) {
  const Settings settings(Operation::kAllReduce, ctx, x, options);
  const Index count = settings.signature.count;
  settings.check_output(ctx, "out", out, count);
  const Input input(ctx, x, out, 0);
  run(*state_, ctx, settings, [&](Collective& collective, const Route& route) {
    if (SwitchMemory* nvls = state_->routes.switch_for(route, settings.signature)) {
      nvls->all_reduce(ctx, settings.wire, input.data(), out.as<std::byte>(), count);
    } else {
      collective.all_reduce(input.data(), out.as<std::byte>(), count,
                            options.algorithm.value_or(choose_algorithm(*route.data, settings.wire, count)));
    }
  });
}

std::string Communicator::explain(const Context& ctx, const TensorView& x, const CollectiveOptions& options) {
  const Settings settings(Operation::kAllReduce, ctx, x, options);
  std::string text;
  communicate(*state_, ctx, settings.signature, [&](const Route& route) {
    std::string why_not;
    if (state_->routes.switch_for(route, settings.signature, &why_not) != nullptr) {
      text = "switch";
      return;
    }
    const Algorithm algorithm = options.algorithm.value_or(choose_algorithm(*route.data, settings.wire, x.count()));
    text.append(route.name).append(", ").append(name_of(algorithm)).append(why_not);
  });
  return text;
}

void Communicator::reduce_scatter(const Context& ctx, const TensorView& x, const TensorView& out,
                                  const CollectiveOptions& options) {
  const Settings settings(Operation::kReduceScatter, ctx, x, options);
  settings.check_output(ctx, "out", out, share_of("reduce_scatter", "x", x, size()));
  const Input input(ctx, x, out, rank() * out.nbytes());
  run(*state_, ctx, settings, [&](Collective& collective, const Route&) {
    collective.reduce_scatter(input.data(), out.as<std::byte>(), out.count());
  });
}

void Communicator::all_gather(const Context& ctx, const TensorView& x, const TensorView& out,
                              const CollectiveOptions& options) {
  const Settings settings(Operation::kAllGather, ctx, x, options);
  settings.check_output(ctx, "out", out, x.count() * size());
  const Input input(ctx, x, out, -rank() * x.nbytes());
  run(*state_, ctx, settings, [&](Collective& collective, const Route&) {
    collective.all_gather(input.data(), out.as<std::byte>(), x.count());
  });
}

void Communicator::all_to_all(const Context& ctx, const TensorView& x, std::span<const std::int64_t> counts,
                              const TensorView& out, std::span<const std::int64_t> out_counts,
                              const CollectiveOptions& options) {
  const Settings settings(Operation::kAllToAll, ctx, x, options);
  settings.check_output(ctx, "out", out, out.count());
  const std::vector<Index> sent = checked_counts("x", counts, x, size());
  const std::vector<Index> received = checked_counts("out", out_counts, out, size());
  const Input input(ctx, x, out, std::nullopt);
  run(*state_, ctx, settings, [&](Collective& collective, const Route& route) {
    if (route.host == nullptr && sent[rank()] != received[rank()]) {
      throw ShapeError("all_to_all: this rank sends itself ", sent[rank()], " elements, but expects ",
                       received[rank()]);
    }
    collective.all_to_all(input.data(), shards_of(sent), out.as<std::byte>(), shards_of(received),
                          route.host != nullptr ? compare_counts(*route.host, sent, received) : 0);
  });
}

void Communicator::broadcast(const Context& ctx, const TensorView& x, int root, const CollectiveOptions& options) {
  Settings settings(Operation::kBroadcast, ctx, x, options);
  settings.check_output(ctx, "x", x, x.count());
  check_rank("broadcast", "root", root, size());
  settings.signature.root = root;
  run(*state_, ctx, settings,
      [&](Collective& collective, const Route&) { collective.broadcast(x.as<std::byte>(), x.count(), root); });
}

void Communicator::barrier() {
  communicate(*state_, {}, {}, [&](const Route& route) {
    if (uses_shared_memory()) {  // on a network, comparing the calls was one
      Collective(route.ctx, *route.data, state_->round, {}, {}, 0).barrier();
    }
  });
}

Channel Communicator::channel(int peer, std::int64_t nbytes) {
  check_rank("channel", "peer", peer, size());
  if (peer == rank()) {
    throw ValueError("channel: peer is ", peer, ", expected a rank other than this one");
  }
  if (nbytes < 1 || nbytes > Pipe::kLongestWindow) {
    throw ValueError("channel: nbytes is ", nbytes, ", expected 1 to ", Pipe::kLongestWindow);
  }
  if (!uses_shared_memory()) {
    throw ValueError("channel: it needs shared memory, but ", state_->routes.why_not_shared());
  }
  return Channel(std::make_shared<Pipe>(state_->routes.membership(), peer, state_->channels[peer]++, nbytes));
}

}  // namespace nybble
