// Start at the constructor of `Local`. Its first loop chooses the deciding input, and its second
// gathers or cuts the others to match. `Local::result` then tags or sums the op's result.

#include "shardgrad/autograd/split/rules.h"

#include <algorithm>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/reductions.h"

namespace shardgrad::detail::split {
namespace {

/// The inputs' terms, if the op passes them on, with `group` set to their group. Otherwise the
/// result is empty.
std::vector<Tensor> terms_of(const std::vector<Input>& inputs, Terms terms, Group& group) {
  if (terms == Terms::dropped) return {};
  std::vector<Tensor> found;
  if (std::ranges::any_of(inputs, is_split, &Input::tensor)) return {};
  for (const auto& [x, fates] : inputs) {
    if (tagged(x)) {
      const Tag& tag = *impl_of(x).tag;
      if (group && group != tag.group) return {};
      group = tag.group;
      found.push_back(tag.term.defined() ? tag.term : untagged(x) / group->size());
      continue;
    }
    if (x.defined() && terms != Terms::copied) {
      if (x.requires_grad()) return {};
      if (terms == Terms::scaled ? x.numel() != 1 : any(x).item<bool>()) return {};
    }
    found.push_back(x);
  }
  return found;
}

/// Corrects a guess that a reshape had to make. With one head on each rank,
/// `h.view({-1, head_size})` is taken to be split along its last dimension. If another input is a
/// whole parameter of `head_size` elements, such as the gain of a norm over each head, then each
/// row is a head. The split is then moved to the rows.
Tensor as_meant(const Input& input, const std::vector<Input>& inputs) {
  const Tensor& x = input.tensor;
  if (!is_along(x, -1) || x.dim() < 2 || !of(x)->before_reshape || x.size(-1) == 1) return x;
  const Tag& tag = *of(x);
  const int ranks = tag.group->size();
  const bool merged_rows = tag.before_reshape->first.size() >= x.dim() &&
                           tag.cut == Cut::evenly(x.size(-1) * ranks, ranks);
  const auto is_gain = [&](const Input& other) {
    return other.tensor.defined() && !tagged(other.tensor) &&
           other.tensor.shape() == Shape{x.size(-1)} && other.fates[0] == input.fates[-1] &&
           source_of(impl_of(other.tensor)) == Source::parameters;
  };
  if (!merged_rows || std::ranges::none_of(inputs, is_gain)) return x;
  Tag heads = tag;
  heads.dim = x.dim() - 2;
  heads.cut = Cut::evenly(ranks, ranks, x.size(-2));
  return with_tag(untagged(x).view(x.shape()), std::make_shared<Tag>(std::move(heads)));
}

/// Throws if `x`, which is not split like `part`, cannot be matched with it along `dim`.
void check_beside(std::string_view op, const Tensor& x, std::int64_t dim, const Tensor& part) {
  const std::int64_t size = whole_shape(x)[dim];
  if (size == of(part)->cut.size()) return;
  if (is_split(x) && size != 1)
    refuse(op, x,
           fmt::format("match it with a tensor whose split dimension has size {}",
                       of(part)->cut.size()));
  const bool has_parts_size =
      size == part.size(of(part)->dim) && (size > 1 || x.shape() == part.shape());
  check(source_of(impl_of(x)) != Source::drawn || !has_parts_size,
        "{}: random numbers of shape {} meet a split tensor, and would be the same on every rank; "
        "draw them with rand_like or randn_like, or in the tensor's full_shape()",
        op, x.shape());
}

}  // namespace

Shape kept(const Tensor& x) { return kept_except(x, 0, 0, mixed); }

Shape kept_except(const Tensor& x, std::int64_t first, std::int64_t end, std::int64_t fate) {
  Shape fates;
  for (std::int64_t dim = 0; x.defined() && dim < x.dim(); ++dim)
    fates.push_back(dim >= first && dim < end ? fate : dim - x.dim());
  return fates;
}

Shape without(const Tensor& x, std::int64_t dim, std::int64_t fate) {
  Shape fates = kept_except(x, dim, dim + 1, fate);
  for (std::int64_t before = 0; before < dim; ++before) ++fates[before];
  return fates;
}

Local::Local(std::string_view op, const std::vector<Input>& inputs, Sum sum) : sum_(sum) {
  const bool outer = std::ranges::any_of(inputs, in_context, &Input::tensor);
  std::vector<std::int64_t> fates;  // of each input's split dimension, or `mixed` if it cannot stay
  Tensor deciding;
  for (const Input& input : inputs) {
    const Tensor& x = parts_.emplace_back(outer ? input.tensor : as_meant(input, inputs));
    const Tag* tag = in_context(x) == outer ? of(x) : nullptr;
    std::int64_t& fate = fates.emplace_back(tag != nullptr ? input.fates[tag->dim] : mixed);
    if (fate == mixed) continue;
    if (fate == indexed && !tag->of_positions())
      refuse(op, x, "pick positions of a split dimension");
    // A dimension of size 1 may be broadcast, and then every rank needs it.
    if (fate == indexed || (tag->cut.size() == 1 && inputs.size() > 1)) {
      fate = mixed;
    } else if (!tag_ || (tag_->of_positions() && !tag->of_positions())) {
      deciding = x;
      tag_ = impl_of(x).tag;
      fate_ = fate;
    }
  }
  if (tag_ && tag_->of_positions()) sum_ = Sum::final;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Tensor& x = parts_[i];
    if (!x.defined()) continue;
    if (tag_ && fates[i] == fate_ && of(x)->cuts_like(*tag_)) {
      x = untagged(x);
      continue;
    }
    if (!outer) x = untagged(make_whole(x));
    if (in_context(x)) x = whole_positions(x);
    if (tag_) x = beside(op, {x, inputs[i].fates}, inputs[i].tensor, deciding);
  }
}

