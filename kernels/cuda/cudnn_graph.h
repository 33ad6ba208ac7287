#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/core/dtype.h"
#include "shardgrad/core/shape.h"
#include "shardgrad/kernels/windows.h"

struct cudnnContext;  // NOLINT(readability-identifier-naming)

// Attention and convolution as cuDNN graphs. This hides NVIDIA's front end, which is slow to
// compile and optional. Whatever cannot be done throws an Error that says why.
namespace shardgrad::kernels::cuda {

/// The shape and strides of a tensor [batch, heads, positions, features].
struct HeadsLayout {
  /// As [batch, positions, heads, features] in memory.
  static HeadsLayout by_position(const Shape& shape) {
    const std::int64_t position = shape[1] * shape[3];
    return {shape, {shape[2] * position, shape[3], position, 1}};
  }
  bool operator==(const HeadsLayout&) const = default;

  Shape shape;
  Shape strides;
};

/// All that a graph depends on. The output and its gradient are laid out by position. The
/// statistics are a contiguous float32 [batch, heads, queries].
struct AttentionLayout {
  bool operator==(const AttentionLayout&) const = default;

  DType dtype;
  HeadsLayout query;
  HeadsLayout key;
  HeadsLayout value;
  float scale;
  bool causal;
  bool packed = false;

  HeadsLayout gradient_of(const HeadsLayout& input) const {
    return packed ? input : HeadsLayout::by_position(input.shape);
  }
};

enum class AttentionPass : std::uint8_t { forward, backward, deterministic_backward };

/// The card that graphs are made for.
struct CudnnTarget {
  int compute_capability;
  cudnnContext* handle = nullptr;
  /// In place of a handle, cuDNN's JSON description of a card: enough to check graphs without one.
  std::string profile;
};

/// Loads cuDNN, and makes a handle that queues on the card's stream and is never destroyed.
CudnnTarget open_cudnn(detail::Gpu& gpu);

class CudnnGraph {
 public:
  /// Each succeeds if cuDNN has an engine for the graph.
  static std::unique_ptr<CudnnGraph> make(const CudnnTarget& target, const AttentionLayout& layout,
                                          AttentionPass pass);
  /// Its results repeat bit for bit, and only with `tf32` may it round float32 operands.
  static std::unique_ptr<CudnnGraph> make(const CudnnTarget& target,
                                          const ConvolutionProblem& problem, ConvolutionPass pass,
                                          bool tf32);
  virtual ~CudnnGraph() = default;

  /// Compiles the kernels, unless that has been done, and returns the bytes of their workspace.
  virtual std::int64_t compile() = 0;
  /// Attention takes the query, key, value, output and statistics; backward, also the gradients of
  /// the output, query, key and value. A convolution takes a contiguous x, weight and output. Each
  /// starts on a multiple of 16 bytes.
  virtual void run(std::span<void* const> tensors, void* workspace) = 0;
};

}  // namespace shardgrad::kernels::cuda
