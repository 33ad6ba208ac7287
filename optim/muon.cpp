#include "shardgrad/optim/muon.h"

#include <algorithm>
#include <cmath>

#include "shardgrad/autograd/modes.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/half.h"
#include "shardgrad/core/trace.h"
#include "shardgrad/optim/whole_matrices.h"

namespace shardgrad::optim {
namespace {

/// Brings all singular values near 1, and keeps the singular vectors.
Tensor orthogonalise(const Tensor& matrix, const std::array<double, 3>& coefficients, double steps,
                     double eps) {
  const TraceScope span("Newton-Schulz", "optimizer");
  const auto [a, b, c] = coefficients;
  // The Gram matrix of the shorter side is the cheaper one.
  const bool tall = matrix.size(0) > matrix.size(1);
  const Tensor length = clamp(norm(matrix.to(detail::compute_type(matrix.dtype()))), eps, {});
  // With an eps of 0, a zero gradient must still give zeros.
  Tensor x = (matrix / where(length == 0, 1, length)).to(matrix.dtype());
  for (int step = 0; step < static_cast<int>(steps); ++step) {
    const Tensor gram = tall ? matmul(x.transpose(0, 1), x) : matmul(x, x.transpose(0, 1));
    const Tensor polynomial = matmul(gram, gram).mul_(c).add_(gram, b);
    x = (tall ? matmul(x, polynomial) : matmul(polynomial, x)).add_(x, a);
  }
  return x;
}

double rate_factor(const std::string& adjust_lr, const Shape& shape) {
  const auto rows = static_cast<double>(shape[0]);
  const auto columns = static_cast<double>(shape[1]);
  return adjust_lr == "original" ? std::sqrt(std::max(1.0, rows / columns))
                                 : 0.2 * std::sqrt(std::max(rows, columns));
}

}  // namespace

Muon::Muon(std::vector<Tensor> matrices, const MuonOptions& options)
    : WithAdamGroups({"momentum_buffer"}, true) {
  add_param_group(std::move(matrices), options);
}

void Muon::add_param_group(std::vector<Tensor> matrices, const MuonOptions& options) {
  using detail::check;
  for (const Tensor& matrix : matrices) {
    check(matrix.dim() == 2 && matrix.full_shape().numel() > 0,
          "Muon: a parameter of shape {} is not a matrix; give it to add_adamw_group",
          matrix.full_shape());
  }
  check(options.adjust_lr == "original" || options.adjust_lr == "match_rms_adamw",
        "Muon: adjust_lr must be original or match_rms_adamw, got '{}'", options.adjust_lr);
  check(options.momentum < 1 && options.ns_steps < 100,
        "Muon: momentum must be below 1 and ns_steps below 100, got {} and {}", options.momentum,
        options.ns_steps);
  check(std::ranges::all_of(options.ns_coefficients, [](double c) { return std::isfinite(c); }),
        "Muon: ns_coefficients must be finite");
  add_group({std::move(matrices),
             {{"lr", options.lr},
              {"weight_decay", options.weight_decay},
              {"momentum", options.momentum},
              {"nesterov", options.nesterov ? 1 : 0},
              {"eps", options.eps},
              {"ns_steps", static_cast<double>(options.ns_steps)}}});
  matrix_groups_[group_count() - 1] = options;
}

void Muon::add_adamw_group(std::vector<Tensor> params, const AdamOptions& options) {
  add_adam_group(std::move(params), options);
}

void Muon::step() {
  const TraceScope span("Muon", "optimizer");
  const Autocast as_given(float32);
  for (std::size_t index = 0; index < group_count(); ++index) {
    const auto found = matrix_groups_.find(index);
    found == matrix_groups_.end() ? update_adam_group(param_group(index), {})
                                  : update_matrices(param_group(index), found->second);
  }
}

void Muon::update_matrices(const ParamGroup& group, const MuonOptions& fixed) {
  const std::map<std::string, double>& settings = group.settings;
  const double lr = settings.at("lr");
  const double momentum = settings.at("momentum");
  // If another rank's part of a matrix has a gradient and this rank's has none, it counts as zeros.
  const auto blend = [&](const Tensor& average, const Tensor& parameter) {
    const Tensor grad = gradient_of(parameter);
    return grad.defined() ? average.mul_(momentum).add_(grad, 1 - momentum)
                          : average.mul_(momentum);
  };
  const auto prepare = [&](const Tensor& parameter) {
    State& state = state_of(parameter);
    ++state.step;
    blend(state.slots[0], parameter);
  };
  const auto direction = [&](const Tensor& parameter) {
    const Tensor& average = state_of(parameter).slots[0];
    const Tensor own = settings.at("nesterov") != 0 ? blend(average.clone(), parameter) : average;
    // The momentum may be on the host, which would be slow at the products that follow.
    return (fixed.bf16 ? own.to(bfloat16) : own).to(parameter.device());
  };
  const auto transform = [&](const Tensor& whole) {
    return orthogonalise(whole, fixed.ns_coefficients, settings.at("ns_steps"), settings.at("eps"));
  };
  const auto update = [&](const Tensor& parameter, const Tensor& orthogonal) {
    const Tensor value = begin_update(parameter);
    value.mul_(1 - lr * settings.at("weight_decay"));
    value.add_(orthogonal.to(value.device()),
               -lr * rate_factor(fixed.adjust_lr, parameter.full_shape()));
    end_update(parameter, value);
  };
  detail::transform_whole_matrices(group.params, {prepare, direction, transform, update});
}

}  // namespace shardgrad::optim
