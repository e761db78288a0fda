#include "jit/host_compiler.h"

#include <dlfcn.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>

#include "jit/system.h"
#include "nybble/cpu.h"

namespace nybble::jit {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr const char* kLibraryName = "kernel.so";

void append(Words& words, const Words& more) { words.insert(words.end(), more.begin(), more.end()); }

std::optional<std::string> find_program(const std::string& name) {
  const bool is_path = name.find('/') != std::string::npos;
  for (const std::string& folder : is_path ? Words{"."} : split(setting("PATH"), ':')) {
    std::error_code error;
    if (std::string path = fs::path(folder) / name;
        fs::is_regular_file(path, error) && access(path.c_str(), X_OK) == 0) {
      return path;
    }
  }
  return std::nullopt;
}

/// CXX is one program, or else words, as in "ccache g++".
Words compiler() {
  const std::string chosen = setting("CXX");
  Words words = find_program(chosen) ? Words{chosen} : split(chosen, ' ');
  words.resize(std::max<std::size_t>(words.size(), 1), "c++");
  const std::optional<std::string> path = find_program(words[0]);
  if (!path) {
    throw DeviceError("cannot find the C++ compiler '", words[0],
                      "', which run-time code for the CPU needs: install g++ or clang++, or set CXX");
  }
  words[0] = *path;
  return words;
}

Words instruction_set_flags() {
  const std::string_view target = cpu::target();
  std::string flags = target.starts_with("avx") ? "-mavx2 -mfma -mbmi -mbmi2" : "";
  if (target.starts_with("avx512")) {
    flags += " -mavx512f -mavx512cd -mavx512vl -mavx512dq -mavx512bw -mprefer-vector-width=512";
  }
  if (target == "avx512_bf16") {
    flags += " -mavx512bf16 -mavx512vnni -mavx512vbmi -mavx512vbmi2";
  }
  return split(flags, ' ');
}

/// The part of the command that names no file.
Words command_of(const Program& program) {
  Words words = compiler();
  append(words, split("-std=c++20 -shared -fPIC -pipe -fvisibility=hidden -ffp-contract=off -fno-trapping-math "
                      "-fno-math-errno -fno-strict-aliasing -fno-exceptions -fno-threadsafe-statics -Wno-psabi",
                      ' '));
  words.emplace_back(R"(-DNYBBLE_EXPORT=extern "C" __attribute__((visibility("default"))))");
  append(words, program.debug ? Words{"-O0", "-g"} : (program.lineinfo ? Words{"-O3", "-g1"} : Words{"-O3"}));
  append(words, instruction_set_flags());
  append(words, program.flags);
  if (std::ranges::none_of(program.flags, [](const std::string& flag) { return flag.starts_with("-fsanitize"); })) {
    append(words, {"-nodefaultlibs", "-Wl,-z,defs"});  // reading libstdc++ would take longer than a small kernel
  }
  return words;
}

std::optional<std::string> key_of(Program program, const std::vector<NamedText>& linked) {
  utsname system{};
  uname(&system);
  std::string key = std::string("host ") + system.machine + "\n";
  for (const std::string& word : compiler()) {
    key += stamp_of(find_program(word).value_or("")) + "\n";
  }
  program.flags = command_of(program);
  append(program.include_dirs, split(setting("CPATH") + ":" + setting("CPLUS_INCLUDE_PATH"), ':'));
  program.headers.insert(program.headers.end(), linked.begin(), linked.end());
  const std::optional<std::string> inputs = fingerprint(program);
  return inputs ? std::optional(*inputs + key) : std::nullopt;
}

/// The library and the log.
Words build(const Program& program, const std::vector<NamedText>& linked, const fs::path& folder) {
  const fs::path headers = folder / "include";
  for (const NamedText& header : program.headers) {
    write_file(headers / header.name, header.text);
  }
  for (const Header& header : kEmbeddedHeaders.headers) {
    write_file(headers / header.name, header.text);
  }
  Words words = command_of(program);
  append(words, {"-I", headers});
  for (const std::string& root : program.include_dirs) {
    append(words, {"-I", root});
  }
  for (const std::string& prelude : program.preludes) {
    append(words, {"-include", headers / prelude});
  }
  const auto add_unit = [&](const std::string& name, const std::string& path, const std::string& text) {
    write_file(folder / name, path.empty() ? text : line_directive(1, path) + text);
    append(words, {"-x", "c++", folder / name});
  };
  add_unit("kernel.cu", program.path, program.source);
  for (std::size_t i = 0; i < linked.size(); ++i) {
    add_unit("linked" + std::to_string(i) + ".cu", linked[i].name, linked[i].text);
  }
  append(words, {"-o", folder / kLibraryName, "-lm", "-lc", "-lgcc"});

  const bool succeeded = run_program(words, folder / "log");
  std::string log = read_file(folder / "log").value_or("");
  const std::string prefix = folder / "";
  for (std::size_t at = 0; (at = log.find(prefix, at)) != std::string::npos;) {
    log.erase(at, prefix.size());
  }
  std::optional<std::string> library = read_file(folder / kLibraryName);
  if (!succeeded || !library) {
    throw CompileError("cannot compile for the CPU:\n", log);
  }
  return {*std::move(library), log};
}

}  // namespace

HostLibrary::HostLibrary(const Program& program, const std::vector<NamedText>& linked)
    : files_(std::make_shared<ScratchFolder>()) {
  // A debugger needs the sources where the compiler saw them, so such a build is never taken from the cache.
  const Words built = cached([&] { return program.debug ? std::nullopt : key_of(program, linked); },
                             [&] { return build(program, linked, files_->path()); });
  // What is loaded is a private copy of the bytes that were checked, whatever happens to the cache.
  const fs::path path = files_->path() / kLibraryName;
  write_file(path, built.at(0));
  log_ = built.at(1);
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): its message is the calling thread's
    throw DeviceError("cannot load compiled code: ", dlerror(), ". If its folder forbids running code, set TMPDIR");
  }
  handle_.reset(handle, dlclose);
  if (!program.debug && !program.lineinfo) {
    files_.reset();
  }
}

void* HostLibrary::find(const char* name) const {
  void* address = dlsym(handle_.get(), name);
  if (address == nullptr) {
    throw CompileError("the compiled code does not export ", name);
  }
  return address;
}

}  // namespace nybble::jit
