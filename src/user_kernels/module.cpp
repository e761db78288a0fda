#include <mutex>

#include "cuda/queue.h"
#include "jit/nvrtc.h"
#include "jit/system.h"
#include "nybble/cuda.h"
#include "user_kernels/arguments.h"
#include "user_kernels/build.h"
#include "user_kernels/source_text.h"

namespace nybble::jit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCpu = "cpu";

void check_kernel_name(const std::string& name) {
  if (!is_kernel_name(name)) {
    throw ValueError("a kernel's name is '", name,
                     "', expected one such as 'scale' or 'mine::scale<nybble::E2M1, 32>'");
  }
}

void check_options(const Source& source, const Options& options) {
  if (source.content.find('\0') != std::string::npos || content_of(source) != Content::kSource) {
    throw ValueError("jit.compile: source is compiled code, expected CUDA C++. Pass compiled code as link");
  }
  std::ranges::for_each(options.kernels, check_kernel_name);
  for (const auto& [name, value] : options.defines) {
    if (!is_identifier(name) || value.find_first_of(std::string_view("\n\r\0", 3)) != std::string::npos) {
      throw ValueError("jit.compile: defines has '", name, "' as '", value, "', expected an identifier and one line");
    }
  }
  for (const std::string& sanitizer : options.sanitize) {
    if (sanitizer != "address" && sanitizer != "undefined") {
      throw ValueError("jit.compile: sanitize has '", sanitizer, "', expected 'address' or 'undefined'");
    }
  }
  const std::string& arch = options.arch;
  if (!arch.empty() && arch != kCpu &&
      !(is_identifier(arch) && (arch.starts_with("sm_") || arch.starts_with("compute_")))) {
    throw ValueError("jit.compile: arch is '", arch, "', expected 'cpu' or a name such as 'sm_90a' or 'compute_80'");
  }
  for (const fs::path& folder : options.include_dirs) {
    if (std::error_code error; !fs::is_directory(folder, error)) {
      throw ValueError("jit.compile: include_dirs has ", folder, ", expected a folder");
    }
  }
}

/// Later builds must not depend on the working directory or the environment of their own time.
void settle_paths(Source& source, Options& options) {
  std::vector<fs::path> folders;
  const auto settle = [&](Source& file) {
    if (!file.path.empty()) {
      file.path = fs::absolute(file.path);
      folders.push_back(file.path.parent_path());
    }
  };
  settle(source);
  std::ranges::for_each(options.link, settle);
  for (const std::string& folder : split(setting("NYBBLE_JIT_INCLUDE_PATH"), ':')) {
    options.include_dirs.emplace_back(folder);
  }
  for (const fs::path& folder : options.include_dirs) {
    folders.push_back(fs::absolute(folder));
  }
  options.include_dirs = std::move(folders);
}

std::string default_arch(const Options& options) {
  const std::vector<cuda::GpuInfo> gpus = options.sanitize.empty() ? cuda::gpus() : std::vector<cuda::GpuInfo>();
  return gpus.empty() ? kCpu : architecture_of(gpus[0].capability);
}

void check_dimensions(const char* name, Dimensions size, std::int64_t least, Dimensions most) {
  if (std::min({size.x, size.y, size.z}) < least || size.x > most.x || size.y > most.y || size.z > most.z) {
    throw ValueError(name, " is ", Shape{size.x, size.y, size.z}, ", expected sizes from ", least, " to ",
                     Shape{most.x, most.y, most.z});
  }
}

/// The threads in a block. The CPU has a GPU's limits, so that what passes there can be launched anywhere.
int check_block(Dimensions block, std::int64_t shared_bytes) {
  check_dimensions("block", block, 1, {1024, 1024, 64});
  const std::int64_t threads = block.x * block.y * block.z;
  if (threads > 1024) {
    throw ValueError("block has ", threads, " threads, expected at most 1024");
  }
  if (shared_bytes < 0 || shared_bytes > HostGrid::kMaxSharedBytes) {
    throw ValueError("shared_bytes is ", shared_bytes, ", expected 0 to ", HostGrid::kMaxSharedBytes);
  }
  return static_cast<int>(threads);
}

/// A kernel within a build.
struct Placed {
  Build* build;
  std::size_t index;
};

}  // namespace

struct Module::State {
  Source source;
  Options options;
  std::string arch;
  Names together;
  std::mutex mutex;
  std::map<std::pair<std::string, Names>, std::unique_ptr<Build>> builds;

