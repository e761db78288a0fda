// NVRTC. The real one must accept each kernel; the "cubin" that nybble then gets is the path of a build for the host.
// A user's program keeps its real cubin and PTX: see recipe.h.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <span>
#include <vector>

#include "emulator.h"
#include "recipe.h"

// NOLINTBEGIN(readability-identifier-naming): these are NVRTC's names.
#define REAL(name) real<decltype(name)>("EMULATED_NVRTC", #name)

namespace {

constexpr int kCompilationFailed = 6;

struct Program {
  void* real = nullptr;
  std::string source;
  std::string headers;
  std::vector<std::string> names;
  std::string image;

  [[nodiscard]] bool is_a_users() const { return source.starts_with("#include \"nybble/kernel/prelude.h\""); }
};

/// The real cubin, and after it the recipe for building the same kernels for the host.
std::string image_with_recipe(const Program& program, std::span<const char* const> options) {
  std::size_t size = 0;
  real<int(void*, std::size_t*)>("EMULATED_NVRTC", "nvrtcGetCUBINSize")(program.real, &size);
  std::string image(size, '\0');
  if (size == 0) {
    return image;
  }
  real<int(void*, char*)>("EMULATED_NVRTC", "nvrtcGetCUBIN")(program.real, image.data());
  std::string recipe = step(Step::kSource, program.source);
  for (const std::string_view option : options) {
    const bool is_toolkit =
        option.ends_with("cccl") ||
        std::filesystem::exists(std::string(option.substr(option.find('=') + 1)) + "/cooperative_groups.h");
    if (option.starts_with("--include-path=") && !is_toolkit) {
      recipe += step(Step::kFolder, option.substr(option.find('=') + 1));
    } else if (option.starts_with("-D")) {
      recipe += step(Step::kDefine, option.substr(2));
    }
  }
  for (std::size_t i = 0; i < program.names.size(); i += 2) {  // each kernel is followed by its signature
    const char* symbol = nullptr;
    real<int(void*, const char*, const char**)>("EMULATED_NVRTC", "nvrtcGetLoweredName")(
        program.real, program.names[i].c_str(), &symbol);
    recipe += step(Step::kKernel, std::string(symbol).append("=").append(program.names[i], 1));
  }
  return with_recipe(image, recipe);
}

bool run(std::vector<std::string> words) {
  std::vector<char*> arguments(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) {
    arguments[i] = words[i].data();
  }
  pid_t child = 0;
  int status = 1;
  return posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments.data(), environ) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

/// Builds are kept, and shared by all chips. Their sources stay beside them, for the test that compiles them for AMD.
bool compile_for_host(Program& program) {
  const std::string warp = setting("EMULATED_WARP").empty() ? "32" : setting("EMULATED_WARP");
  // A GPU and a CPU give different results for these, so a kernel must do none.
  const std::string sanitizers =
      "alignment,shift-exponent,float-cast-overflow,integer-divide-by-zero" + setting("EMULATED_SANITIZERS");
  const std::string folder =
      KERNEL_DIR "/" + std::to_string(std::hash<std::string>()(program.headers + warp + sanitizers + __TIME__));
  const std::string stem = folder + "/" + std::to_string(std::hash<std::string>()(program.source));
  const std::string library = stem + ".so";
  program.image = library + '\0';
  if (std::filesystem::exists(library)) {
    return true;
  }
  std::filesystem::create_directories(folder);
  const std::string own = stem + "." + std::to_string(getpid());
  std::ofstream(own + ".cu") << program.source;
  const std::string root = SOURCE_DIR;
  const bool built = run({HOST_COMPILER,
                          "-x",
                          "c++",
                          "-std=c++20",
                          "-O1",
                          "-shared",
                          "-fPIC",
                          "-nostdlib",
                          "-fvisibility=hidden",
                          "-ffp-contract=off",
                          "-fno-strict-aliasing",
                          "-fsanitize=" + sanitizers,
                          "-fsanitize-undefined-trap-on-error",
                          "-DEMULATED_WARP=" + warp,
                          "-include",
                          root + "/tests/emulator/harness.h",
                          "-I" + root + "/include",
                          "-I" + root + "/src",
                          own + ".cu",
                          "-o",
                          own + ".so"});
  if (built) {
    std::filesystem::rename(own + ".cu", stem + ".cu");
    std::filesystem::rename(own + ".so", library);
  }
  return built;
}

}  // namespace

