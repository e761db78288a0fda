#include "jit/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <memory>

#include "jit/shared_library.h"
#include "jit/system.h"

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
  int (*nvrtcGetLTOIRSize)(void* program, std::size_t* size);
  int (*nvrtcGetLTOIR)(void* program, char* code);
  int (*nvrtcAddNameExpression)(void* program, const char* expression);
  int (*nvrtcGetLoweredName)(void* program, const char* expression, const char** name);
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
    NYBBLE_BIND(nvrtcGetLTOIRSize);
    NYBBLE_BIND(nvrtcGetLTOIR);
    NYBBLE_BIND(nvrtcAddNameExpression);
    NYBBLE_BIND(nvrtcGetLoweredName);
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
    if (size != 0) {
      check(get(program, bytes.data()));
    }
    return bytes;
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc library;
  return library;
}

std::vector<std::string> options_of(const Program& program, const GpuTarget& target) {
  std::vector<std::string> options = {"--gpu-architecture=" + target.architecture,
                                      "--std=c++20",
                                      "--fmad=false",
                                      "--ftz=false",
                                      "--prec-div=true",
                                      "--prec-sqrt=true",
                                      "-default-device"};
  if (program.debug || program.lineinfo) {
    options.emplace_back(program.debug ? "--device-debug" : "--generate-line-info");
  }
  if (target.linkage != Linkage::kWhole) {
    options.emplace_back(target.linkage == Linkage::kLto ? "-dlto" : "--relocatable-device-code=true");
  }
  for (const auto* folders : {&program.include_dirs, &target.toolkit_dirs}) {
    for (const std::string& folder : *folders) {
      options.push_back("--include-path=" + folder);
    }
  }
  options.insert(options.end(), program.flags.begin(), program.flags.end());
  return options;
}

void* create(const Program& program) {
  std::string source;
  for (const std::string& prelude : program.preludes) {
    source += "#include \"" + prelude + "\"\n";
  }
  source += line_directive(1, program.path.empty() ? "kernel.cu" : program.path) + program.source;
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : kEmbeddedHeaders.headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  for (const NamedText& header : program.headers) {
    names.push_back(header.name.c_str());
    texts.push_back(header.text.c_str());
  }
  // NVRTC looks for includes beside this name, which must not be in the working directory: the cache would not know.
  constexpr const char* kName = "/nybble/kernel.cu";
  void* handle = nullptr;
  nvrtc().check(nvrtc().nvrtcCreateProgram(&handle, source.c_str(), kName, static_cast<int>(names.size()), texts.data(),
                                           names.data()));
  return handle;
}

/// NVRTC copies paths into the line table of its PTX without escaping quotes, so such a folder goes by another name.
void rename_quoted(std::vector<std::string>& folders, std::deque<ScratchFolder>& links) {
  for (std::string& folder : folders) {
    if (folder.find('"') != std::string::npos) {
      const std::filesystem::path link = links.emplace_back().path() / "include";
      std::filesystem::create_directory_symlink(folder, link);
      folder = link;
    }
  }
}

/// The image, the PTX, the log, and then the symbols.
std::vector<std::string> run_compiler(Program program, const GpuTarget& target) {
  const Nvrtc& api = nvrtc();
  std::deque<ScratchFolder> links;
  if (program.debug || program.lineinfo) {
    rename_quoted(program.include_dirs, links);
  }
  void* handle = create(program);
  const std::unique_ptr<void*, decltype(api.nvrtcDestroyProgram)> cleanup(&handle, api.nvrtcDestroyProgram);
  for (const std::string& name : target.names) {
    api.check(api.nvrtcAddNameExpression(handle, name.c_str()));
  }
  const std::vector<std::string> options = options_of(program, target);
  const int status = api.nvrtcCompileProgram(handle, static_cast<int>(options.size()), c_strings(options).data());
  const auto text = [&](auto size, auto get) {
    return std::string(api.read(handle, size, get).c_str());
  };  // NOLINT(*-cstr)
  const std::string log = text(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
  if (status != 0) {
    throw CompileError("cannot compile for ", target.architecture, " (", api.nvrtcGetErrorString(status), "):\n", log);
  }
  const bool is_virtual = target.architecture.starts_with("compute_");
  const bool is_lto = target.linkage == Linkage::kLto;
  std::vector<std::string> fields = {is_lto       ? api.read(handle, api.nvrtcGetLTOIRSize, api.nvrtcGetLTOIR)
                                     : is_virtual ? api.read(handle, api.nvrtcGetPTXSize, api.nvrtcGetPTX)
                                                  : api.read(handle, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                                     target.keep_ptx && !is_lto ? text(api.nvrtcGetPTXSize, api.nvrtcGetPTX) : "", log};
  for (const std::string& name : target.names) {
    const char* symbol = nullptr;
    api.check(api.nvrtcGetLoweredName(handle, name.c_str(), &symbol));
    fields.emplace_back(symbol);
  }
  return fields;
}

std::optional<std::string> key_of(const Program& program, const GpuTarget& target) {
  const std::optional<std::string> inputs = fingerprint(program);
  if (!inputs) {
    return std::nullopt;
  }
  const NvrtcVersion& version = nvrtc_version();
  std::ostringstream key;
  key << *inputs << "NVRTC " << version.major << "." << version.minor << " " << stamp_of(version.path) << " "
      << target.keep_ptx << "\n";
  for (const std::string& folder : target.toolkit_dirs) {  // an installer that replaces headers changes their folder
    key << stamp_of(folder) << "\n";
  }
  for (const std::vector<std::string>& words : {options_of(program, target), target.names}) {
    for (const std::string& word : words) {
      key << word << "\n";
    }
  }
  return key.str();
}

}  // namespace

const NvrtcVersion& nvrtc_version() { return nvrtc().version; }

// A driver loads a cubin from a newer compiler of its major version, but would refuse that compiler's PTX.
std::string architecture_of(int capability) {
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

GpuCode compile_for_gpu(const Program& program, const GpuTarget& target) {
  std::vector<std::string> fields =
      cached([&] { return key_of(program, target); }, [&] { return run_compiler(program, target); });
  return {
      std::move(fields.at(0)), std::move(fields.at(1)), std::move(fields.at(2)), {fields.begin() + 3, fields.end()}};
}

}  // namespace nybble::jit
