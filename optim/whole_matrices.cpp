#include "shardgrad/optim/whole_matrices.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/split/tag.h"

// The ranks that hold a matrix form a grid, with one axis for each group that copies or divides it.
// One of them is its owner. The parts travel to the owner along one axis after another, and the
// result goes back the same way. Nothing is added on the way, so the route changes no bit.
namespace shardgrad::detail {
namespace {

/// A rank takes on about this many elements at a time, or else one matrix.
constexpr std::int64_t elements_per_round = std::int64_t{1} << 22;
constexpr const char* matrix_parts = "parts of the optimizer's matrices";

/// One matrix on its way to its owner or back.
struct Transit {
  Tensor parameter;
  std::int64_t owner;  // its coordinates are the digits of this number, the first axis's lowest
  Tensor values;       // flat: what this rank has of it by now
};

struct Axis {
  std::shared_ptr<ShardGroup> group;
  bool copies;  // its ranks have the same elements, and not different ones

  std::int64_t rank_of(const Transit& matrix) const { return matrix.owner % group->size(); }
  bool operator==(const Axis&) const = default;
};
using Grid = std::vector<Axis>;

/// The axes of the ranks that hold a parameter. Axes of copies come first, so that only one copy's
/// parts are gathered.
Grid grid_of(const Tensor& parameter) {
  Grid grid;
  if (is_elsewhere(parameter)) return grid;
  for (const auto& group : impl_of(parameter).copies) grid.push_back({group, true});
  if (const Placement* placement = find_placement(parameter)) {
    for (const auto& group : placement->groups) {
      if (group != placement->stages) grid.push_back({group, false});
    }
  }
  std::erase_if(grid, [](const Axis& axis) { return axis.group->size() == 1; });
  return grid;
}

/// Sends each rank its pieces, and returns the pieces that each rank sent here.
std::vector<std::vector<Tensor>> swap_pieces(ShardGroup& group,
                                             const std::vector<std::vector<Tensor>>& to_rank,
                                             const Tensor& none) {
  std::vector<Tensor> pieces{none};
  std::vector<std::int64_t> lengths;
  std::vector<std::int64_t> piece_counts;
  std::vector<std::int64_t> element_counts;
  for (const std::vector<Tensor>& own : to_rank) {
    piece_counts.push_back(std::ssize(own));
    element_counts.push_back(0);
    for (const Tensor& piece : own)
      element_counts.back() += lengths.emplace_back(pieces.emplace_back(piece).numel());
  }
  const std::vector<Array> their_lengths =
      group.exchange_unequal(array_of(from_data(lengths)), piece_counts, matrix_parts);
  const std::vector<Array> values =
      group.exchange_unequal(array_of(cat(pieces)), element_counts, matrix_parts);
  std::vector<std::vector<Tensor>> from_rank(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    std::int64_t first = 0;
    for (const std::int64_t length : wrap(their_lengths[rank]).to_vector<std::int64_t>())
      from_rank[rank].push_back(
          wrap(values[rank].narrow(0, std::exchange(first, first + length), length)));
  }
  return from_rank;
}

/// How many rows the ranks' pieces have when they are joined side by side. A shard, or a block of
/// rows from tensor parallelism, is one run of elements and counts as one row. A block of columns
/// has all the matrix's rows.
std::int64_t rows_of_pieces(const Tensor& parameter, const Axis& axis) {
  const bool by_columns =
      split::is_along(parameter, 1) && split::of(parameter)->group == axis.group;
  return by_columns ? parameter.size(0) : 1;
}

/// Joins the ranks' pieces of the matrices that stay with this rank. Returns the pieces' widths.
std::vector<std::vector<std::int64_t>> join_pieces(const Axis& axis,
                                                   const std::vector<Transit>& matrices,
                                                   std::vector<Transit>& own, const Tensor& none) {
  std::vector<std::vector<Tensor>> pieces(axis.group->size());
  for (const Transit& matrix : matrices) pieces[axis.rank_of(matrix)].push_back(matrix.values);
  pieces = swap_pieces(*axis.group, pieces, none);
  std::vector<std::vector<std::int64_t>> widths(own.size());
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::int64_t rows = rows_of_pieces(own[i].parameter, axis);
    std::vector<Tensor> blocks;
    blocks.reserve(pieces.size());
    for (const std::vector<Tensor>& from : pieces)
      blocks.push_back(from[i].view({rows, widths[i].emplace_back(from[i].numel() / rows)}));
    own[i].values = cat(blocks, 1).flatten();
  }
  return widths;
}

/// Undoes `join_pieces`: every matrix gets this rank's piece of its result.
void return_pieces(const Axis& axis, std::vector<Transit>& matrices,
                   const std::vector<Transit>& own,
                   const std::vector<std::vector<std::int64_t>>& widths, const Tensor& none) {
  std::vector<std::vector<Tensor>> pieces(axis.group->size());
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::int64_t rows = rows_of_pieces(own[i].parameter, axis);
    const std::vector<Tensor> blocks =
        own[i].values.view({rows, own[i].values.numel() / rows}).split_with_sizes(widths[i], 1);
    for (std::size_t rank = 0; rank < blocks.size(); ++rank)
      pieces[rank].push_back(blocks[rank].flatten());
  }
  pieces = swap_pieces(*axis.group, pieces, none);
  std::vector<std::size_t> taken(pieces.size());
  for (Transit& matrix : matrices)
    matrix.values = pieces[axis.rank_of(matrix)][taken[axis.rank_of(matrix)]++];
}

