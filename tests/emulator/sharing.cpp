// An allocation is a file in memory, and its handle the descriptor. A multicast object is a file that lists
// allocations. Mapping one lays them side by side, where the model of the switch in the kernel looks for them.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "emulator.h"

namespace {

using Handle = unsigned long long;

constexpr int kInvalidValue = 1;
constexpr int kPeerAccessUnsupported = 217;
constexpr int kMostDevices = 16;
constexpr std::size_t kGranularity = 2 << 20;

struct File {
  int process;
  int descriptor;
};

struct IpcHandle {
  File file;
  std::array<char, 64 - sizeof(File)> unused;
};

struct Multicast {
  unsigned devices;
  std::atomic<unsigned> added;
  std::atomic<unsigned> bound;
  std::array<File, kMostDevices> files;
};

std::map<void*, int> exportable;

int make_file(std::size_t bytes) {
  const int descriptor = memfd_create("emulated", MFD_CLOEXEC);
  return ftruncate(descriptor, static_cast<off_t>(bytes)) == 0 ? descriptor : -1;
}

std::size_t size_of(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return status.st_size;
}

void* map(int descriptor, void* at = nullptr) {
  return mmap(at, size_of(descriptor), PROT_READ | PROT_WRITE, MAP_SHARED | (at != nullptr ? MAP_FIXED : 0), descriptor,
              0);
}

void* map(File file, void* at = nullptr) {
  const std::string path = "/proc/" + std::to_string(file.process) + "/fd/" + std::to_string(file.descriptor);
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* data = map(descriptor, at);
  close(descriptor);
  return data;
}

Multicast& multicast(Handle handle) { return *static_cast<Multicast*>(map(static_cast<int>(handle))); }

int status_of(bool succeeded) { return succeeded && current_capability() != 0 ? 0 : kInvalidValue; }

int map_handle(void* reserved, std::size_t bytes, std::size_t /*offset*/, Handle handle, Handle /*flags*/) {
  auto* at = static_cast<char*>(flipped(reserved));
  if (size_of(static_cast<int>(handle)) != sizeof(Multicast)) {
    return status_of(map(static_cast<int>(handle), at) == at);
  }
  const Multicast& group = multicast(handle);
  for (unsigned i = 0; i < group.bound; ++i) {
    map(group.files.at(i), at + i * bytes);
  }
  return status_of(group.bound == group.devices);
}

int bind(Handle handle, std::size_t /*group_offset*/, Handle memory, std::size_t /*offset*/, std::size_t bytes,
         Handle /*flags*/) {
  Multicast& group = multicast(handle);
  group.files.at(group.bound++) = {getpid(), static_cast<int>(memory)};
  return status_of(group.added == group.devices && bytes % kGranularity == 0);
}

}  // namespace

void* allocate_shareable(std::size_t bytes) {
  const int descriptor = make_file(bytes);
  void* data = flipped(std::memset(map(descriptor), 0xFF, bytes));
  exportable[data] = descriptor;
  return data;
}

const Functions& sharing_functions() {
  static const Functions table = {
      {"cuIpcGetMemHandle", address([](IpcHandle* handle, void* data) {
         handle->file = {getpid(), exportable.at(data)};
         return status_of(true);
       })},
      {"cuIpcOpenMemHandle", address([](void** data, IpcHandle handle, unsigned) {
         if (counter("refuses peers") != 0) {
           return kPeerAccessUnsupported;
         }
         *data = flipped(map(handle.file));
         return status_of(handle.file.process != getpid() && flipped(*data) != MAP_FAILED);
       })},
      {"cuMemCreate", address([](Handle* memory, std::size_t bytes, const void*, Handle) {
         *memory = make_file(bytes);
         return status_of(bytes % kGranularity == 0);
       })},
      {"cuMemAddressReserve", address([](void** at, std::size_t bytes, std::size_t, void*, Handle) {
         *at = flipped(mmap(nullptr, kMostDevices * bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
         return status_of(flipped(*at) != MAP_FAILED);
       })},
      {"cuMemMap", address(map_handle)},
      {"cuMemSetAccess", address([](void*, std::size_t, const void*, std::size_t) { return status_of(true); })},
      {"cuMemExportToShareableHandle", address([](int* descriptor, Handle memory, int, Handle) {
         return status_of((*descriptor = dup(static_cast<int>(memory))) >= 0);
       })},
      {"cuMemImportFromShareableHandle", address([](Handle* memory, std::intptr_t descriptor, int) {
         *memory = dup(static_cast<int>(descriptor));
         return status_of(size_of(static_cast<int>(*memory)) == sizeof(Multicast));
       })},
      {"cuMulticastGetGranularity", address([](std::size_t* granularity, const void*, int) {
         *granularity = kGranularity;
         return 0;
       })},
      {"cuMulticastCreate", address([](Handle* group, const unsigned* devices) {
         *group = make_file(sizeof(Multicast));
         multicast(*group).devices = *devices;
         return status_of(*devices > 1);
       })},
      {"cuMulticastAddDevice", address([](Handle group, int) { return status_of(++multicast(group).added > 0); })},
      {"cuMulticastBindMem", address(bind)},
  };
  return table;
}
