#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardgrad/optim/adam.h"

namespace shardgrad::optim {

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  std::int64_t ns_steps = 5;
  /// "original" scales a matrix's rate by sqrt(max(1, rows / columns)). "match_rms_adamw" scales it
  /// by 0.2 sqrt(max(rows, columns)), so that AdamW's rate and weight decay suit.
  std::string adjust_lr = "original";
  /// Orthogonalises in bfloat16, as PyTorch does, and not in the gradient's precision or float32.
  bool bf16 = false;
};

/// As torch.optim.Muon: each matrix moves by its momentum, orthogonalised by Newton-Schulz steps.
/// That needs the whole matrix, so one of the ranks that hold it does it for the others, and `step`
/// is a collective under every strategy.
class Muon : public detail::WithAdamGroups {
 public:
  explicit Muon(std::vector<Tensor> matrices, const MuonOptions& options = {});

  void add_param_group(std::vector<Tensor> matrices, const MuonOptions& options);
  /// For the rest of the model, such as embeddings, gains and biases.
  void add_adamw_group(std::vector<Tensor> params, const AdamOptions& options);
  void step() override;

 private:
  void update_matrices(const ParamGroup& group, const MuonOptions& fixed);

  std::map<std::size_t, MuonOptions> matrix_groups_;  // by index among all groups
};

}  // namespace shardgrad::optim
