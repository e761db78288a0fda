// cuBLASLt. Descriptors are the real library's. The rules and layouts here are written from its documentation, in
// its own column-major terms, and share nothing with src/cuda.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <numeric>
#include <vector>

#include "emulator.h"
#include "nybble/numerics/codec.h"

// NOLINTBEGIN(readability-identifier-naming): these are cuBLASLt's names.
#define REAL(name) real<decltype(name)>("EMULATED_CUBLASLT", #name)

namespace {

using namespace nybble::numerics;
using nybble::Format;
using Size = std::int64_t;

constexpr int kInvalidValue = 7;
constexpr int kArchMismatch = 8;
constexpr int kNotSupported = 15;
constexpr std::size_t kWorkspaceBytes = 1000;
enum Type : std::uint8_t { kF32 = 0, kF16 = 2, kBF16 = 14, kE4M3 = 28, kE5M2 = 29, kE2M1 = 33 };
enum Mode : std::uint8_t { kScalar, kVec16, kVec32, kOuter, kVec128, kBlock128 };

using GetAttribute = int(void* descriptor, int attribute, void* value, std::size_t bytes, std::size_t* written);

template <class T>
T attribute(const char* getter, void* descriptor, int number) {
  T value{};
  std::size_t written = 0;
  if (real<GetAttribute>("EMULATED_CUBLASLT", getter)(descriptor, number, static_cast<void*>(&value), sizeof(T),
                                                      &written) != 0) {
    std::abort();
  }
  return value;
}

template <class T>
T of_product(void* descriptor, int number) {
  return attribute<T>("cublasLtMatmulDescGetAttribute", descriptor, number);
}

bool is_aligned(const void* pointer, std::uintptr_t bytes = 16) {
  return std::bit_cast<std::uintptr_t>(pointer) % bytes == 0;
}

float load(const void* data, int type, Size index) {
  const auto* bytes = static_cast<const u8*>(data);
  switch (type) {
    case kF32:
      return static_cast<const float*>(data)[index];
    case kF16:
      return decode(float16_spec(), static_cast<const u16*>(data)[index]);
    case kBF16:
      return from_bfloat16(static_cast<const u16*>(data)[index]);
    case kE2M1:
      return decode(Format::kE2M1, (bytes[index / 2] >> (index % 2 * 4)) & 15);
    default:
      return decode(type == kE4M3 ? Format::kE4M3 : Format::kE5M2, bytes[index]);
  }
}

void store(void* data, int type, Size index, float value) {
  if (type == kF32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<u16*>(data)[index] = type == kBF16 ? to_bfloat16(value) : encode(float16_spec(), value, false);
  }
}

struct Layout {
  explicit Layout(void* layout)
      : type(attribute<int>("cublasLtMatrixLayoutGetAttribute", layout, 0)),
        rows(attribute<Size>("cublasLtMatrixLayoutGetAttribute", layout, 2)),
        cols(attribute<Size>("cublasLtMatrixLayoutGetAttribute", layout, 3)),
        leading(attribute<Size>("cublasLtMatrixLayoutGetAttribute", layout, 4)),
        batch(attribute<int>("cublasLtMatrixLayoutGetAttribute", layout, 5)),
        stride(attribute<Size>("cublasLtMatrixLayoutGetAttribute", layout, 6)) {}

  [[nodiscard]] bool is_narrow() const { return type >= kE4M3; }
  [[nodiscard]] Size per_16_bytes() const { return type == kF32 ? 4 : (type == kE2M1 ? 32 : (is_narrow() ? 16 : 8)); }
  [[nodiscard]] bool is_valid() const {
    return leading >= rows && leading % per_16_bytes() == 0 && stride >= 0 && stride % per_16_bytes() == 0;
  }

  int type;
  Size rows;
  Size cols;
  Size leading;
  int batch;
  Size stride;
};

/// A or B, as `outer` vectors of `inner` elements to sum over.
struct Side : Layout {
  Side(void* descriptor, void* layout, int which)
      : Layout(layout),
        inner_is_rows((of_product<int>(descriptor, 3 + which) == 1) == (which == 0)),
        inner(inner_is_rows ? rows : cols),
        outer(inner_is_rows ? cols : rows),
        mode(of_product<int>(descriptor, 31 + which)),
        scales(flipped(of_product<const void*>(descriptor, 17 + which))) {}

