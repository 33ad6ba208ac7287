#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardgrad/optim/adam.h"

namespace shardgrad::optim {

/// The settings of one group of matrices under `Muon`.
struct MuonOptions {
  /// The learning rate, before `adjust_lr` scales it for each matrix.
  double lr = 1e-3;
  /// Each step multiplies the weights by `1 - lr * weight_decay`, as AdamW does.
  double weight_decay = 0.1;
  /// How much of the running mean of the gradient is kept at each step.
  double momentum = 0.95;
  /// Looks ahead: blends the gradient into the running mean once more before orthogonalising.
  bool nesterov = true;
  /// The a, b and c of a Newton-Schulz step, X = aX + (bG + cG²) X, where G = X Xᵀ.
  std::array<double, 3> ns_coefficients = {3.4445, -4.7750, 2.0315};
  /// A matrix is first divided by its norm, or by this if that is smaller.
  double eps = 1e-7;
  /// The number of Newton-Schulz steps, below 100.
  std::int64_t ns_steps = 5;
  /// "original" scales a matrix's rate by sqrt(max(1, rows / columns)). "match_rms_adamw" scales it
  /// by 0.2 sqrt(max(rows, columns)), so that AdamW's rate and weight decay suit.
  std::string adjust_lr = "original";
  /// Orthogonalises in bfloat16, as PyTorch does. Otherwise it uses at least float32.
  bool bf16 = false;
};

/// Moves each matrix by its momentum, orthogonalised by Newton-Schulz steps, as `torch.optim.Muon`
/// does. Orthogonalising needs the whole matrix, so one of the ranks that hold it does the work for
/// the others, and `step` is a collective under every strategy.
class Muon : public detail::WithAdamGroups {
 public:
  explicit Muon(std::vector<Tensor> matrices, const MuonOptions& options = {});

  /// Adds matrices with their own options. Throws for a parameter that is not two-dimensional.
  void add_param_group(std::vector<Tensor> matrices, const MuonOptions& options);
  /// Adds parameters that get AdamW's update instead, such as embeddings, gains and biases.
  void add_adamw_group(std::vector<Tensor> params, const AdamOptions& options);
  /// Updates the groups of both kinds. Every rank must call it.
  void step() override;

 private:
  void update_matrices(const ParamGroup& group, const MuonOptions& fixed);

  std::map<std::size_t, MuonOptions> matrix_groups_;  // by index among all groups
};

}  // namespace shardgrad::optim
