#include "comm/routes.h"

#include <utility>

#include "cuda/queue.h"

namespace nybble::comm {
namespace {

constexpr Signature kJoining{.operation = Operation::kJoin};

std::unique_ptr<SharedMemory> enter(const std::string& address, int rank, int size,
                                    const CommunicatorOptions& options) {
  return std::make_unique<SharedMemory>(std::make_shared<Membership>(Segment::open(address), rank, size, options));
}

/// Meets every rank, and checks that they want the same routes.
void compare_options(Transport& host, const CommunicatorOptions& options) {
  host.begin({}, kJoining);
  const std::vector<int> all = gather_one(host, 2 * static_cast<int>(options.gpu_route) + int{options.shared_memory});
  if (const auto odd = std::ranges::find_if(all, [&](int other) { return other != all[0]; }); odd != all.end()) {
    throw Disagreement("rank ", odd - all.begin(), " has another shared_memory or gpu_route than rank 0");
  }
}

}  // namespace

Routes::Routes(std::shared_ptr<Network> network, const CommunicatorOptions& options)
    : options_(options),
      network_(std::make_unique<NetworkTransport>(std::move(network), options.timeout)),
      host_(network_.get()) {
  compare_options(*network_, options);
  if (options.shared_memory) {
    try_shared_memory();
  }
  network_->end();
}

Routes::Routes(const std::string& address, int rank, int size, const CommunicatorOptions& options)
    : options_(options), shared_(enter(address, rank, size, options)), host_(shared_.get()) {
  compare_options(*shared_, options);
}

void Routes::try_shared_memory() {
  std::shared_ptr<Segment> segment;
  why_not_shared_ = attempt(*network_, [&] { segment = rank() == 0 ? Membership::make_segment(size()) : nullptr; });
  if (why_not_shared_.empty()) {
    const std::string address = gather_one(*network_, segment ? Text(segment->address()) : Text())[0].str();
    why_not_shared_ = attempt(*network_, [&] { segment = Segment::open(address); });
  }
  if (why_not_shared_.empty()) {  // only now, as slots for the ranks of many hosts would be large
    why_not_shared_ = attempt(*network_, [&] { shared_ = enter(segment->address(), rank(), size(), options_); });
  }
  if (why_not_shared_.empty()) {
    host_ = shared_.get();
  } else {
    shared_.reset();
  }
}

Route Routes::begin(const Context& ctx, const Signature& call) {
  if (ctx.device.type != Device::Type::kCpu) {
    return begin_on_gpu(ctx, call);
  }
  Route route{shared_ ? "shared memory" : "network", ctx, host_, host_};
  if (shared_ && ctx.threads == 0) {  // a piece is too short to share out, and the other cores belong to other ranks
    route.ctx.threads = 1;
  }
  current_ = host_;
  host_->begin(route.ctx, call);
  return route;
}

Route Routes::begin_on_gpu(const Context& ctx, const Signature& call) {
  const bool wants_peers = options_.gpu_route != GpuRoute::kNetwork;
  if (wants_peers && shared_) {
    cuda::Queue(ctx).refuse_capture("a collective whose gpu_route is 'peer' or 'switch'");  // the hosts count meetings
    // Hosts meet first, so a GPU only ever waits for work that is sure to be queued.
    shared_->begin({}, call);
    gather_bytes(*shared_, {});
    if (!peers_ && why_not_peers_.empty()) {
      peers_ = PeerMemory::connect(ctx, *shared_, options_.timeout, why_not_peers_);
    }
  } else if (wants_peers) {
    why_not_peers_ = why_not_shared_;
  }
  if (!peers_ && !network_) {
    throw ValueError(operation_name(call.operation), ": x is on ", ctx.device, ", but there is no network, and ",
                     wants_peers ? why_not_peers_ : "gpu_route is 'network'");
  }
  const Route route =
      peers_ ? Route{"peer", ctx, peers_.get(), shared_.get()} : Route{"network", ctx, network_.get(), nullptr};
  route.data->begin(ctx, call);
  current_ = route.data;
  return route;
}

void Routes::end() noexcept {
  if (current_ != nullptr) {
    std::exchange(current_, nullptr)->end();
  }
}

void Routes::give_up() const {
  if (shared_) {
    shared_->membership()->give_up();
  }
}

SwitchMemory* Routes::switch_for(const Route& route, const Signature& call, std::string* why_not) {
  if (route.ctx.device.type == Device::Type::kCpu || options_.gpu_route == GpuRoute::kNetwork) {
    return nullptr;
  }
  std::string reason;
  if (!peers_) {
    reason = "; not peer: " + why_not_peers_;
  } else if (options_.gpu_route == GpuRoute::kSwitch) {
    reason = why_not_switch(route, call);
    if (reason.empty()) {
      return switch_.get();
    }
    reason = std::string("; not switch: ").append(reason);
  }
  if (why_not != nullptr) {
    *why_not = reason;
  }
  return nullptr;
}

std::string Routes::why_not_switch(const Route& route, const Signature& call) {
  const Wire wire{call.dtype, call.format != 0 ? std::optional(static_cast<Format>(call.format - 1)) : std::nullopt};
  if (call.scheme != 0) {
    return "it cannot apply a scheme's scales";
  }
  if (call.op != ReduceOp::kSum || call.algorithm != 0) {
    return "it takes only op 'sum', and no algorithm";
  }
  if (wire.format > Format::kE5M2) {
    return "it knows no FP8 but e4m3 and e5m2";
  }
  if (wire.format.has_value() != (call.accumulate == DType::kFloat16)) {
    return "it accumulates FP8 in float16, and all else in float32";
  }
  if (!switch_) {
    switch_ = std::make_unique<SwitchMemory>(route.ctx, *shared_, *peers_);
  }
  return switch_->why_not(route.ctx, wire);
}

}  // namespace nybble::comm
