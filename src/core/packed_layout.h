#pragma once

#include "core/arithmetic.h"
#include "nybble/scheme.h"

namespace nybble {

/// Layout::kPacked: the padding and the order of scales that cuBLASLt wants of `lines` lines of `depth` elements.
/// Padding is zero. Schemes that it has no mode for follow the nearest one that it has.
struct PackedLayout {
  static constexpr Index kLineMultiple = 16;
  static constexpr Index kDepthMultiple = 32;

  PackedLayout(const Scheme& scheme, Index lines, Index depth)
      : stored_lines(round_up(lines, kLineMultiple)),
        stored_depth(round_up(depth, std::clamp<Index>(scheme.block.along, kDepthMultiple, 128))),
        pitch(scheme.format == Format::kE2M1 ? stored_depth / 2 : stored_depth) {
    const Block block = scheme.block;
    if (block.along == Block::kWhole) {
      scale_lines = block.across == Block::kWhole ? 1 : stored_lines;
      return;
    }
    scale_blocks = ceil_div(depth, block.along);
    swizzled = scheme.scale_format && block.along <= 32;
    if (block.across == 1 && !swizzled) {
      scale_lines = scale_block_stride = stored_lines;
    } else {
      scale_lines = swizzled ? round_up(lines, 128) : ceil_div(lines, block.across);
      scale_blocks = scale_line_stride = round_up(scale_blocks, 4);
    }
  }

  Index stored_lines;
  Index stored_depth;
  Index pitch;            ///< bytes from one line to the next
  bool swizzled = false;  ///< in tiles of 128 lines by 4 blocks, with a square block's scale repeated for each line
  Index scale_lines = 1;
  Index scale_blocks = 1;
  Index scale_line_stride = 1;
  Index scale_block_stride = 1;
};

}  // namespace nybble
