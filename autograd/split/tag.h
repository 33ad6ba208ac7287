#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "shardgrad/autograd/split.h"
#include "shardgrad/autograd/split/cut.h"
#include "shardgrad/autograd/tensor_impl.h"

// Under tensor, sequence and context parallelism, a group of ranks computes one result together. A
// tensor's `Tag` says which part of the whole tensor this rank holds.
//
// Read `Tag` first, and then `enter`, `add_terms` and `gathered`: the differentiable steps between
// parts and wholes, which do the communication. rules.h decides which of them an op needs.
namespace shardgrad::detail {

/// A tensor with a tag is either split or combined. A split tensor is divided among the ranks along
/// one dimension. A combined tensor is whole, but was made from one term of each rank, as a sum
/// over a split dimension is. A tensor without a tag is an ordinary, whole one.
struct Tag {
  /// Why a tensor is split. positions.h explains the last two.
  enum class Kind : std::uint8_t { features, sequence, context };

  std::shared_ptr<ShardGroup> group;

  std::int64_t dim = -1;  // the split dimension; negative for a combined tensor
  Cut cut;                // which rank owns each index of that dimension
  /// Set for a weight whose products are gathered at once, such as the one that makes logits.
  bool whole_products = false;

  /// The shape before the latest reshape, and the dimension that was split in it. A reshape back to
  /// that shape restores that split, without having to guess it from the sizes.
  std::optional<std::pair<Shape, std::int64_t>> before_reshape;

  /// For a combined tensor, this rank's own term: for `s = h.sum()`, the sum of its part of `h`.
  /// The library has already added up `s` over the ranks. If the program goes on with
  /// `all_reduce(s)`, the collective takes the term in place of `s`, so that the sum is not counted
  /// once for each rank. A gradient stores no term: its value divided by the number of ranks serves
  /// as one.
  Tensor term;

  Kind kind = Kind::features;
  /// For split positions: what `shape()` returns, which has the whole length of the sequence.
  Shape shown;
  /// For split positions: the tag of this rank's part, if tensor parallelism gave it one.
  std::shared_ptr<const Tag> inner;
  /// Set for a weight under sequence parallelism. Its products are summed over the ranks with a
  /// reduce-scatter, which leaves them split along this dimension, counted from the end.
  std::optional<std::int64_t> products_split_along;

  bool of_positions() const { return kind != Kind::features; }
  bool cuts_like(const Tag& other) const {
    return group == other.group && kind == other.kind && cut == other.cut;
  }
  bool splits_like(const Tag& other) const { return dim == other.dim && cuts_like(other); }
};

namespace split {

using Group = std::shared_ptr<ShardGroup>;

/// The tag of `x` if it is split, or else null. Of two nested splits this is the outer one, which
/// ops deal with first.
const Tag* of(const Tensor& x);
bool is_along(const Tensor& x, std::int64_t dim);
/// The split along `dim`, be it the outer or the inner one; null if there is none.
const Tag* along(const Tensor& x, std::int64_t dim);
/// The outer tag of `x` if it splits positions, or else null.
const Tag* positions_of(const Tensor& x);
/// The tag that splits features, be it `tag` or the one within it; null if there is none.
const Tag* features_in(const Tag* tag);
/// Whether context parallelism has split `x`.
bool in_context(const Tensor& x);
/// The tag of `x` without any term, for tensors that are split like it. Null if it is whole.
std::shared_ptr<const Tag> splits_of(const Tensor& x);
Shape whole_shape(const Tensor& x);
Shape whole_shape(Shape part, const Tag* tag);
/// Throws an error that `op` cannot do `what` with the split tensor `x`, and names the remedy.
[[noreturn]] void refuse(std::string_view op, const Tensor& x, std::string_view what);

/// Gives a tag to a tensor that an op has just made, or to a parameter.
Tensor with_tag(Tensor x, std::shared_ptr<const Tag> tag);
Tensor with_split(Tensor x, const Group& group, std::int64_t dim, const Cut& cut);
Tensor with_term(const Tensor& x, const Group& group, Tensor term);
/// Records the split of `x` in its port in the graph. `with_tag` does that too, but a leaf may get
/// its port later, from `requires_grad_`.
void mark_port(const Tensor& x);
/// After a rank's part has been written into `view`, gives its `base` the same split, if the view
/// covers all of that dimension. That is how a cache of keys comes to be split by heads.
void share_split(const Tensor& view, TensorImpl& base);
/// This rank's elements of `x`, with their history but without the outer tag. An inner tag stays.
Tensor untagged(const Tensor& x);

/// Whether the program may repeat a sum over ranks that the library takes. Code that calls
/// `matmul(h, weight)` on parts may follow it with an all-reduce of its own, and the sum must then
/// count only once: it is `repeatable`. No program does so around a split layer, whose sums are
/// `final`.
enum class Sum : std::uint8_t { repeatable, final };

/// Whether all the ranks of `group` are among `members`.
bool includes(const std::vector<int>& members, const ShardGroup& group);
/// Marks a whole `x` that each rank is about to use for its own part of the work. Forward changes
/// nothing, and backward sums the ranks' gradients with an all-reduce.
Tensor enter(const Tensor& x, const Group& group, Sum sum = Sum::repeatable);
/// The sum of the ranks' terms, by an all-reduce. Backward passes the sum's gradient to each term.
Tensor add_terms(const Tensor& term, const Group& group, Sum sum = Sum::repeatable);
/// The positions of dimension `dim` that this rank owns, without communication.
Tensor own_places(const Tensor& whole, std::int64_t dim, const Tag& tag);
/// Joins the ranks' parts, given without tags, by an all-gather. Backward keeps this rank's part of
/// the gradient.
Tensor gathered(const Tensor& part, const Tag& tag);
/// Prepares a whole `x` for an op whose other input `tag` splits. `x` is cut to this rank's part
/// along `dim`, or left whole if it is broadcast along `dim`.
Tensor part_beside(const Tensor& x, std::int64_t dim, const Tag& tag, Sum sum = Sum::repeatable);

/// The values that this rank contributes when the program calls a collective on `x` over `members`:
/// its part of a split tensor, or its term of a tensor that was combined over those ranks.
Tensor hand_over(const Tensor& x, const std::vector<int>& members);
/// `hand_over` for a collective that works in place: puts those values into `x`, and drops its tag.
void hand_over_in_place(const Tensor& x, const std::vector<int>& members);
/// Whether `x` is split over ranks that are not all among `members`, so that it stays split.
bool stays_split(const Tensor& x, const std::vector<int>& members);
/// Notes that a collective made `x`, and that its backward sums the gradient over `members`.
/// `enter` then does not sum that gradient a second time.
void note_collective(const Tensor& x, const std::vector<int>& members = {});

/// Gathers, cuts or sums a gradient, which may have any tag, to match the split of `port`.
Tensor fit_gradient(const Tensor& grad, const Port& port);

}  // namespace split
}  // namespace shardgrad::detail
