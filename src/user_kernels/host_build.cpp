#include <dlfcn.h>

#include <bit>

#include "cpu/parallel.h"
#include "user_kernels/build.h"
#include "user_kernels/source_text.h"

namespace nybble::jit {
namespace {

constexpr const char* kGroups = "#include \"jit/harness/cooperative_groups.h\"\n";

std::string for_harness(const std::string& source) { return poll_in_loops(bind_dynamic_shared(source)); }

/// After the user's source, so that its lines keep their numbers.
std::string table_of(const Names& names) {
  std::string table(1, '\n');
  table += line_directive(1, "the kernel's name");
  table += "NYBBLE_EXPORT const nybble::harness::Kernel nybble_kernels[] = {";
  for (const std::string& name : names) {
    table.append("nybble::harness::describe<&" + name).append(" >(nybble::jit::signature_of(&" + name + ")), ");
  }
  return table + "{}};\n";
}

HostLibrary compile_with_harness(const Source& source, const Options& options, const Names& names) {
  Program program = program_of(source, options);
  program.source = for_harness(program.source) + table_of(names);
  program.preludes.insert(program.preludes.begin(), "jit/harness/threads.h");
  program.headers = {{"cooperative_groups.h", kGroups}, {"cooperative_groups/reduce.h", kGroups}};
  program.flags.emplace_back(options.debug ? "-O0" : "-O2");
  for (const std::string& sanitizer : options.sanitize) {
    if (sanitizer == "address" && dlsym(RTLD_DEFAULT, "__asan_init") == nullptr) {  // loading it now would abort
      throw ValueError(
          "sanitize has 'address', but this process has not loaded its library: start it with "
          "LD_PRELOAD=$(c++ -print-file-name=libasan.so)");
    }
    program.flags.push_back("-fsanitize=" + sanitizer);
    program.lineinfo = true;
  }
  std::vector<NamedText> linked;
  for (const Source& other : options.link) {
    if (content_of(other) != Content::kSource) {
      throw ValueError(
          "link has compiled code for a GPU, but the CPU can link only CUDA C++: pass arch, such as 'sm_90a'");
    }
    linked.push_back({other.path, for_harness(other.content)});
  }
  try {
    return HostLibrary(program, linked);
  } catch (const CompileError& error) {
    if (source.content.find("asm") == std::string::npos) {
      throw;
    }
    throw CompileError(error.what(),
                       "Inline PTX cannot run on the CPU: put it under #ifdef __CUDA_ARCH__, or pass arch.");
  }
}

harness::Extent extent_of(Dimensions d) {
  return {static_cast<unsigned>(d.x), static_cast<unsigned>(d.y), static_cast<unsigned>(d.z)};
}

class HostBuild final : public Build {
 public:
  HostBuild(const Source& source, const Options& options, const Names& names) : compiled_(source, options, names) {
    code.log = compiled_.library.log();
    for (const harness::Kernel& kernel : std::span(compiled_.kernels, names.size())) {
      std::vector<Parameter>& signature = signatures.emplace_back();
      for (const unsigned long long* bits = kernel.parameters; *bits != 0; ++bits) {
        signature.push_back(std::bit_cast<Parameter>(*bits));
      }
    }
  }

  void launch(std::size_t kernel, const Context& /*ctx*/, const Launch& launch, void** arguments) override {
    const cpu::DefaultFloatMode mode;
    run_on_host({compiled_.kernels[kernel].entry, arguments, extent_of(launch.grid), extent_of(launch.block),
                 static_cast<unsigned>(launch.shared_bytes), launch.cooperative});
  }

  std::int64_t max_resident_blocks(std::size_t /*kernel*/, Device /*device*/, int threads,
                                   std::int64_t /*shared_bytes*/) override {
    return jit::max_resident_blocks(threads);
  }

 private:
  HostKernels compiled_;
};

}  // namespace

HostKernels::HostKernels(const Source& source, const Options& options, const Names& names)
    : library(compile_with_harness(source, options, names)),
      kernels(library.symbol<const harness::Kernel>("nybble_kernels")) {}

std::unique_ptr<Build> build_for_host(const Source& source, const Options& options, const Names& kernels) {
  return std::make_unique<HostBuild>(source, options, kernels);
}

}  // namespace nybble::jit
