#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "shardgrad/core/array.h"
#include "shardgrad/core/philox.h"
#include "shardgrad/core/scalar.h"
#include "shardgrad/kernels/functors.h"
#include "shardgrad/kernels/windows.h"

// Every kernel, as the struct of its arguments; `launch` runs one. Callers check shapes and
// allocate outputs. Arrays are contiguous unless a comment says otherwise, may be of any floating
// type, and are computed on in their `compute_type`. An optional array may be undefined.
namespace shardgrad::kernels {

using detail::Array;

/// An output that is either overwritten or added to, so a gradient needs no zero-filled buffer.
struct Sink {
  Array array;
  bool accumulate = false;
};

/// For optional arguments.
inline const Sink none;

/// An input of `Map`: an array or a number.
struct Operand {
  Operand(const Array& value) : array(&value) {}
  Operand(Scalar value) : scalar(value) {}

  const Array* array = nullptr;
  Scalar scalar = 0;
};

/// out = function(inputs...). Any strides and dtypes; the inputs broadcast to the output's shape.
struct Map {
  functor::Any function;
  std::initializer_list<Operand> inputs;
  const Array& out;
};

/// Sums [outer, n, inner] over n. The order of the additions does not depend on the threads.
struct Sum {
  const Array& x;
  const Sink& out;
};

/// Adds the squares of all elements to `total`, a float64 scalar.
struct SumOfSquares {
  std::span<const Array> arrays;
  const Array& total;
};

/// Adds the same squares to `bins`, the int64 counts that square_bins.h explains.
struct BinSquares {
  std::span<const Array> arrays;
  const Array& bins;
};

/// Multiplies every element by `factor`, a float64 scalar.
struct Scale {
  std::span<const Array> arrays;
  const Array& factor;
};

/// The places of the k largest or smallest values of each row, best first; the first wins a tie,
/// and NaN counts as the largest, or with `nan_wins` as the best.
struct TopK {
  const Array& x;        // [rows, n]
  const Array& indices;  // [rows, k]
  bool largest = true;
  bool nan_wins = false;
};

enum class Epilogue : std::uint8_t { identity, relu, gelu_tanh };

/// out = activation(a b + bias), for matrices or equal batches of them. `a` and `b` have any
/// strides and one dtype.
struct Matmul {
  const Array& a;
  const Array& b;
  const Sink& out;