/// Gives every copy the values that one of them has worked out.
void share_results(const Axis& axis, std::vector<Transit>& matrices,
                   const std::vector<Transit>& own, const Tensor& none) {
  std::vector<Tensor> results{none};
  for (const Transit& matrix : own) results.push_back(matrix.values);
  const Array all = axis.group->gather_unequal(array_of(cat(results)), matrix_parts);
  std::int64_t first = 0;
  for (int rank = 0; rank < axis.group->size(); ++rank) {
    for (Transit& matrix : matrices) {
      if (axis.rank_of(matrix) != rank) continue;
      matrix.values = wrap(all.narrow(0, first, matrix.values.numel()));
      first += matrix.values.numel();
    }
  }
}

/// Replaces each matrix's values by this rank's part of the result. All the ranks of the first axis
/// call this with the same matrices.
void transform_along(std::span<const Axis> axes, std::vector<Transit>& matrices,
                     const MatrixUpdate& update) {
  if (axes.empty()) {
    for (auto& [parameter, owner, values] : matrices)
      values = update.transform(values.view(parameter.full_shape())).flatten();
  }
  if (axes.empty() || matrices.empty()) return;
  const Axis& axis = axes.front();
  // A rank that has nothing to send must still name the dtype and the device.
  const Tensor none = matrices[0].values.slice(0, 0, 0);
  std::vector<Transit> own;
  for (const Transit& matrix : matrices) {
    if (axis.rank_of(matrix) == axis.group->rank())
      own.push_back({matrix.parameter, matrix.owner / axis.group->size(), matrix.values});
  }
  if (axis.copies) {
    transform_along(axes.subspan(1), own, update);
    return share_results(axis, matrices, own, none);
  }
  const auto widths = join_pieces(axis, matrices, own, none);
  transform_along(axes.subspan(1), own, update);
  return_pieces(axis, matrices, own, widths, none);
}

/// The work of a product of the matrix with its transpose.
double cost_of(const Tensor& parameter) {
  const Shape shape = parameter.full_shape();
  return static_cast<double>(shape.numel()) * static_cast<double>(std::min(shape[0], shape[1]));
}

