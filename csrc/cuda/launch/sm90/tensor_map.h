// Fills the tensor maps of cuda/kernels/sm90/tensor_map.h.
#pragma once

#include "cuda/kernels/sm90/bias_stages.cuh"
#include "cuda/kernels/sm90/epilogue.cuh"
#include "cuda/kernels/sm90/tensor_map.h"
#include "host/status.h"

namespace jaxflash::cuda::sm90 {

Status encode(TensorMap& map, const TokenArray& array, int batch, const Tokens& tokens,
              int box_rows, int box_width);

// For loading a SharedTile, whole or in boxes of `box_rows`.
template <class Tile>
Status describe(TensorMap& map, const TokenArray& array, int batch, const Tokens& tokens,
                int box_rows = Tile::kHeight) {
  return encode(map, array, batch, tokens, box_rows, Tile::kPanelWidth);
}

template <class Stages>
Status describe_bias(BiasSource& source, const Attention& attention) {
  source.is_staged = can_stage_bias(attention);
  if (!source.is_staged) return {};
  const BiasView& bias = attention.score.bias;
  using Tile = typename Stages::Tile;
  source.query_mask = bias.queries > 1 ? ~0 : 0;
  source.box_rows = bias.queries > 1 ? Tile::kHeight : 1;
  return describe<Tile>(source.map, {bias.data, bias.queries, 1, bias.keys},
                        bias.batch * bias.heads, {}, source.box_rows);
}

// `ragged` has lengths if the sequences follow one another in one batch entry.
template <int kWidth>
Status describe_result(Destination& destination, const TokenArray& result, int batch,
                       const Tokens& ragged = {}) {
  destination.array = result;
  destination.is_ragged = ragged.lengths;
  return result.data ? describe<WarpTile<kWidth>>(destination.map, result, batch, ragged)
                     : Status{};
}

}  // namespace jaxflash::cuda::sm90