EXPORT int nvrtcVersion(int* major, int* minor) {
  const int status = REAL(nvrtcVersion)(major, minor);
  const std::string builtins = "libnvrtc-builtins.so." + std::to_string(*major) + "." + std::to_string(*minor);
  dlopen(std::filesystem::path(setting("EMULATED_NVRTC")).replace_filename(builtins).c_str(), RTLD_NOW);
  return status;
}

EXPORT int nvrtcGetNumSupportedArchs(int* count) { return REAL(nvrtcGetNumSupportedArchs)(count); }
EXPORT int nvrtcGetSupportedArchs(int* all) { return REAL(nvrtcGetSupportedArchs)(all); }
EXPORT const char* nvrtcGetErrorString(int status) { return REAL(nvrtcGetErrorString)(status); }

EXPORT int nvrtcCreateProgram(void** handle, const char* source, const char* name, int count,
                              const char* const* headers, const char* const* names) {
  auto* program = new Program{.source = source};
  for (int i = 0; i < count; ++i) {
    program->headers += headers[i];
  }
  *handle = program;
  return REAL(nvrtcCreateProgram)(&program->real, source, name, count, headers, names);
}

EXPORT int nvrtcDestroyProgram(void** handle) {
  auto* program = static_cast<Program*>(*handle);
  const int status = REAL(nvrtcDestroyProgram)(&program->real);
  delete program;
  return status;
}

EXPORT int nvrtcGetProgramLogSize(void* handle, std::size_t* size) {
  return REAL(nvrtcGetProgramLogSize)(static_cast<Program*>(handle)->real, size);
}

EXPORT int nvrtcGetProgramLog(void* handle, char* log) {
  return REAL(nvrtcGetProgramLog)(static_cast<Program*>(handle)->real, log);
}

EXPORT int nvrtcGetCUBINSize(void* handle, std::size_t* size) {
  *size = static_cast<Program*>(handle)->image.size();
  return 0;
}

EXPORT int nvrtcGetCUBIN(void* handle, char* cubin) {
  std::ranges::copy(static_cast<Program*>(handle)->image, cubin);
  return 0;
}

EXPORT int nvrtcGetLTOIRSize(void* handle, std::size_t* size) {
  return REAL(nvrtcGetLTOIRSize)(static_cast<Program*>(handle)->real, size);
}

EXPORT int nvrtcGetLTOIR(void* handle, char* code) {
  return REAL(nvrtcGetLTOIR)(static_cast<Program*>(handle)->real, code);
}

EXPORT int nvrtcAddNameExpression(void* handle, const char* expression) {
  static_cast<Program*>(handle)->names.emplace_back(expression);
  return REAL(nvrtcAddNameExpression)(static_cast<Program*>(handle)->real, expression);
}

EXPORT int nvrtcGetLoweredName(void* handle, const char* expression, const char** name) {
  return REAL(nvrtcGetLoweredName)(static_cast<Program*>(handle)->real, expression, name);
}

EXPORT int nvrtcGetPTXSize(void* handle, std::size_t* size) {
  const auto& program = *static_cast<Program*>(handle);
  return program.is_a_users() ? REAL(nvrtcGetPTXSize)(program.real, size) : nvrtcGetCUBINSize(handle, size);
}

EXPORT int nvrtcGetPTX(void* handle, char* ptx) {
  const auto& program = *static_cast<Program*>(handle);
  return program.is_a_users() ? REAL(nvrtcGetPTX)(program.real, ptx) : nvrtcGetCUBIN(handle, ptx);
}

EXPORT int nvrtcCompileProgram(void* handle, int count, const char* const* options) {
  auto& program = *static_cast<Program*>(handle);
  ++counter("compilations");
  if (const int status = REAL(nvrtcCompileProgram)(program.real, count, options); status != 0) {
    return status;
  }
  std::size_t cubin_bytes = 0;
  REAL(nvrtcGetCUBINSize)(program.real, &cubin_bytes);
  counter("cubins") += cubin_bytes != 0 ? 1 : 0;
  if (program.is_a_users()) {
    program.image = image_with_recipe(program, std::span(options, count));
    return 0;
  }
  return compile_for_host(program) ? 0 : kCompilationFailed;
}
// NOLINTEND(readability-identifier-naming)
