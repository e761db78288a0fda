// The CUDA driver. Work runs at once, also while a test says that a graph is being captured.
#include <array>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <vector>

#include "emulator.h"

namespace {

constexpr int kInvalidValue = 1;
constexpr int kInvalidContext = 201;
constexpr int kNotFound = 500;
constexpr int kLaunchFailed = 719;
constexpr int kNotWhileCapturing = 900;
constexpr int kMultiprocessors = 4;

std::array capabilities = {80, 89, 90, 100, 120};  // a context is the address of its device's entry
thread_local std::vector<int*> contexts;

struct Function {
  EmulatedKernel* entry;
  int warp;
  int argument_bytes;
  int* context;
  unsigned shared_limit = 48 << 10;
};

int* current_context() { return contexts.empty() ? nullptr : contexts.back(); }

/// For calls that need a context and take a stream.
template <class Work>
int on_stream(const char* kind, void* stream, Work work) {
  if (current_context() == nullptr) {
    return kInvalidContext;
  }
  ++counter(kind);
  note_stream(stream);
  work();
  return 0;
}

/// The same for those that a capture forbids.
template <class Work>
int uncaptured(const char* kind, void* stream, Work work) {
  return counter("capturing") != 0 ? kNotWhileCapturing : on_stream(kind, stream, work);
}

template <bool kToDevice, bool kFromDevice>
int copy(void* to, const void* from, std::size_t bytes, void* stream) {
  if (bytes != 0 && (is_on_device(to) != kToDevice || is_on_device(from) != kFromDevice)) {
    return kInvalidValue;
  }
  return on_stream("copies", stream,
                   [&] { std::memcpy(kToDevice ? flipped(to) : to, kFromDevice ? flipped(from) : from, bytes); });
}

int allocate(void** data, std::size_t bytes, void* stream) {
  return on_stream("allocations", stream, [&] {
    *data = flipped(std::memset(std::aligned_alloc(256, (bytes + 255) / 256 * 256), 0xFF, bytes));
  });
}

int get_function(void** function, void* module, const char* name) {
  const auto constant = [&](const char* symbol) { return *static_cast<const int*>(dlsym(module, symbol)); };
  auto* entry = reinterpret_cast<EmulatedKernel*>(dlsym(module, name));
  if (entry == nullptr || constant("kArgumentBytes") > 32764) {
    return kNotFound;
  }
  *function = new Function{entry, constant("kEmulatedWarp"), constant("kArgumentBytes"), current_context()};
  return 0;
}

int launch(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
           unsigned block_z, unsigned shared_bytes, void* stream, void** arguments, void** /*extra*/) {
  if (function->context != current_context()) {
    return kInvalidContext;
  }
  if (blocks == 0 || grid_y * grid_z * block_y * block_z != 1 || shared_bytes > function->shared_limit) {
    return kInvalidValue;
  }
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  ++counter("launches");
  note_stream(stream);
  const DeviceArgument argument(arguments[0], function->argument_bytes);
  return run_grid(function->entry, argument.data(), blocks, static_cast<int>(threads), function->warp, shared_bytes)
             ? 0
             : kLaunchFailed;
}

template <class T>
int give(T* out, T value) {
  *out = value;
  return 0;
}

int get_attribute(int* value, int attribute, int device) {
  const int capability = capabilities.at(device);
  switch (attribute) {
    case 16:
      return give(value, kMultiprocessors);
    case 75:
      return give(value, capability / 10);
    case 76:
      return give(value, capability % 10);
    case 132:  // multicast
      return give<int>(value, capability == 90 || capability == 100);
    default:
      return kInvalidValue;
  }
}

const Functions& functions() {
  static const Functions table = {
      {"cuInit", address([](unsigned) { return 0; })},
      {"cuDriverGetVersion", address([](int* version) {
         const std::string chosen = setting("EMULATED_DRIVER_VERSION");
         return give(version, chosen.empty() ? 99000 : std::stoi(chosen));
       })},
      {"cuGetErrorString",
       address([](int, const char** text) { return give<const char*>(text, "refused by the emulator"); })},
      {"cuDeviceGetCount", address([](int* count) { return give<int>(count, capabilities.size()); })},
      {"cuDeviceGet", address([](int* device, int ordinal) { return give(device, ordinal); })},
      {"cuDeviceGetName",
       address([](char* name, int length, int) { return std::snprintf(name, length, "Emulated") < 0 ? 1 : 0; })},
      {"cuDeviceGetAttribute", address(get_attribute)},
      {"cuDevicePrimaryCtxRetain",
       address([](int** context, int device) { return give(context, &capabilities.at(device)); })},
      {"cuCtxPushCurrent", address([](int* context) {
         contexts.push_back(context);
         return 0;
       })},
      {"cuCtxPopCurrent", address([](int** context) {
         *context = contexts.back();
         contexts.pop_back();
         return 0;
       })},
      {"cuModuleLoadData", address([](void** module, const char* path) {
         ++counter("modules");
         *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
         return *module != nullptr ? 0 : kInvalidValue;
       })},
      {"cuModuleGetFunction", address(get_function)},
      {"cuFuncSetAttribute", address([](Function* function, int /*attribute*/, int bytes) {
         return bytes > 99 << 10 ? kInvalidValue
                                 : give<unsigned>(&function->shared_limit, bytes);  // the limit of sm_89
       })},
      {"cuLaunchKernel", address(launch)},
      {"cuMemAlloc", address([](void** data, std::size_t bytes) {
         return uncaptured("allocations", std::bit_cast<void*>(counter("stream")),
                           [&] { *data = allocate_shareable(bytes); });
       })},
      {"cuMemAllocAsync", address(allocate)},
      {"cuMemFreeAsync",
       address([](void* data, void* stream) { return on_stream("frees", stream, [&] { std::free(flipped(data)); }); })},
      {"cuMemsetD8Async", address([](void* data, unsigned char value, std::size_t bytes, void* stream) {
         return on_stream("memsets", stream, [&] { std::memset(flipped(data), value, bytes); });
       })},
      {"cuMemcpyHtoDAsync", address(copy<true, false>)},
      {"cuMemcpyDtoHAsync", address(copy<false, true>)},
      {"cuMemcpyDtoDAsync", address(copy<true, true>)},
      {"cuPointerGetAttribute", address([](int* device, int attribute, const void* data) {
         return attribute == 9 && is_on_device(data) ? give(device, static_cast<int>(counter("device of pointers")))
                                                     : kInvalidValue;
       })},
      {"cuEventCreate", address([](void** event, unsigned) { return give<void*>(event, &capabilities); })},
      {"cuEventRecord", address([](void*, void* stream) { return on_stream("records", stream, [] {}); })},
      {"cuStreamWaitEvent",
       address([](void* stream, void*, unsigned) { return on_stream("event waits", stream, [] {}); })},
      {"cuStreamSynchronize", address([](void* stream) { return uncaptured("waits", stream, [] {}); })},
      {"cuStreamIsCapturing", address([](void*, int* status) { return give<int>(status, counter("capturing") != 0); })},
  };
  return table;
}

}  // namespace

int current_capability() { return contexts.empty() ? 0 : *contexts.back(); }

long long& counter(const std::string& name) {
  static std::map<std::string, long long> counters;
  return counters[name];
}

void note_stream(void* stream) {
  counter("on other streams") += std::bit_cast<long long>(stream) != counter("stream") ? 1 : 0;
}

EXPORT long long* emulator_counter(const char* name) {
  counter("open contexts") = std::ssize(contexts);
  return &counter(name);
}

// NOLINTNEXTLINE(readability-identifier-naming)
EXPORT int cuGetProcAddress_v2(const char* name, void** function, int /*version*/, std::uint64_t /*flags*/,
                               int* /*status*/) {
  for (const auto* table : {&functions(), &sharing_functions(), &library_functions()}) {
    if (const auto found = table->find(name); found != table->end()) {
      return give(function, found->second);
    }
  }
  return kNotFound;
}