  Build& build(const std::string& target, const Names& names) {
    if (target != kCpu && !options.sanitize.empty()) {
      throw ValueError("sanitize works on the CPU, but the target is ", target, ": use compute-sanitizer there");
    }
    const std::scoped_lock lock(mutex);
    std::unique_ptr<Build>& found = builds[{target, names}];
    if (!found) {
      found = target == kCpu ? build_for_host(source, options, names) : build_for_gpu(source, options, names, target);
    }
    return *found;
  }

  Placed place(const std::string& target, const std::string& name) {
    const std::size_t index = std::ranges::find(together, name) - together.begin();
    if (index < together.size()) {
      try {
        return {&build(target, together), index};
      } catch (const CompileError&) {  // NOLINT(bugprone-empty-catch): another kernel may exist only for `arch`
      }
    }
    return {&build(target, {name}), 0};
  }
};

struct Kernel::State {
  std::shared_ptr<Module::State> module;
  std::string name;
  std::mutex mutex;
  std::map<int, Placed> by_device;

  Placed on(Device device) {
    const bool is_cpu = device.type == Device::Type::kCpu;
    const std::scoped_lock lock(mutex);
    const int key = is_cpu ? -1 : device.index;
    if (const auto found = by_device.find(key); found != by_device.end()) {
      return found->second;
    }
    std::string target = is_cpu ? kCpu : module->options.arch;
    if (!is_cpu && (target.empty() || target == kCpu)) {
      const Context ctx{device};
      target = cuda::Queue(ctx).architecture();
    }
    return by_device[key] = module->place(target, name);
  }
};

Module::Module(Source source, Options options) : state_(std::make_shared<State>()) {
  check_options(source, options);
  settle_paths(source, options);
  State& state = *state_;
  state.source = std::move(source);
  state.options = std::move(options);
  state.arch = state.options.arch.empty() ? default_arch(state.options) : state.options.arch;
  state.together = state.options.kernels;
  for (std::string& name : plain_kernels(state.source.content)) {
    if (std::ranges::count(state.together, name) == 0) {
      state.together.push_back(std::move(name));
    }
  }
  try {
    state.build(state.arch, state.together);
  } catch (const CompileError&) {  // the plain kernels were a guess, which may be all that is wrong
    if (state.together == state.options.kernels) {
      throw;
    }
    state.together = state.options.kernels;
    state.build(state.arch, state.together);
  }
}

Kernel Module::operator[](const std::string& name) const {
  check_kernel_name(name);
  try {
    state_->place(state_->arch, name);
  } catch (const CompileError& error) {
    throw CompileError("'", name, "' is not a kernel of this module, or fails to instantiate: ", error.what());
  }
  auto kernel = std::make_shared<Kernel::State>();
  kernel->module = state_;
  kernel->name = name;
  return Kernel(std::move(kernel));
}

const std::string& Module::arch() const { return state_->arch; }

const Code& Module::code() const { return state_->build(state_->arch, state_->together).code; }

std::string Module::lto_ir() const {
  if (state_->arch == kCpu) {
    throw ValueError("arch is 'cpu', but LTO-IR is for a GPU: expected an arch such as 'sm_90a'");
  }
  return build_lto_ir(state_->source, state_->options, state_->together, state_->arch);
}

const std::string& Kernel::name() const { return state_->name; }

const Code& Kernel::code() const { return state_->module->place(state_->module->arch, state_->name).build->code; }

std::int64_t Kernel::max_cooperative_blocks(Device device, Dimensions block, std::int64_t shared_bytes) const {
  const int threads = check_block(block, shared_bytes);
  const Placed kernel = state_->on(device);
  return kernel.build->max_resident_blocks(kernel.index, device, threads, shared_bytes);
}

void Kernel::launch(const Context& ctx, const Launch& launch, std::span<const Argument> arguments) const {
  check_dimensions("grid", launch.grid, 0, {INT32_MAX, 65535, 65535});
  const int threads = check_block(launch.block, launch.shared_bytes);
  const Placed kernel = state_->on(ctx.device);
  PackedArguments packed(state_->name, ctx.device, kernel.build->signatures[kernel.index], arguments);
  const std::int64_t blocks = launch.grid.x * launch.grid.y * launch.grid.z;
  if (launch.cooperative) {
    const std::int64_t most = kernel.build->max_resident_blocks(kernel.index, ctx.device, threads, launch.shared_bytes);
    if (blocks > most) {
      throw ValueError("", state_->name, ": grid has ", blocks, " blocks, expected at most ", most,
                       ", which is how many a cooperative launch on ", ctx.device, " can keep resident");
    }
  }
  if (blocks != 0) {
    kernel.build->launch(kernel.index, ctx, launch, packed.pointers());
  }
}

}  // namespace nybble::jit
