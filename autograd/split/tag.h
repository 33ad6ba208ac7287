#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "shardgrad/autograd/split.h"
#include "shardgrad/autograd/split/cut.h"
#include "shardgrad/autograd/tensor_impl.h"

// What a tensor knows about a group of ranks that compute one result together, and the
// differentiable moves between its parts and its whole. rules.h decides which an op needs.
namespace shardgrad::detail {

/// A tensor is either split along one dimension, or has been combined from the ranks' terms, as a
/// sum over a split dimension is. A tensor without a tag is whole.
struct Tag {
  /// Why a tensor is split. positions.h explains the last two.
  enum class Kind : std::uint8_t { features, sequence, context };

  std::shared_ptr<ShardGroup> group;

  std::int64_t dim = -1;  // negative for a combined tensor
  Cut cut;
  /// Set for a weight whose products are gathered at once, such as the one that makes logits.
  bool whole_products = false;

  /// The shape before the latest reshape, and the dimension that was split in it. Going back to
  /// that shape is then never in doubt.
  std::optional<std::pair<Shape, std::int64_t>> before_reshape;

  /// What this rank had before combining: for `s = h.sum()`, the sum of its own part. A program
  /// that goes on with `all_reduce(s)` must get the whole sum once, so collectives take the term.
  /// A gradient does not keep one, and hands over an equal share of its value instead.
  Tensor term;

  Kind kind = Kind::features;
  /// For split positions: what `shape()` returns, and the tag that this rank's part has in turn.
  Shape shown;
  std::shared_ptr<const Tag> inner;
  /// Set for a weight whose products are left split along this dimension, counted from the end.
  std::optional<std::int64_t> products_split_along;

  bool of_positions() const { return kind != Kind::features; }
  bool cuts_like(const Tag& other) const {
    return group == other.group && kind == other.kind && cut == other.cut;
  }
  bool splits_like(const Tag& other) const { return dim == other.dim && cuts_like(other); }
};

namespace split {

using Group = std::shared_ptr<ShardGroup>;

/// Null unless `x` is split. Of two splits this is the outer one, which ops deal with first.
const Tag* of(const Tensor& x);
bool is_along(const Tensor& x, std::int64_t dim);
/// The split along `dim`, be it the outer or the inner one; null if there is none.
const Tag* along(const Tensor& x, std::int64_t dim);
/// Null unless the outer split is one of positions.
const Tag* positions_of(const Tensor& x);
/// Null unless `tag`, or the one within it, splits features.
const Tag* features_in(const Tag* tag);
/// Whether context parallelism has split `x`.
bool in_context(const Tensor& x);
/// The tag of `x` without any term, for tensors that are split like it. Null if it is whole.
std::shared_ptr<const Tag> splits_of(const Tensor& x);
Shape whole_shape(const Tensor& x);
Shape whole_shape(Shape part, const Tag* tag);
/// Throws that `op` cannot do `what` with `x`, and says how to get on.
[[noreturn]] void refuse(std::string_view op, const Tensor& x, std::string_view what);

/// Gives a tag to a tensor that an op has just made, or to a parameter.
Tensor with_tag(Tensor x, std::shared_ptr<const Tag> tag);
Tensor with_split(Tensor x, const Group& group, std::int64_t dim, const Cut& cut);
Tensor with_term(const Tensor& x, const Group& group, Tensor term);
/// Tells the port of `x` how that is split: `requires_grad_` may have made it after the tag.
void mark_port(const Tensor& x);
/// Gives `base` the split of its `view`, into which a rank's part has been written, if the view has
/// all of that dimension. That is how a cache of keys comes to be split by heads.
void share_split(const Tensor& view, TensorImpl& base);
/// The same elements and history without the tag. A tag within that one stays.
Tensor untagged(const Tensor& x);

/// Programs may complete the sums around `matmul(h, weight)` with collectives of their own, and the
/// library must then not do so twice. Around a split layer they never do: there a sum is final.
enum class Sum : std::uint8_t { repeatable, final };

/// Whether all the ranks of `group` are among `members`.
bool includes(const std::vector<int>& members, const ShardGroup& group);
/// A whole `x` that each rank is about to use for its part, so backward sums the ranks' gradients.
Tensor enter(const Tensor& x, const Group& group, Sum sum = Sum::repeatable);
/// The sum of the ranks' terms. Each term's gradient is the sum's.
Tensor add_terms(const Tensor& term, const Group& group, Sum sum = Sum::repeatable);
/// The positions of dimension `dim` that this rank owns, without communication.
Tensor own_places(const Tensor& whole, std::int64_t dim, const Tag& tag);
/// The whole of which each rank has a `part`, which has no tag.
Tensor gathered(const Tensor& part, const Tag& tag);
/// A whole `x` as this rank needs it beside a tensor that `tag` splits along `dim`.
Tensor part_beside(const Tensor& x, std::int64_t dim, const Tag& tag, Sum sum = Sum::repeatable);

/// What a collective that the program calls over `members` takes for `x`: this rank's own values.
Tensor hand_over(const Tensor& x, const std::vector<int>& members);
/// The same for a collective that writes its result into `x`, which then loses its tag.
void hand_over_in_place(const Tensor& x, const std::vector<int>& members);
/// Whether `x` is split over ranks that are not all among `members`, so that it stays split.
bool stays_split(const Tensor& x, const std::vector<int>& members);
/// Notes that a collective made `x`. If its backward sums over `members`, `enter` need not.
void note_collective(const Tensor& x, const std::vector<int>& members = {});

/// A gradient, which may have a tag, as this rank's values for `port`.
Tensor fit_gradient(const Tensor& grad, const Port& port);

}  // namespace split
}  // namespace shardgrad::detail
