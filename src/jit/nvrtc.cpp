#include "jit/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <memory>

#include "jit/disk_cache.h"
#include "jit/shared_library.h"

namespace nybble::jit {
namespace {

// NOLINTBEGIN(readability-identifier-naming): these are NVRTC's names.
struct Nvrtc {
  int (*nvrtcVersion)(int* major, int* minor);
  int (*nvrtcGetNumSupportedArchs)(int* count);
  int (*nvrtcGetSupportedArchs)(int* capabilities);
  int (*nvrtcCreateProgram)(void** program, const char* source, const char* name, int header_count,
                            const char* const* headers, const char* const* header_names);
  int (*nvrtcDestroyProgram)(void** program);
  int (*nvrtcCompileProgram)(void* program, int option_count, const char* const* options);
  int (*nvrtcGetProgramLogSize)(void* program, std::size_t* size);
  int (*nvrtcGetProgramLog)(void* program, char* log);
  int (*nvrtcGetCUBINSize)(void* program, std::size_t* size);
  int (*nvrtcGetCUBIN)(void* program, char* cubin);
  int (*nvrtcGetPTXSize)(void* program, std::size_t* size);
  int (*nvrtcGetPTX)(void* program, char* ptx);
  const char* (*nvrtcGetErrorString)(int status);
  // NOLINTEND(readability-identifier-naming)

  NvrtcVersion version{};
  std::vector<int> capabilities;

  Nvrtc() {
    SharedLibrary library(
        SharedLibrary::versions_of("libnvrtc"),
        "install a CUDA build of PyTorch, the package nvidia-cuda-nvrtc, or the CUDA toolkit 12.6 or later");
#define NYBBLE_BIND(name) library.bind(name, #name)
    NYBBLE_BIND(nvrtcVersion);
    NYBBLE_BIND(nvrtcGetNumSupportedArchs);
    NYBBLE_BIND(nvrtcGetSupportedArchs);
    NYBBLE_BIND(nvrtcCreateProgram);
    NYBBLE_BIND(nvrtcDestroyProgram);
    NYBBLE_BIND(nvrtcCompileProgram);
    NYBBLE_BIND(nvrtcGetProgramLogSize);
    NYBBLE_BIND(nvrtcGetProgramLog);
    NYBBLE_BIND(nvrtcGetCUBINSize);
    NYBBLE_BIND(nvrtcGetCUBIN);
    NYBBLE_BIND(nvrtcGetPTXSize);
    NYBBLE_BIND(nvrtcGetPTX);
    NYBBLE_BIND(nvrtcGetErrorString);
#undef NYBBLE_BIND
    version.path = library.path();
    check(nvrtcVersion(&version.major, &version.minor));
    if (std::pair(version.major, version.minor) < std::pair(12, 6)) {
      throw DeviceError("NVRTC at ", version.path, " is ", version.major, ".", version.minor,
                        ": install 12.6 or later");
    }
    int count = 0;
    check(nvrtcGetNumSupportedArchs(&count));
    capabilities.resize(count);
    check(nvrtcGetSupportedArchs(capabilities.data()));

    // NVRTC opens this by name, and does not look beside itself. If it is not there, the system may still have it.
    const std::string builtins =
        "libnvrtc-builtins.so." + std::to_string(version.major) + "." + std::to_string(version.minor);
    dlopen(std::filesystem::path(version.path).replace_filename(builtins).c_str(), RTLD_NOW);
  }

  void check(int status) const {
    if (status != 0) {
      throw DeviceError("NVRTC failed: ", nvrtcGetErrorString(status));
    }
  }

  std::string read(void* program, decltype(nvrtcGetPTXSize) get_size, decltype(nvrtcGetPTX) get) const {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc library;
  return library;
}

// A driver loads a cubin from a newer compiler of its major version, but would refuse that compiler's PTX.
std::string architecture(int capability) {
  const std::vector<int>& known = nvrtc().capabilities;
  if (std::ranges::find(known, capability) != known.end()) {
    return "sm_" + std::to_string(capability) + (capability >= 90 ? "a" : "");
  }
  int newest_below = 0;
  for (const int other : known) {
    newest_below = other < capability ? std::max(newest_below, other) : newest_below;
  }
  return "compute_" + std::to_string(newest_below);
}

std::string run_compiler(const std::string& source, const std::vector<const char*>& options, bool to_ptx) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : kEmbeddedHeaders.headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  void* program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
                                   names.data()));
  const std::unique_ptr<void*, decltype(api.nvrtcDestroyProgram)> cleanup(&program, api.nvrtcDestroyProgram);
  if (const int status = api.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
      status != 0) {
    throw DeviceError("NVRTC failed: ", api.nvrtcGetErrorString(status), "\n",
                      api.read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).c_str(), source);
  }
  return to_ptx ? api.read(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX)
                : api.read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
}

}  // namespace

const NvrtcVersion& nvrtc_version() { return nvrtc().version; }

std::string compile(const std::string& source, int capability) {
  const std::string target = "--gpu-architecture=" + architecture(capability);
  const std::vector<const char*> options = {target.c_str(),    "--std=c++20",      "--fmad=false",   "--ftz=false",
                                            "--prec-div=true", "--prec-sqrt=true", "-default-device"};
  std::ostringstream key;
  const NvrtcVersion& version = nvrtc_version();
  key << "nybble " NYBBLE_VERSION " " << kEmbeddedHeaders.digest << "\nNVRTC " << version.major << "." << version.minor
      << " " << version.path << "\n";
  for (const char* option : options) {
    key << option << "\n";
  }
  key << source;
  if (std::optional<std::string> cached = load_cached(key.str())) {
    return *std::move(cached);
  }
  std::string image = run_compiler(source, options, target.find("compute_") != std::string::npos);
  store_cached(key.str(), image);
  return image;
}

}  // namespace nybble::jit
