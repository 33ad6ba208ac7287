#include "shardgrad/autograd/split/rules.h"

#include <algorithm>

#include "shardgrad/autograd/ops/elementwise.h"

namespace shardgrad::detail::split {
namespace {

/// The inputs' terms, if the op passes them on. Otherwise the result is empty.
std::vector<Tensor> terms_of(const std::vector<Input>& inputs, Terms terms, Group& group) {
  if (terms == Terms::dropped) return {};
  std::vector<Tensor> found;
  for (const auto& [x, fates] : inputs) {
    if (is_split(x)) return {};
    if (tagged(x)) {
      const Tag& tag = *impl_of(x).tag;
      if (group && group != tag.group) return {};
      group = tag.group;
      found.push_back(tag.term.defined() ? tag.term : untagged(x) / group->size());
      continue;
    }
    if (x.defined() && (x.requires_grad() || x.numel() != 1)) return {};
    if (x.defined() && terms == Terms::added && x.item() != 0) return {};
    found.push_back(x);
  }
  return found;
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
  std::vector<bool> is_part;
  for (const auto& [x, fates] : inputs) {
    const Tag* tag = of(x);
    const std::int64_t fate = tag != nullptr ? fates[tag->dim] : mixed;
    if (fate == indexed) refuse(op, x, "pick positions of a split dimension");
    // A dimension of size 1 may be broadcast, and then every rank needs it.
    const bool can_stay = fate != mixed && (tag->cut.size() != 1 || inputs.size() == 1);
    if (can_stay && !tag_) {
      tag_ = impl_of(x).tag;
      fate_ = fate;
    }
    is_part.push_back(can_stay && fate == fate_ && tag->group == tag_->group &&
                      tag->cut == tag_->cut);
    parts_.push_back(untagged(is_part.back() ? x : make_whole(x)));
  }
  for (std::size_t i = 0; tag_ && i < inputs.size(); ++i) {
    if (is_part[i] || !parts_[i].defined()) continue;
    const Shape& fates = inputs[i].fates;
    const std::int64_t dim = std::ranges::find(fates, fate_) - fates.begin();
    parts_[i] = dim < fates.size() ? part_beside(op, parts_[i], dim, *tag_, sum)
                                   : enter(parts_[i], tag_->group, sum);
  }
}

Tensor Local::result(const Tensor& own) const {
  if (!tag_) return own;
  if (fate_ == summed) return add_terms(own, tag_->group, sum_);
  Tag tag = *tag_;
  tag.dim = own.dim() + fate_;
  return with_tag(own, std::make_shared<Tag>(std::move(tag)));
}

Tensor apply(std::string_view op, const std::vector<Input>& inputs, Terms terms,
             const Compute& compute) {
  const Local local(op, inputs);
  std::vector<Tensor> parts;
  parts.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) parts.push_back(local[i]);
  Tensor result = local.result(compute(parts));
  Group group;
  const std::vector<Tensor> own_terms = terms_of(inputs, terms, group);
  return own_terms.empty() ? result : with_term(result, group, compute(own_terms));
}

Tensor moved(std::string_view op, const Tensor& x, const Shape& fates, const Unary& compute) {
  return apply(op, {{x, fates}}, Terms::added, [&](const auto& own) { return compute(own[0]); });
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
  for (std::size_t i = 1; i < inputs.size(); ++i)
    described.push_back({inputs[i], kept_except(inputs[i], 0, Shape::max_dims, mixed)});
  const Tensor result = apply(op, described, Terms::dropped, compute);
  // The program goes on with the sizes of a part, so a gathered result is split again.
  return is_split(result) ? result : split_like(result, inputs[0]);
}

}  // namespace shardgrad::detail::split
