#include "comm/gpu_memory.h"
#include "cuda/driver.h"
#include "cuda/kernels/collective_arguments.h"
#include "cuda/queue.h"

namespace nybble::comm {
namespace {

constexpr Index kFlagBytes = 4096;
constexpr Index kCapacity = 16 << 20;

}  // namespace

std::unique_ptr<PeerMemory> PeerMemory::connect(const Context& ctx, Transport& host, Seconds timeout,
                                                std::string& why_not) {
  if (host.size() > cuda::kListedRanks) {
    why_not = "there are more than " + std::to_string(cuda::kListedRanks) + " ranks";
    return nullptr;
  }
  auto peers = std::make_unique<PeerMemory>(ctx, host, timeout);
  cuda::IpcHandle handle{};
  why_not = attempt(host, [&] {
    const cuda::Queue queue(ctx);
    void* own = nullptr;
    NYBBLE_CU(cuMemAlloc, &own, kFlagBytes + 2 * kCapacity);
    NYBBLE_CU(cuMemsetD8Async, own, 0, kFlagBytes, ctx.stream);
    NYBBLE_CU(cuStreamSynchronize, ctx.stream);
    NYBBLE_CU(cuIpcGetMemHandle, &handle, own);
    NYBBLE_CU(cuEventCreate, &peers->last_call_, cuda::CU_EVENT_DISABLE_TIMING);
    peers->bases_[host.rank()] = static_cast<std::byte*>(own);
  });
  if (!why_not.empty()) {
    return nullptr;
  }
  const std::vector<cuda::IpcHandle> handles = gather_one(host, handle);
  why_not = attempt(host, [&] {
    const cuda::Queue queue(ctx);
    for (int peer = 0; peer < host.size(); ++peer) {
      if (void* base = nullptr; peer != host.rank()) {
        NYBBLE_CU(cuIpcOpenMemHandle, &base, handles[peer], cuda::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        peers->bases_[peer] = static_cast<std::byte*>(base);
      }
    }
  });
  return why_not.empty() ? std::move(peers) : nullptr;
}

PeerMemory::PeerMemory(const Context& ctx, const Transport& host, Seconds timeout)
    : SlotTransport(host.rank(), host.size()), ctx_(ctx), timeout_(timeout), bases_(host.size()) {}

Index PeerMemory::capacity() const { return kCapacity; }

std::byte* PeerMemory::slot(int rank, std::uint32_t round) const {
  return bases_[rank] + kFlagBytes + round % 2 * kCapacity;
}

void PeerMemory::begin(const Context& ctx, const Signature& call) {
  if (ctx.device != ctx_.device) {
    throw DeviceError(operation_name(call.operation), ": x is on ", ctx.device, ", expected ", ctx_.device,
                      " as in this communicator's earlier calls");
  }
  if (ctx.stream != ctx_.stream) {
    const cuda::Queue queue(ctx);
    NYBBLE_CU(cuStreamWaitEvent, ctx.stream, last_call_, 0);
  }
  ctx_ = ctx;
}

void PeerMemory::end() noexcept {
  try {
    const cuda::Queue queue(ctx_);
    NYBBLE_CU(cuEventRecord, last_call_, ctx_.stream);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the context is lost, and its next use says so
  }
}

void PeerMemory::meet() {
  cuda::MeetConfig::Arguments arguments{.nanoseconds = static_cast<cuda::u64>(timeout_.count() * 1e9),
                                        .count = ++meetings_,
                                        .rank = rank(),
                                        .ranks = size()};
  std::ranges::transform(bases_, arguments.flags, [](std::byte* base) { return std::bit_cast<cuda::u32*>(base); });
  cuda::Queue(ctx_).launch(cuda::MeetConfig{}, 1, arguments);
}

}  // namespace nybble::comm