  [[nodiscard]] double scale(Size vector, Size k) const {
    const auto* floats = static_cast<const float*>(scales);
    if (mode == kVec16 || mode == kVec32) {
      const Size length = mode == kVec16 ? 16 : 32;
      const Size block = k / length;
      const Size tiles = ((inner + length - 1) / length + 3) / 4;
      const u8 code = static_cast<const u8*>(
          scales)[(vector / 128 * tiles + block / 4) * 512 + vector % 32 * 16 + vector % 128 / 32 * 4 + block % 4];
      return mode == kVec16 ? decode(Format::kE4M3, code & 0x7F) : decode_e8m0(code);
    }
    const Size blocks = (inner + 127) / 128;
    return mode == kScalar   ? (floats != nullptr ? *floats : 1)
           : mode == kOuter  ? floats[vector]
           : mode == kVec128 ? floats[k / 128 * outer + vector]
                             : floats[vector / 128 * ((blocks + 3) / 4 * 4) + k / 128];
  }

  [[nodiscard]] std::vector<double> values(const void* data, Size matrix, bool as_tf32) const {
    std::vector<double> all(outer * inner);
    for (Size i = 0; i < outer * inner; ++i) {
      const Size vector = i / inner;
      const Size k = i % inner;
      const float value =
          load(data, type, matrix * stride + (inner_is_rows ? vector * leading + k : k * leading + vector));
      all[i] = (as_tf32 ? from_bits(to_bits(value) & ~0x1FFFU) : value) * scale(vector, k);  // the worst that it may do
    }
    return all;
  }

  bool inner_is_rows;
  Size inner;
  Size outer;
  int mode;
  const void* scales;
};

bool supports_narrow(const Side& a, const Side& b, const Layout& d) {
  const int chip = current_capability();
  const bool fp4 = a.type == kE2M1;
  const bool by_128 = a.mode >= kVec128 && b.mode >= kVec128 && (a.mode == kVec128 || b.mode == kVec128);
  const bool modes = by_128 ? chip == 90 && b.outer % 8 == 0
                            : a.mode == b.mode && (a.mode == kScalar ||
                                                   (a.mode == kOuter ? chip == 90 : a.mode < kOuter && chip >= 100));
  return chip >= 89 && counter("refuse narrow") == 0 && modes && b.is_narrow() && fp4 == (b.type == kE2M1) &&
         fp4 == (a.mode == kVec16) && (a.type != kE5M2 || b.type != kE5M2) && a.inner_is_rows && b.inner_is_rows &&
         a.inner % a.per_16_bytes() == 0 && a.outer % d.per_16_bytes() == 0 && is_aligned(a.scales) &&
         is_aligned(b.scales) && (a.mode == kScalar || (a.scales != nullptr && b.scales != nullptr));
}

int validate(void* descriptor, const Side& a, const Side& b, const Layout& d) {
  const bool bias = (of_product<int>(descriptor, 7) & 4) != 0;
  if (current_capability() == 0 || a.inner != b.inner || a.inner == 0 || d.rows != a.outer || d.cols != b.outer ||
      !a.is_valid() || !b.is_valid() || !d.is_valid() || a.batch != d.batch || b.batch != d.batch ||
      (bias && (d.type == kF32 || of_product<int>(descriptor, 26) != d.type))) {
    std::abort();  // nybble must never even ask
  }
  const bool wide =
      a.type == b.type && (d.type == kF32 || d.type == a.type) && a.scales == nullptr && b.scales == nullptr;
  return (a.is_narrow() ? supports_narrow(a, b, d) : wide) ? 0 : kNotSupported;
}

struct Heuristic {
  std::uint64_t algorithm[8];
  std::size_t workspace_bytes;
  int status;
  int rest[5];
};

constexpr int kAlgorithms = 3;

}  // namespace

#define FORWARD(Result, name, parameters, ...) \
  EXPORT Result name parameters { return REAL(name)(__VA_ARGS__); }

FORWARD(std::size_t, cublasLtGetVersion, ())
FORWARD(const char*, cublasLtGetStatusString, (int status), status)
FORWARD(int, cublasLtMatmulDescCreate, (void** made, int compute, int scale), made, compute, scale)
FORWARD(int, cublasLtMatmulDescDestroy, (void* object), object)
FORWARD(int, cublasLtMatmulDescSetAttribute, (void* object, int name, const void* value, std::size_t bytes), object,
        name, value, bytes)
FORWARD(int, cublasLtMatrixLayoutCreate, (void** made, int type, Size rows, Size cols, Size leading), made, type, rows,
        cols, leading)
FORWARD(int, cublasLtMatrixLayoutSetAttribute, (void* object, int name, const void* value, std::size_t bytes), object,
        name, value, bytes)