Tensor Local::beside(std::string_view op, const Input& whole, const Tensor& given,
                     const Tensor& deciding) const {
  const auto& [x, fates] = whole;
  const std::int64_t dim = std::ranges::find(fates, fate_) - fates.begin();
  if (tag_->of_positions()) {
    const bool is_cut = dim < fates.size() && whole_shape(x)[dim] != 1;
    return is_cut ? positions_part(op, x, dim, *tag_) : enter_positions(x, tag_->group);
  }
  if (dim == fates.size()) return enter(x, tag_->group, sum_);
  check_beside(op, given, dim, deciding);
  return part_beside(x, dim, *tag_, sum_);
}

Tensor Local::result(const Tensor& own) const {
  if (!tag_) return own;
  if (fate_ == summed) return add_terms(own, tag_->group, sum_);
  Tag tag = *tag_;
  tag.dim = own.dim() + fate_;
  if (tag.of_positions()) return with_positions(own, tag);
  return with_tag(own, std::make_shared<Tag>(std::move(tag)));
}

Tensor apply(std::string_view op, const std::vector<Input>& inputs, Terms terms,
             const Compute& compute) {
  const Local local(op, inputs);
  std::vector<Tensor> parts;
  parts.reserve(inputs.size());
  bool has_plain_input = false;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& part = parts.emplace_back(local[i]);
    if (part.defined() && !tagged(part) && inputs[i].tensor.numel() != 1) has_plain_input = true;
  }
  // A term survives an addition only if the other input is all zeros. Context-parallel ranks hold
  // different positions of that input and could decide differently, so the parts lose their terms.
  for (Tensor& part : parts) {
    if (has_plain_input && !is_split(part)) part = untagged(part);
  }
  Tensor result = local.result(compute(parts));
  Group group;
  const std::vector<Tensor> own_terms = terms_of(inputs, terms, group);
  return own_terms.empty() ? result : with_term(result, group, compute(own_terms));
}

Tensor moved(std::string_view op, const Tensor& x, const Shape& fates, const Unary& compute) {
  return apply(op, {{x, fates}}, Terms::added, [&](const auto& own) { return compute(own[0]); });
}

std::vector<Tensor> moved_apart(std::string_view op, const Tensor& x, const Shape& fates,
                                const Several& compute) {
  const Local own(op, {{x, fates}});
  std::vector<Tensor> views = compute(own[0]);
  Group group;
  const std::vector<Tensor> term = terms_of({{x, fates}}, Terms::added, group);
  const std::vector<Tensor> terms = term.empty() ? term : compute(term[0]);
  for (std::size_t i = 0; i < views.size(); ++i)
    views[i] = terms.empty() ? own.result(views[i]) : with_term(views[i], group, terms[i]);
  return views;
}

Tensor elementwise(std::string_view op, const Tensor& x, const Unary& compute) {
  const Local own(op, {{x, kept(x)}});
  return own.result(compute(own[0]));
}

Tensor elementwise(std::string_view op, const Operand& a, const Operand& b, const Binary& compute,
                   Terms terms) {
  if (terms == Terms::added && a.scalar().value_or(b.scalar().value_or(0)).as<double>() != 0)
    terms = Terms::dropped;
  return apply(op, {{a.tensor(), kept(a.tensor())}, {b.tensor(), kept(b.tensor())}}, terms,
               [&](const std::vector<Tensor>& own) {
                 return compute(a.scalar() ? a : own[0], b.scalar() ? b : own[1]);
               });
}

Tensor normalised(std::string_view op, const std::vector<Tensor>& inputs, std::int64_t first,
                  const Compute& compute) {
  std::vector<Input> described{{inputs[0], kept_except(inputs[0], first, Shape::max_dims, mixed)}};
  for (std::size_t i = 1; i < inputs.size(); ++i) described.push_back(all_of(inputs[i]));
  const Tensor result = apply(op, described, Terms::dropped, compute);
  // The program goes on with the sizes of a part, so a gathered result is split again.
  return is_split(result) ? result : split_like(result, inputs[0]);
}

}  // namespace shardgrad::detail::split
