#pragma once

#include "estimates.h"

namespace tools {

/// What one microbatch of a decoder keeps and sends on one rank, apart from the model's state.
/// `setup.gpt` is that rank's part of the model. docs/planning.md gives the formulas.
class Microbatch {
 public:
  /// `copies_weights` says whether products keep a 16-bit copy of their weights for backward.
  Microbatch(const Setup& setup, double samples, bool copies_weights);

  double tokens() const { return tokens_; }

  // Bytes at the moments at which a step may peak.

  double head_forward() const;
  /// This leaves out the gradient of the head's weight, which counts as the model's state or as
  /// `separate_head_gradient`.
  double head_backward() const;
  double block_backward() const;
  double first_block_backward() const {
    return block_backward() - (gpt_.layers - 1) * block_left();
  }
  double embedding_backward() const;
  /// The bytes that a block keeps from its forward until its backward.
  double block_left() const;
  /// The bytes of the head's weight gradient if it is first made in memory of its own, or else 0.
  double separate_head_gradient() const;

  /// Bytes that a rank sends in forward and backward, and in how many collectives.
  struct Messages {
    double bytes = 0;
    double count = 0;
  };
  Messages tensor_messages() const;
  Messages ring_messages() const;

 private:
  /// The targets in a chunk of the head's loss; 0 if it takes all at once.
  double chunk() const;
  double block() const;
  double blocks() const;
  double in_one_block() const;
  double keys_kept() const;

  const Setup& setup_;
  const DecoderShape& gpt_ = *setup_.gpt;
  double element_ = setup_.half ? 2 : setup_.bytes_per_param[0];
  double stream_element_ = setup_.half ? 4 : element_;  // the residual stream stays in fp32
  double samples_;
  double tokens_;
  double stream_tokens_;  // fewer under sequence parallelism
  double weight_copy_;
};

}  // namespace tools