/// Hands the matrices out, the costliest first and each to the rank with the least to do. Working
/// in rounds limits the memory that whole matrices take.
void transform_in_rounds(const Grid& grid, const std::vector<Tensor>& parameters,
                         const MatrixUpdate& update) {
  std::int64_t ranks = 1;
  for (const Axis& axis : grid) ranks *= axis.group->size();
  std::multimap<double, Tensor, std::greater<>> by_cost;
  for (const Tensor& parameter : parameters) by_cost.emplace(cost_of(parameter), parameter);
  for (auto next = by_cost.begin(); next != by_cost.end();) {
    std::vector<Transit> round;
    std::vector<double> loads(ranks);
    for (std::int64_t elements = 0;
         next != by_cost.end() &&
         (std::ssize(round) % ranks != 0 || elements < ranks * elements_per_round);
         ++next) {
      const auto idlest = std::ranges::min_element(loads);
      const auto& [cost, parameter] = *next;
      *idlest += cost;
      elements += parameter.full_shape().numel();
      round.push_back({parameter, idlest - loads.begin(), update.part(parameter).flatten()});
    }
    transform_along(grid, round, update);
    for (const auto& [parameter, owner, values] : round)
      update.finish(parameter, values.view(parameter.local().shape()));
  }
}

/// Whether each flag is set on any rank of the grid.
std::vector<bool> set_anywhere(const Grid& grid, const std::vector<bool>& flags) {
  const Tensor votes = from_data(flags).to(int64);
  for (const Axis& axis : grid) axis.group->sum_over_ranks(array_of(votes));
  return (votes > 0).to_vector<bool>();
}

/// Whether the ranks that hold copies have equal gradients. They do unless the program has kept the
/// gradients apart, as under `no_sync`.
bool copies_agree(const Grid& grid, const std::vector<Tensor>& parameters,
                  const std::vector<bool>& active, const MatrixUpdate& update) {
  std::vector<Tensor> checksums;
  const TensorOptions options{.dtype = float32, .device = parameters[0].device()};
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor part =
        active[i] ? update.part(parameters[i]).flatten() : full({1}, INFINITY, options);
    checksums.push_back(arange(1, part.numel() + 1, 1, options).mul_(part.to(float32)).sum());
  }
  const Tensor own = stack(checksums).to(cpu);
  bool differ = false;
  for (const Axis& axis : grid) {
    if (!axis.copies) continue;
    const Tensor all = wrap(axis.group->gather_unequal(array_of(own), "the optimizer's checksums"));
    differ = differ || any(all.view({axis.group->size(), own.numel()}) != own).item<bool>();
  }
  return !set_anywhere(grid, {differ})[0];
}

void transform_on_grid(const Grid& grid, const std::vector<Tensor>& parameters,
                       const MatrixUpdate& update) {
  Grid one_copy = grid;
  std::erase_if(one_copy, [](const Axis& axis) { return axis.copies; });
  std::vector<bool> active;
  active.reserve(parameters.size());
  for (const Tensor& parameter : parameters) active.push_back(parameter.grad().defined());
  active = set_anywhere(one_copy, active);

  std::vector<Tensor> held;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!active[i]) continue;
    update.prepare(parameters[i]);
    // Another stage's parameter has no elements here, but keeps the same entries of state.
    is_elsewhere(parameters[i]) ? update.finish(parameters[i], update.part(parameters[i]))
                                : held.push_back(parameters[i]);
  }
  const bool shared = grid == one_copy || copies_agree(grid, parameters, active, update);
  transform_in_rounds(shared ? grid : one_copy, held, update);
}

}  // namespace

void transform_whole_matrices(const std::vector<Tensor>& parameters, const MatrixUpdate& update) {
  // Group the parameters that can travel in one message. The groups are in order of appearance,
  // which is the same on all their ranks.
  using Kind = std::tuple<Grid, DType, Device>;
  std::vector<std::pair<Kind, std::vector<Tensor>>> kinds;
  for (const Tensor& parameter : parameters) {
    const Kind kind{grid_of(parameter), parameter.local().dtype(), parameter.device()};
    auto known =
        std::ranges::find_if(kinds, [&](const auto& other) { return other.first == kind; });
    if (known == kinds.end()) known = kinds.insert(known, {kind, {}});
    known->second.push_back(parameter);
  }
  for (const auto& [kind, alike] : kinds) transform_on_grid(std::get<Grid>(kind), alike, update);
}

}  // namespace shardgrad::detail
