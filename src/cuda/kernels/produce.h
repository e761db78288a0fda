// The quantizer's kernel, with a tile that is computed instead of loaded.
#pragma once

#include "cuda/kernels/quantize.h"
#include "cuda/kernels/sources.h"

namespace nybble::cuda {

/// One fewer than the quantizer's, to leave registers for the loads of up to three inputs.
template <>
inline constexpr int kResidentBlocks<ProduceConfig> = 3;

inline constexpr int kOctetsPerRow = kTile / kOctet;

/// Fills this thread's eight columns of the tile, with zeros outside the matrix.
template <ProduceConfig kConfig, bool kWhole, class Source>
NYBBLE_DEVICE void fill_columns(const Source& source, const PlainView& out, const Tile<kConfig.quantize.dtype>& tile) {
  using Rounded = Octet<kConfig.quantize.dtype>;
  constexpr int kRowStep = kThreads / kOctetsPerRow;
  constexpr int kFetchedBytes = sizeof(typename Source::Fetched);
  constexpr int kBatch = kWhole ? (kFetchedBytes <= 48 ? 4 : 2) : 1;  // rows in flight
  const int octet = thread_index() % kOctetsPerRow;
  const i64 col = tile.col + octet * kOctet;
  NYBBLE_UNROLL_BY(1)
  for (int first = thread_index() / kOctetsPerRow; first < kTile; first += kBatch * kRowStep) {
    typename Source::Fetched fetched[kBatch];
    NYBBLE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      fetched[i] = source.fetch(numerics::smaller(tile.row + first + i * kRowStep, out.rows - 1));
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kRowStep;
      Rounded rounded{};
      if (tile.row + row < out.rows) {
        Floats values;
        source.compute(fetched[i], values);
        if constexpr (!kWhole) {
          clear_outside(values, col, out.cols);
        }
        rounded = Rounded::rounded(values);
        if constexpr (kConfig.stores != 0) {
          rounded.template store<kWhole>(out, tile.row + row, col);
        }
      }
      NYBBLE_UNROLL
      for (int c = 0; c < Rounded::kChunks && kConfig.keeps_tile(); ++c) {
        tile.storage.chunk(row, octet * Rounded::kChunks + c) = rounded.chunks[c];
      }
    }
  }
}

template <ProduceConfig kConfig, class Whole, class Ragged, class SourceArguments>
NYBBLE_DEVICE void fill_tile(const SourceArguments& in, const PlainView& out,
                             const Tile<kConfig.quantize.dtype>& tile) {
  const i64 col = tile.col + thread_index() % kOctetsPerRow * kOctet;
  if (Whole::is_whole(in, col) && (kConfig.stores == 0 || Octet<kConfig.quantize.dtype>::is_whole(out, col))) {
    fill_columns<kConfig, true>(Whole(in, col), out, tile);
  } else {
    fill_columns<kConfig, false>(Ragged(in, col), out, tile);
  }
}

/// Each thread adds up one column of one band of the tile, in order.
template <int kDType>
NYBBLE_DEVICE void sum_bands(const Tile<kDType>& tile, const PlainView& shape, float* sums) {
  static_assert(kThreads * kBandRows == kTile * kTile);
  const int col = thread_index() % kTile;
  const int top = thread_index() / kTile * kBandRows;
  float total = 0;
  for (int run = top / kRun; run < (top + kBandRows) / kRun; ++run) {
    Run values;
    tile.template read<true, false>(col, run, values);
    NYBBLE_UNROLL
    for (const float value : values) {
      total += value;
    }
  }
  if (tile.row + top < shape.rows && tile.col + col < shape.cols) {
    sums[(tile.row + top) / kBandRows * shape.cols + tile.col + col] = total;
  }
}

template <ProduceConfig kConfig, class Whole, class Ragged, class SourceArguments>
NYBBLE_DEVICE void produce_from(const SourceArguments& in, const ProduceConfig::Arguments& arguments) {
  const PlainView& out = arguments.quantize.x;
  const Tile<kConfig.quantize.dtype> tile(out.cols);
  fill_tile<kConfig, Whole, Ragged>(in, out, tile);
  if constexpr (kConfig.keeps_tile()) {
    barrier();
  }
  if constexpr (kConfig.sums != 0) {
    sum_bands(tile, out, arguments.sums);
  }
  if constexpr (kConfig.quantize.count != 0) {
    constexpr QuantizeConfig kQuantize = kConfig.quantize;
    quantize_outputs<kQuantize>(arguments.quantize, tile);
  }
}

template <ProduceConfig kConfig>
NYBBLE_DEVICE void produce(const ProduceConfig::Arguments& arguments) {
  if constexpr (kConfig.is_norm != 0) {
    constexpr NormConfig kNorm = kConfig.norm;
    produce_from<kConfig, NormSource<kNorm, true>, NormSource<kNorm, false>>(arguments.norm, arguments);
  } else {
    constexpr ActivationConfig kActivation = kConfig.activation;
    produce_from<kConfig, ActivationSource<kActivation, true>, ActivationSource<kActivation, false>>(
        arguments.activation, arguments);
  }
}

}  // namespace nybble::cuda
