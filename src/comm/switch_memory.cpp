#include "comm/gpu_memory.h"
#include "cuda/driver.h"
#include "cuda/kernels/collective_arguments.h"
#include "cuda/queue.h"

namespace nybble::comm {
namespace {

using cuda::MemoryHandle;

constexpr Index kLeastBytes = 32 << 20;
constexpr Index kChunk = 16;
constexpr int kHandleType = cuda::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

std::byte* map(MemoryHandle memory, Index bytes, Index alignment, int device) {
  void* address = nullptr;
  const cuda::MemoryAccess access{{cuda::CU_MEM_LOCATION_TYPE_DEVICE, device},
                                  cuda::CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  NYBBLE_CU(cuMemAddressReserve, &address, bytes, alignment, nullptr, 0);
  NYBBLE_CU(cuMemMap, address, bytes, 0, memory, 0);
  NYBBLE_CU(cuMemSetAccess, address, bytes, &access, 1);
  return static_cast<std::byte*>(address);
}

void copy(const Context& ctx, const std::byte* from, std::byte* to, Index bytes) {
  const Wire raw{DType::kUInt8};
  backend::relay(ctx, {.count = bytes, .from = raw, .sources = {&from, 1}, .to = raw, .values = to});
}

}  // namespace

SwitchMemory::SwitchMemory(const Context& ctx, SharedMemory& host, PeerMemory& peers) : host_(host), peers_(peers) {
  why_not_connected_ = connect(ctx);
}

std::string SwitchMemory::connect(const Context& ctx) {
  const cuda::Queue queue(ctx);
  int device = 0;
  int descriptor = -1;
  std::size_t granularity = 0;
  MemoryHandle group = 0;
  MemoryHandle own = 0;
  const auto create = [&] {
    int supported = 0;
    NYBBLE_CU(cuDeviceGet, &device, ctx.device.index);
    NYBBLE_CU(cuDeviceGetAttribute, &supported, cuda::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, device);
    if (supported == 0) {
      throw DeviceError("the GPU does not support multicast");
    }
    cuda::MulticastProperties properties{static_cast<unsigned>(host_.size()), kLeastBytes, kHandleType, 0};
    NYBBLE_CU(cuMulticastGetGranularity, &granularity, &properties, cuda::CU_MULTICAST_GRANULARITY_MINIMUM);
    properties.bytes = bytes_ = round_up(kLeastBytes, static_cast<Index>(granularity));
    if (host_.rank() == 0) {
      NYBBLE_CU(cuMulticastCreate, &group, &properties);
      NYBBLE_CU(cuMemExportToShareableHandle, &descriptor, group, kHandleType, 0);
    }
  };
  const auto join = [&] {
    if (const int theirs = gather_one(host_, descriptor)[0]; host_.rank() != 0) {
      descriptor = borrow_descriptor(host_.membership()->process_of(0), theirs);
      NYBBLE_CU(cuMemImportFromShareableHandle, &group, std::bit_cast<void*>(std::intptr_t{descriptor}), kHandleType);
    }
    NYBBLE_CU(cuMulticastAddDevice, group, device);
  };
  const auto bind = [&] {
    const cuda::MemoryProperties properties{
        cuda::CU_MEM_ALLOCATION_TYPE_PINNED, kHandleType, {cuda::CU_MEM_LOCATION_TYPE_DEVICE, device}};
    NYBBLE_CU(cuMemCreate, &own, bytes_, &properties, 0);
    NYBBLE_CU(cuMulticastBindMem, group, 0, own, 0, bytes_, 0);
  };
  const auto map_both = [&] {
    own_ = map(own, bytes_, static_cast<Index>(granularity), device);
    multicast_ = map(group, bytes_, static_cast<Index>(granularity), device);
  };
  // Ranks meet between steps: binding would wait for ever for a GPU that failed to join.
  std::string failure;
  for (const auto& step : std::initializer_list<std::function<void()>>{create, join, bind, map_both}) {
    failure = failure.empty() ? attempt(host_, step) : failure;
  }
  if (descriptor >= 0) {
    close_descriptor(descriptor);
  }
  return failure;
}

std::string SwitchMemory::why_not(const Context& ctx, const Wire& wire) {
  if (!why_not_connected_.empty()) {
    return why_not_connected_;
  }
  const auto [trial, is_new] = trials_.try_emplace({wire.dtype, wire.format});
  if (is_new) {
    const std::string failure = attempt(host_, [&] { sum(ctx, wire, 0, 0); });
    trial->second = failure.empty() ? "" : "its instruction does not compile " + failure.substr(0, failure.find('\n'));
  }
  return trial->second;
}

void SwitchMemory::sum(const Context& ctx, const Wire& wire, Index first_chunk, Index chunks) const {
  const cuda::SwitchConfig config{static_cast<int>(wire.dtype),
                                  wire.format ? static_cast<int>(*wire.format) : cuda::kAbsent};
  cuda::Queue(ctx).launch_threads(config, std::max<Index>(chunks, 1),
                                  {multicast_ + first_chunk * kChunk, chunks, bytes_, host_.size()});
}

void SwitchMemory::all_reduce(const Context& ctx, const Wire& wire, const std::byte* x, std::byte* out, Index count) {
  for (Index done = 0, total = wire.bytes(count); done < total; done += bytes_) {
    const Index bytes = std::min(bytes_, total - done);
    const Index chunks = ceil_div(bytes, kChunk);
    const Index first = chunks * host_.rank() / host_.size();
    copy(ctx, x + done, own_, bytes);
    peers_.meet();
    sum(ctx, wire, first, chunks * (host_.rank() + 1) / host_.size() - first);
    peers_.meet();
    copy(ctx, own_, out + done, bytes);
  }
}

}  // namespace nybble::comm