FORWARD(int, cublasLtMatrixLayoutDestroy, (void* object), object)
FORWARD(int, cublasLtMatmulPreferenceCreate, (void** made), made)
FORWARD(int, cublasLtMatmulPreferenceDestroy, (void* object), object)
FORWARD(int, cublasLtMatmulPreferenceSetAttribute, (void* object, int name, const void* value, std::size_t bytes),
        object, name, value, bytes)

EXPORT int cublasLtCreate(void** handle) {
  *handle = new int(current_capability());
  return 0;
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* descriptor, void* a, void* b, void* /*c*/, void* d,
                                          void* /*preference*/, int wanted, Heuristic* results, int* found) {
  ++counter("heuristics");
  const int status = validate(descriptor, {descriptor, a, 0}, {descriptor, b, 1}, Layout(d));
  *found = status == 0 ? std::min(wanted, kAlgorithms) : 0;
  for (int i = 0; i < *found; ++i) {
    results[i] = {{static_cast<std::uint64_t>(i)}, kWorkspaceBytes, status};
  }
  return status;
}

EXPORT int cublasLtMatmulAlgoCheck(void* /*handle*/, void* descriptor, void* a, void* b, void* /*c*/, void* d,
                                   const std::uint64_t* algorithm, Heuristic* result) {
  result->workspace_bytes = kWorkspaceBytes;
  return *algorithm < kAlgorithms ? validate(descriptor, {descriptor, a, 0}, {descriptor, b, 1}, Layout(d))
                                  : kNotSupported;
}

EXPORT int cublasLtMatmul(void* handle, void* descriptor, const float* alpha, const void* a_data, void* a_layout,
                          const void* b_data, void* b_layout, const float* beta, const void* c_data, void* c_layout,
                          void* d_data, void* d_layout, const std::uint64_t* algorithm, void* workspace,
                          std::size_t workspace_bytes, void* stream) {
  const Side a(descriptor, a_layout, 0);
  const Side b(descriptor, b_layout, 1);
  const Layout d(d_layout);
  const void* bias =
      (of_product<int>(descriptor, 7) & 4) != 0 ? flipped(of_product<const void*>(descriptor, 8)) : nullptr;
  if (validate(descriptor, a, b, d) != 0 || *static_cast<int*>(handle) != current_capability() ||
      c_layout != d_layout || !is_aligned(c_data) || !is_aligned(a_data) || !is_aligned(b_data) ||
      !is_aligned(d_data) || !is_aligned(bias) || !is_aligned(workspace, 256) || workspace_bytes < kWorkspaceBytes) {
    return kInvalidValue;
  }
  if (a.is_narrow() && counter("refuse narrow late") != 0) {
    return counter("refuse narrow late") == 1 ? kNotSupported : kArchMismatch;
  }
  if (of_product<int>(descriptor, 2) == 1) {  // the pointer mode
    alpha = static_cast<const float*>(flipped(alpha));
    beta = static_cast<const float*>(flipped(beta));
  }
  std::fill_n(static_cast<u8*>(flipped(workspace)), workspace_bytes, 0xFF);
  note_stream(stream);
  ++counter(a.is_narrow() ? "narrow products" : "wide products");
  counter("algorithm") = static_cast<Size>(*algorithm);
  const bool has_gelu = (of_product<int>(descriptor, 7) & 32) != 0;
  const bool as_tf32 = of_product<int>(descriptor, 0) == 77;
  counter("float32 products") += a.type == kF32 && !as_tf32 ? 1 : 0;
  for (Size matrix = 0; matrix < d.batch; ++matrix) {
    const std::vector<double> left = a.values(flipped(a_data), matrix, as_tf32);
    const std::vector<double> right = b.values(flipped(b_data), matrix, as_tf32);
    for (Size i = 0; i < d.rows * d.cols; ++i) {
      const Size row = i % d.rows;
      const Size col = i / d.rows;
      const Size at = matrix * d.stride + col * d.leading + row;
      const double sum =
          std::inner_product(&left[row * a.inner], &left[row * a.inner] + a.inner, &right[col * a.inner], 0.0);
      const double z = *alpha * sum + (*beta != 0 ? *beta * load(flipped(c_data), d.type, at) : 0) +
                       (bias != nullptr ? load(bias, d.type, row) : 0);
      const double gelu = z / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z)));
      store(flipped(d_data), d.type, at, static_cast<float>(has_gelu ? gelu : z));
    }
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
