#include "cuda/few_tokens.h"

#include "cuda/epilogue.h"

namespace nybble::cuda {

bool takes_few_tokens(GpuKernel kernel, const RouteOperand& a, const RouteOperand& w, Index rows) {
  if (w.scheme == nullptr || !w.blocks_follow_sum || !w.sum_is_contiguous || numerics::part_count(a.precision) > 1) {
    return false;
  }
  if (kernel == GpuKernel::kLanes) {
    return rows <= 8;
  }
  const int step = w.scheme->format == Format::kE2M1 ? 128 : 64;
  const bool scales_fit =
      w.scheme->scale_format || w.scheme->block.along == Block::kWhole || w.scheme->block.along >= step;
  return kernel == GpuKernel::kFragments && rows <= 64 && scales_fit && a.fits_bfloat16() && !a.needs_scaled_sums() &&
         a.sum_is_contiguous;
}

bool takes_few_tokens(GpuKernel kernel, const GemmInput& a, const GemmInput& w) {
  const QuantizedView& q = w.q.view;
  return takes_few_tokens(kernel, a.route, w.route, a.lines) && a.depth == w.depth && is_aligned(q.codes) &&
         q.pitch % 16 == 0 && w.depth % (w.q.encoding.is_packed() ? 32 : 16) == 0 && q.first_line <= INT32_MAX;
}

bool FewTokensLaunch::is_alike(const Product& left, const Product& right) {
  const auto key = [](const Product& p) {
    const QuantizedView& q = p.w.view;
    const Matrix bias = p.bias.value_or(Matrix{.dtype = DType::kUInt8});
    return std::tuple(p.w.encoding, p.on_tensor_cores, q.pitch, q.lines, q.depth, q.scale_blocks, q.scale_line_stride,
                      q.scale_block_stride, q.lines_per_global, q.scale_max, p.tokens.dtype, p.tokens.row_stride,
                      p.tokens.col_stride, p.out.dtype, p.out.row_stride, p.out.col_stride, bias.dtype,
                      bias.col_stride);
  };
  return key(left) == key(right);
}

void FewTokensLaunch::add(GpuKernel kernel, const GemmJob& job, const GemmInput& a, const GemmInput& w) {
  Product product{job, w.q, job.a.plain, job.out, job.bias, kernel == GpuKernel::kFragments};
  if (product.on_tensor_cores || a.is_quantized() || a.route.precision != Precision::kFloat32) {
    StagedOperand staged(a, product.on_tensor_cores ? Route::kBFloat16 : Route::kFloat32, false);
    staged.stage(queue_);
    product.tokens = a.route.sum_is_contiguous ? staged.decoded : staged.decoded.transposed();
    product.owed = staged.owed;
    product.memory = staged.memory();
  }
  if (product.owed || job.c || !call_.is_linear(job)) {
    product.sums = queue_.context().empty({1, job.out.rows, round_up(job.out.cols, 8)}, DType::kFloat32);
    product.out = matrix_of(product.sums);
    product.bias.reset();
  }
  if (std::ssize(products_) == kMostExperts || (!products_.empty() && !is_alike(products_.front(), product))) {
    flush();
  }
  products_.push_back(std::move(product));
}

template <int kCapacity>
void FewTokensLaunch::launch() const {
  using Config = FewTokensConfig<kCapacity>;
  constexpr Index kBlocksToFillAGpu = 128;
  const Product& first = products_.front();
  typename Config::Arguments arguments{first.w.view, view_of(first.tokens), view_of(first.out),
                                       view_of(first.bias.value_or(Matrix{}))};
  int rows = 0;
  FewTokensEntry* entry = arguments.entries;
  for (const Product& p : products_) {
    const QuantizedView& q = p.w.view;
    *entry = {p.tokens.data, p.out.data, p.bias ? p.bias->data : nullptr, q.codes,
              q.scales,      q.globals,  static_cast<int>(q.first_line),  static_cast<int>(p.tokens.rows)};
    rows = std::max(rows, entry++->rows);
  }
  Config config{
      first.w.encoding,
      static_cast<int>(first.tokens.dtype),
      static_cast<int>(first.out.dtype),
      first.bias ? static_cast<int>(first.bias->dtype) : kAbsent,
      first.on_tensor_cores ? 1 : 0,
      static_cast<int>(std::bit_ceil<unsigned>(std::max(rows, first.on_tensor_cores ? Config::kGroupTokens : 1))),
      1};
  const auto blocks = [&](int tiles) {
    return std::ssize(products_) * ceil_div(first.w.view.lines, Index{tiles} * Config::kTileLines);
  };
  // Every block reads all the tokens from L2, so many tokens want few and wide blocks, as far as registers allow.
  while (first.on_tensor_cores && rows > 2 * config.tiles && config.tiles < 4 && config.tiles * config.tokens <= 64 &&
         blocks(2 * config.tiles) >= kBlocksToFillAGpu) {
    config.tiles *= 2;
  }
  queue_.launch(config, blocks(config.tiles), arguments, config.shared_bytes());
}

void FewTokensLaunch::flush() {
  if (!products_.empty()) {
    products_.size() == 1 ? launch<1>() : launch<kMostExperts>();
  }
  for (const Product& product : products_) {
    if (product.sums.data != nullptr) {
      Epilogue{call_, JobStack({&product.job, 1}), product.owed}.apply(queue_, product.sums);
    }
  }
  products_.clear();
}

}  // namespace nybble::cuda