  // The rest is optional, and only for single matrices. The next three need `out` to be
  // overwritten.
  const Array& bias = none.array;  // one value per column
  Epilogue activation = Epilogue::identity;
  const Array& pre_activation = none.array;  // like `out`; with gelu_tanh, for its backward
  const Sink& a_row_sums = none;             // a bias's gradient, if `out` is its weight's
};

/// One pass of a convolution, for problems that `can_convolve` accepts. All arrays have the
/// problem's dtype, and the one that is written is newly allocated.
struct Convolution {
  const ConvolutionProblem& problem;
  ConvolutionPass pass;
  const Array& x;  // each of these three, or its gradient
  const Array& weight;
  const Array& out;
  const Array& bias = none.array;  // optional, for the pass `out`
};

/// The largest element of each window, or without `places` the sum of its elements.
struct Pool {
  Windows windows;
  const Array& x;       // [planes, height × width]
  const Array& out;     // [planes, windows]
  const Array& places;  // int32, like `out`: where in its plane each largest element lies
};

struct PoolBackward {
  Windows windows;
  const Array& grad;
  const Array& places;
  const Array& x_grad;
};

/// out[o, j, i] = source[o, index[o, j, i], i]. The index is int64 and may be expanded.
struct Gather {
  const char* op;  // for the error about an index out of range
  const Array& source;
  const Array& index;
  const Array& out;
};

/// out[o, index[o, j, i], i] += source[o, j, i], in the order of j.
struct ScatterAdd {
  const char* op;
  const Array& source;
  const Array& index;
  const Array& out;
};

enum class Distribution : std::uint8_t {
  uniform,    // in [a, b)
  normal,     // mean a, standard deviation b
  integer,    // in [a, b), at most 2^32 apart
  bernoulli,  // 1 with probability a
};

/// Element i of `out` is number `key.offset + i` of the key's sequence.
struct Random {
  Distribution distribution;
  double a;
  double b;
  detail::RandomKey key;
  const Array& out;
};

/// LayerNorm over rows, or RMSNorm when not `centred`.
struct Norm {
  const Array& x;       // [rows, n]
  const Array& weight;  // optional
  const Array& bias;    // optional
  const Array& out;
  const Array& stats;  // [rows, 2], in the compute type: mean and reciprocal deviation
  double eps;
  bool centred;
};

struct NormBackward {
  const Array& grad;
  const Array& x;
  const Array& weight;
  const Array& stats;
  const Sink& x_grad;  // each optional
  const Sink& weight_grad;
  const Sink& bias_grad;
  bool centred;
};

/// Turns features i and i + n of each head as a pair.
struct Rotate {
  const Array& x;        // [batch, positions, heads, 2n]; any strides but the last
  const Array& cosines;  // [positions, n], in the compute type
  const Array& sines;
  const Array& out;
  bool backwards;
};

/// Softmax over rows, or its logarithm.
struct Softmax {
  const Array& x;  // [rows, n]
  const Array& out;
  bool log;
};

struct SoftmaxBackward {
  const Array& grad;
  const Array& out;
  const Array& x_grad;
  bool log;
};

struct CrossEntropyProblem {
  const Array& logits;   // [rows, classes]; on a GPU, there may be gaps between the rows
  const Array& targets;  // [rows], int64
  const Array& stats;    // [rows, 2], in the compute type: written forward, read backward
  std::int64_t ignore_index;
  double label_smoothing;
};

struct CrossEntropy {
  CrossEntropyProblem problem;
  const Array& losses;  // [rows], in the compute type
};

struct CrossEntropyBackward {
  CrossEntropyProblem problem;
  const Array& grad;         // [rows], in the compute type
  const Array& logits_grad;  // laid out like the logits, which it may overwrite
  /// If not 0, the logits are one rank's part of this many classes, and a target out of range
  /// belongs to another rank.
  std::int64_t all_classes = 0;
};

/// Which random number decides the dropout of each score of attention.
struct ScoreNumbers {
  detail::RandomKey first;
  std::int64_t sample_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t query_stride = 0;

  SHARDGRAD_INLINE std::int64_t at(std::int64_t sample, std::int64_t head, std::int64_t query,
                                   std::int64_t key) const {
    return first.offset + sample * sample_stride + head * head_stride + query * query_stride + key;
  }
};

/// All arrays but `stats` are [batch, heads, positions, features], with any strides.
struct AttentionProblem {
  const Array& query;
  const Array& key;  // its number of heads divides the query's
  const Array& value;
  const Array& mask;   // optional, added to the scores; expanded to [batch, heads, queries, keys]
  const Array& out;    // written forward, read backward
  const Array& stats;  // also written forward; [batch, heads, queries, 2] in the compute type
  double scale;
  bool causal;
  double dropout;
  ScoreNumbers random;
  bool with_cudnn = false;

  /// If the query, key and value are the thirds of one dense array, as after a joint projection,
  /// how many elements apart they start; otherwise 0. Their gradients are then laid out alike.
  std::int64_t packing() const;
};

/// softmax(scale query keyᵀ + mask) value, without storing the scores.
struct Attention {
  AttentionProblem problem;
};

struct AttentionBackward {
  AttentionProblem problem;
  const Array& grad;
  const Array& query_grad;
  const Array& key_grad;
  const Array& value_grad;
};

/// One Adam or AdamW update of many tensors.
struct Adam {
  struct Slot {
    Array value;
    Array grad;
    Array mean;  // both moments are in the compute type
    Array square;
    std::int64_t step;  // from 1, counting those that were skipped
    Array skipped;      // optional; an int64 scalar that counts them
    Array rounded;      // optional; it gets the new value too, in 16 bits
  };
  std::span<const Slot> slots;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool decoupled;
  // Optional; a bool scalar. If it is true, nothing is updated and each `skipped` goes up by one.
  const Array& skip = none.array;
};

}  // namespace shardgrad::kernels
