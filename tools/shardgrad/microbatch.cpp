#include "microbatch.h"

#include <algorithm>
#include <cmath>

namespace tools {

Microbatch::Microbatch(const Setup& setup, double samples, bool copies_weights)
    : setup_(setup),
      samples_(samples),
      tokens_(samples * std::ceil(setup.context / setup.cp)),
      stream_tokens_(setup.sequence_parallel ? tokens_ / setup.tp : tokens_),
      weight_copy_(copies_weights ? 2 : 0) {}

double Microbatch::chunk() const {
  const double least = setup_.on_cards ? 4096 / element_ : 512;
  const double most = std::max(least, std::floor(0x1p24 / (gpt_.vocab * setup_.tp)));
  if (tokens_ <= most || tokens_ * element_ <= 4 * gpt_.width) return 0;
  return std::ceil(tokens_ / std::ceil(tokens_ / most));
}

// Ranks that cannot divide the heads of keys and values repeat them for every head of queries.
double Microbatch::keys_kept() const {
  return gpt_.shares_keys && gpt_.key_heads > 1 ? gpt_.queries * setup_.tp : gpt_.keys;
}

double Microbatch::block() const {
  double features = 2 * gpt_.queries + 2 * keys_kept() + (gpt_.is_gpt2 ? 2 : 3) * gpt_.hidden;
  if (gpt_.has_head_norms) features += gpt_.queries + gpt_.keys;
  const double rotations = setup_.cp > 1 && !gpt_.is_gpt2 ? 8 * gpt_.queries / gpt_.heads : 0;
  return stream_tokens_ * (2 * gpt_.width * (stream_element_ + element_) + 16) +
         tokens_ * (features * element_ + 8 * gpt_.heads + rotations) + weight_copy_ * gpt_.block;
}

double Microbatch::block_left() const {
  if (!setup_.recompute) return block();
  const double input = stream_tokens_ * gpt_.width * stream_element_;
  if (!setup_.selective) return input;
  const double products = 2 * gpt_.queries + 2 * gpt_.keys + (gpt_.is_gpt2 ? 1 : 2) * gpt_.hidden;
  return input + (tokens_ * products + 2 * stream_tokens_ * gpt_.width) * element_ +
         8 * tokens_ * gpt_.heads;
}

double Microbatch::blocks() const {
  const double rotary_tables = gpt_.is_gpt2 ? 0
                                            : 4 * std::exp2(std::ceil(std::log2(setup_.context))) *
                                                  gpt_.queries / gpt_.heads;
  const double ids = 24 * samples_ * setup_.context;
  return gpt_.layers * block_left() + rotary_tables + ids;
}

double Microbatch::separate_head_gradient() const {
  return chunk() > 0 || setup_.cp > 1 ? 4 * gpt_.vocab * gpt_.width : 0;
}

double Microbatch::head_forward() const {
  const double gathered = setup_.sequence_parallel ? tokens_ * gpt_.width * element_ : 0;
  const double inputs = stream_tokens_ * gpt_.width * (stream_element_ + element_) + gathered +
                        weight_copy_ * gpt_.vocab * gpt_.width;
  if (chunk() == 0) return blocks() + inputs + tokens_ * gpt_.vocab * element_;
  return blocks() + inputs + chunk() * gpt_.vocab * element_ +
         4 * gpt_.width * (tokens_ + gpt_.vocab);
}

double Microbatch::head_backward() const {
  if (chunk() == 0) return head_forward() + tokens_ * gpt_.width * element_;
  return blocks() + gpt_.width * (stream_tokens_ * stream_element_ + tokens_ * (4 + element_));
}

// The peak within one block's backward: all that the block has saved, plus the temporary memory of
// its feed-forward network or of its attention, whichever is larger.
double Microbatch::in_one_block() const {
  const double stream = stream_tokens_ * gpt_.width * stream_element_;
  const double whole = tokens_ * gpt_.width * element_;
  const double hidden = tokens_ * gpt_.hidden * element_;
  const double feed_forward = setup_.sequence_parallel ? std::max(2 * whole, whole + hidden)
                                                       : hidden + (setup_.half ? whole : 0);

  const double freed =
      (gpt_.is_gpt2 ? 2 : 3) * hidden + stream_tokens_ * gpt_.width * (stream_element_ + element_);
  const double keys = gpt_.shares_keys ? gpt_.queries : gpt_.keys;
  double attention = (2 * gpt_.queries + 2 * keys) * element_;
  // The ring holds two ranks' keys and values and their gradients, and one block's terms.
  if (setup_.cp > 1)
    attention += 4 * keys * (element_ + 4) + (gpt_.queries + 2 * keys) * element_ / 2 +
                 (setup_.half ? 4 * gpt_.queries : 0);
  // A recomputed block gathers its inputs while the gradient of its output is still held.
  const double again =
      setup_.sequence_parallel && setup_.recompute && !setup_.selective ? whole : 0;
  return block() + stream + again + std::max(feed_forward, tokens_ * attention - freed);
}

double Microbatch::block_backward() const { return blocks() - block_left() + in_one_block(); }

double Microbatch::embedding_backward() const {
  // The embedding's output exists whole, and so does its gradient.
  const double copies = setup_.cp > 1 || setup_.tp > 1 ? 2.5 : 1;
  const double embedding = copies * samples_ * setup_.context * gpt_.width * stream_element_;
  return blocks() - gpt_.layers * block_left() + embedding;
}

Microbatch::Messages Microbatch::tensor_messages() const {
  if (setup_.tp == 1) return {};
  // These counts are in halves of an all-reduce, that is, in gathers and reduce-scatters. Each
  // layer that is split by columns needs an all-reduce for its input's gradient.
  const double by_columns = gpt_.is_gpt2 ? 2 : 5;
  const bool halves = setup_.sequence_parallel;
  const double forward = halves ? by_columns + 2 : 4;
  const double backward = 2 * by_columns + (halves ? 2 : 0);
  const double again = !setup_.recompute   ? 0
                       : !setup_.selective ? forward
                       : halves            ? by_columns
                                           : 0;
  const double count = gpt_.layers * (forward + again + backward) + (halves ? 6 : 4);
  return {count * tokens_ * gpt_.width * element_ * (setup_.tp - 1) / setup_.tp,
          halves ? count : count / 2};
}

Microbatch::Messages Microbatch::ring_messages() const {
  if (setup_.cp == 1) return {};
  const double passes = (setup_.cp - 1) * (setup_.recompute && !setup_.selective ? 3 : 2);
  const double keys = gpt_.shares_keys && gpt_.key_heads > 1 ? gpt_.queries : gpt_.keys;
  const double embedding = (setup_.cp - 1) * tokens_ * gpt_.width * stream_element_;
  return {gpt_.layers * tokens_ * 2 * keys * (passes * element_ + setup_.cp * 4) + embedding,
          gpt_.layers * (passes + setup_.cp) + 1};
}

}  // namespace tools
