#include "cuda/queue.h"

#include <map>

#include "core/formula.h"
#include "cuda/driver.h"
#include "jit/nvrtc.h"

namespace nybble::cuda {
namespace {

int handle_of(int ordinal) {
  int count = 0;
  NYBBLE_CU(cuDeviceGetCount, &count);
  if (ordinal < 0 || ordinal >= count) {
    throw ValueError("device is cuda:", ordinal, ", but there are ", count, " GPUs");
  }
  int device = 0;
  NYBBLE_CU(cuDeviceGet, &device, ordinal);
  return device;
}

Gpu& gpu_at(int ordinal) {
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, Gpu>;  // never destroyed: tensors may be freed after static destructors
  const std::scoped_lock lock(mutex);
  Gpu& gpu = (*gpus)[ordinal];
  if (gpu.context == nullptr) {
    gpu.capability = capability_of(ordinal);
    if (gpu.capability < 80) {
      throw DeviceError("cuda:", ordinal, " is sm_", gpu.capability, ", but nybble needs sm_80 or later");
    }
    NYBBLE_CU(cuDevicePrimaryCtxRetain, &gpu.context, handle_of(ordinal));
  }
  return gpu;
}

std::string source_of(const std::string& name, const char* type, std::span<const int> fields) {
  std::ostringstream source;
  source << "#include \"cuda/kernels/" << name << ".h\"\nusing namespace nybble::cuda;\nNYBBLE_DEFINE_KERNEL(" << name
         << ", " << type << "{";
  for (const int field : fields) {
    source << field << ",";
  }
  source << "})\n";
  return source.str();
}

jit::Program program_of(std::string source, const Formula* formula) {
  if (formula == nullptr) {
    return {.source = std::move(source)};
  }
  return {.source = formula->source + "\n" + jit::line_directive(1, "kernel.cu") + source,
          .debug = formula->debug,
          .lineinfo = formula->lineinfo};
}

}  // namespace

int capability_of(int device) {
  const int handle = handle_of(device);
  int major = 0;
  int minor = 0;
  NYBBLE_CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle);
  NYBBLE_CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle);
  return 10 * major + minor;
}

Queue::Queue(const Context& ctx) : ctx_(ctx), gpu_(gpu_at(ctx.device.index)) {
  NYBBLE_CU(cuCtxPushCurrent, gpu_.context);
}

Queue::~Queue() {
  void* popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
}

std::string Queue::architecture() const {
  const jit::NvrtcVersion& compiler = jit::nvrtc_version();
  if (driver().version / 1000 < compiler.major) {
    throw DeviceError("the driver is for CUDA ", driver().version / 1000, ", but NVRTC at ", compiler.path, " is ",
                      compiler.major, ".", compiler.minor, ": update the driver, or install a PyTorch built for it");
  }
  return jit::architecture_of(gpu_.capability);
}

void* Queue::load(const jit::Program& program, const std::string& symbol, int shared_bytes) const {
  const jit::GpuCode code = jit::compile_for_gpu(program, {architecture()});
  void* module = nullptr;
  void* function = nullptr;
  NYBBLE_CU(cuModuleLoadData, &module, code.image.data());
  NYBBLE_CU(cuModuleGetFunction, &function, module, symbol.c_str());
  NYBBLE_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
  return function;
}

void* Queue::kernel(const char* name, const char* type, std::span<const int> fields, int shared_bytes,
                    const Formula* formula) const {
  std::string key(name);
  key.append(reinterpret_cast<const char*>(fields.data()), fields.size_bytes());
  if (formula != nullptr) {
    key.append({formula->debug ? 'g' : '-', formula->lineinfo ? 'l' : '-'}).append(formula->source);
  }
  const std::scoped_lock lock(gpu_.mutex);
  void*& kernel = gpu_.kernels[std::move(key)];
  if (kernel == nullptr) {
    kernel = load(program_of(source_of(name, type, fields), formula), std::string("nybble_") + name, shared_bytes);
  }
  return kernel;
}

void Queue::launch(void* kernel, Index blocks, const void* arguments, int shared_bytes) const {
  if (blocks > INT32_MAX) {
    throw ShapeError("a tensor needs ", blocks, " blocks of threads, but a launch takes at most 2^31 - 1");
  }
  void* parameters[] = {const_cast<void*>(arguments)};
  NYBBLE_CU(cuLaunchKernel, kernel, static_cast<unsigned>(blocks), 1, 1, kThreads, 1, 1, shared_bytes, ctx_.stream,
            parameters, nullptr);
}

void Queue::zero(const TensorView& x) const {
  if (x.count() != 0) {
    NYBBLE_CU(cuMemsetD8Async, x.data, 0, x.nbytes(), ctx_.stream);
  }
}

void Queue::refuse_capture(std::string_view what) const {
  int status = 0;
  NYBBLE_CU(cuStreamIsCapturing, ctx_.stream, &status);
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) {
    throw ValueError("", what, " cannot be captured in a CUDA graph: call it outside the capture");
  }
}

void Queue::read_back(void* host, const void* device, std::size_t bytes) const {
  refuse_capture("a call that reads a result back to the host");
  NYBBLE_CU(cuMemcpyDtoHAsync, host, device, bytes, ctx_.stream);
  NYBBLE_CU(cuStreamSynchronize, ctx_.stream);
}

u64* Queue::inexact_counter() const {
  const std::scoped_lock lock(gpu_.mutex);
  if (gpu_.inexact == nullptr) {
    void* counter = nullptr;
    NYBBLE_CU(cuMemAlloc, &counter, sizeof(u64));
    NYBBLE_CU(cuMemsetD8Async, counter, 0, sizeof(u64), ctx_.stream);
    NYBBLE_CU(cuStreamSynchronize, ctx_.stream);  // other streams count here too
    gpu_.inexact = static_cast<u64*>(counter);
  }
  return gpu_.inexact;
}

}  // namespace nybble::cuda
