#pragma once

#include <string>
#include <utility>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::autograd {

/// The graph behind `outputs` in Graphviz's DOT language, with each op's shapes and the bytes that
/// it saved for backward. `names` label leaves, as `model->named_parameters()` would.
std::string to_dot(const std::vector<Tensor>& outputs,
                   const std::vector<std::pair<std::string, Tensor>>& names = {});

}  // namespace shardgrad::autograd
