#include "distributed/random_models.h"

#include <algorithm>

namespace random_models {
namespace {

using namespace shardgrad;

#define STEP_FUNCTION(...)                                              \
  [](const Block& m [[maybe_unused]], const Tensor& x [[maybe_unused]], \
     const Tensor& h [[maybe_unused]]) -> Tensor { return __VA_ARGS__; }
#define PLAIN(...) \
  Step { #__VA_ARGS__, STEP_FUNCTION(__VA_ARGS__) }
#define OTHER(...) \
  Step { #__VA_ARGS__, STEP_FUNCTION(__VA_ARGS__), false }

/// [batch, heads, positions, features], and back.
Tensor heads(const Block& m, const Tensor& h) {
  return h.reshape({h.size(0), positions, -1, m.head}).transpose(1, 2);
}
Tensor merged(const Tensor& h) { return h.transpose(1, 2).flatten(2); }

Tensor own_softsign(const Tensor& h, const Tensor& gain) {
  autograd::Op op("softsign", {h, gain});
  op.save({h, gain});
  return op.finish(gain * h / (1 + abs(h)), [](autograd::Backward& back) {
    const Tensor below = 1 + abs(back.saved(0));
    back.add_grad(0, back.grad() * back.saved(1) / (below * below));
    back.add_grad(1, back.grad() * back.saved(0) / below);
  });
}

Tensor swapped(std::vector<Tensor> parts, std::int64_t dim) {
  std::ranges::reverse(parts);
  return cat(parts, dim);
}

const std::vector<Step> ways_in{
    PLAIN(m.up(x)),
    PLAIN(m.up(dropout(x, 0.1), Activation::gelu_tanh)),
    PLAIN(silu(m.gate(x)) * m.up(x)),
    PLAIN(m.up(x + m.attention(x, x, x, nn::AttentionMasks{.is_causal = true}))),
    PLAIN(m.up(m.attention(x, sin(x), x))),
    PLAIN(linear(x, m.up->weight* m.mask, m.gain)),
    PLAIN(linear(x, dropout(m.up->weight* m.mask, 0.2))),
    PLAIN(linear(x, m.up->weight / norm(m.up->weight, 2, 0, true))),
    PLAIN(matmul(x, m.down->weight)),
    PLAIN(matmul(x, (m.up->weight + m.gate->weight).transpose(0, 1)))};

const std::vector<Step> on_features{
    PLAIN(add(h, m.gain)),
    PLAIN(sub(mul(h, m.scale), neg(m.gate(x)))),
    PLAIN(div(h, 1 + pow(h, 2)) + pow(1.1, h)),
    PLAIN(maximum(h, m.gain - 1) + minimum(h, m.scale)),
    PLAIN(clamp(h, -0.5, 0.7) + sign(h) * 0.1),
    PLAIN(log(1 + exp(-abs(h))) + log1p(h * h)),
    PLAIN(sqrt(1 + h * h) - rsqrt(2 + cos(h)) + sin(h)),
    PLAIN(tanh(h) + sigmoid(h) * relu(h) + gelu(h)),
    PLAIN(where(logical_and(gt(h, 0), le(h, m.gain)), h, h* m.scale)),
    PLAIN(masked_fill(h, logical_or(lt(h, -1), logical_not(ge(h, -0.5))), 0.3)),
    PLAIN(h*(isfinite(h) & ~isnan(h) & ne(h, 9) & ~eq(h, 9))),
    PLAIN(softplus(h) + leaky_relu(h, 0.2) - elu(h) * erf(h)),
    PLAIN(expm1(-abs(h)) + reciprocal(2 + h * h) +
          0.1 * (floor(h + 0.3) + ceil(h - 0.3) - round(h))),
    PLAIN(remainder(h + 0.1, m.gain + 1) + 0.1 * floor_divide(h + 0.1, m.scale)),
    PLAIN(tril(h, 5) + 2 * triu(h, 4)),
    PLAIN(h.to(float32).to(h.dtype()) * 0 + h.contiguous() * h.detach()),
    PLAIN(h.clone().mul_(m.gain).add_(h).sub_(m.scale).div_(2).clamp_(-1, 1)),
    PLAIN(zeros_like(h).copy_(h).masked_fill_(h > 1, 0.5) + h.clone().fill_(0.1) +
          h.clone().zero_()),
    PLAIN(h + full_like(h, 0.1) * ones_like(h) * m.scale),
    PLAIN(h + 0.1 * randn_like(h) * rand_like(h)),
    PLAIN(dropout(h, 0.2)),
    PLAIN(m.drop(h)),
    PLAIN(merged(m.drop(heads(m, h)))),
    PLAIN(own_softsign(h, m.gain)),
    PLAIN(layer_norm(h, {hidden}, m.gain, m.up->bias)),
    PLAIN(rms_norm(h, {hidden}, m.gain, 0.1)),
    PLAIN(merged(rms_norm(heads(m, h), {m.head}, m.head_gain, 0.1))),
    PLAIN(h / (1 + norm(h, 2, -1, true))),
    PLAIN((h - mean(h, -1, true)) * rsqrt(var(h, -1, {.keepdim = true}) + 0.1)),
    PLAIN(m.mix(h)),
    PLAIN(matmul(matmul(h, h.transpose(1, 2)), h) / 10),
    PLAIN(h + linear(linear(h, m.down->weight), m.gate->weight)),
    OTHER(h + 0.1 * sum(h, {1, 2}, true) + 0.1 * logsumexp(h, -1, true)),
    OTHER(h - amax(h, -1, true) + amin(h, 1, true)),
    OTHER(h + max(h, -1, true).values - min(h, 1, true).values),
    OTHER(h*(argmax(h, -1, true) > argmin(h, -1, true)) + any(h > 1, -1, true) +
          all(h > 0, 1, true)),
    OTHER(h + topk(h, 2).values.sum(-1, true)),
    OTHER(0.3 * cumsum(h, -1) + cumsum(h, 1) + prod(tanh(h), -1, true) + prod(h, 1, true)),
    OTHER(sort(h).values + 0.1 * argsort(h + 1e-3 * m.gate(x), 1)),
    OTHER(flip(h, {1, 2}) + pad(h, {1, -1, -1, 1}) + pad(h, {-2, 2}, "reflect")),
    OTHER(h + repeat(h.slice(1, 0, 1), {1, positions, 1}) + repeat(h, {1, 1, 2}).mean(-1, true)),
    OTHER(scatter(h, 1, (h > 0).to(int64), sin(h)) + one_hot(argmax(h, -1), hidden)),
    OTHER(index_select(h, 1, randperm(positions))),
    OTHER(softmax(h, -1) + 0.1 * log_softmax(h, 1)),
    OTHER(h + 0.1 * m.down->weight.sum() + 0.1 * max(m.up->weight)),
    OTHER(merged(scaled_dot_product_attention(heads(m, h), heads(m, m.gate(x)), heads(m, h),
                                              {.dropout_p = 0.1, .is_causal = true}))),
    OTHER(merged(scaled_dot_product_attention(heads(m, h), heads(m, h), heads(m, h),
                                              {.attn_mask = m.scale * eye(positions)}))),
    OTHER(merged(swapped(heads(m, h).chunk(2, -1), -1))),
    OTHER(swapped(h.split(1, 1), 1) + swapped(h.split_with_sizes({1, 2}, 1), 1)),
    OTHER(stack(h.unbind(1), 1) + h.select(1, 0).unsqueeze(1).expand({-1, positions, -1})),
    OTHER(h.permute({0, 2, 1}).unsqueeze(-1).squeeze(-1).transpose(1, 2)),
    OTHER(h.contiguous().view({-1, hidden}).reshape({-1, positions, hidden})),
    OTHER(cat({h, m.gate(x)}, -1).mean(-1, true) + h),
    OTHER(index_select(h, 1, tensor({2, 0, 0}))),
    OTHER(gather(h, 1, (h > 0).to(int64)) + scatter_add(h, 1, (h < 0).to(int64), sin(h))),
    OTHER(h + mse_loss(h, m.gate(x), Reduction::none) +
          binary_cross_entropy_with_logits(h, sigmoid(h), Reduction::none)),
    OTHER(swapped(make_whole(h).chunk(2, -1), -1)),
    OTHER(swapped(h.chunk(2, -1), -1)),
    OTHER(h* h.slice(-1, 1, 2)),
    OTHER(h + gather(h, -1, argmax(h, -1, true)))};

const std::vector<Step> ways_out{
    PLAIN(m.down(h)),
    PLAIN(m.drop(m.down(h, Activation::relu))),
    PLAIN(dropout(m.down(h), 0.1)),
    PLAIN(linear(h, m.down->weight* m.mask.transpose(0, 1), m.down->bias)),
    PLAIN(linear(h, dropout(m.down->weight, 0.2))),
    PLAIN(matmul(h, m.down->weight.transpose(0, 1))),
    PLAIN(matmul(h, m.up->weight))};

}  // namespace

Block::Block(Dice& dice, int degree, bool only_plain, nn::Handle<nn::Dropout> shared)
    : head(dice.one_in(2) ? 2 : hidden / degree), drop(std::move(shared)) {
  for (const Tensor& parameter : {scale, gain, head_gain}) nn::init::uniform_(parameter, 0.5, 1.5);
  if (dice.one_in(6)) gate->weight = up->weight;
  steps.push_back(ways_in[dice.below(ways_in.size())]);
  for (const std::size_t count = 2 + dice.below(3); steps.size() < count;) {
    const Step& step = on_features[dice.below(on_features.size())];
    if (step.plain || !only_plain) steps.push_back(step);
  }
  steps.push_back(ways_out[dice.below(ways_out.size())]);
}

Tensor Block::forward(const Tensor& x) const {
  Tensor h;
  for (const Step& step : steps) h = step.run(*this, x, h);
  return x + tanh(h);
}

Model::Model(unsigned seed, int degree, bool blocks_may_share) {
  using enum dist::TensorSplit;
  Dice dice(seed);
  recompute = dice.one_in(3);
  loss = dice.below(3);
  const bool only_plain = dice.one_in(3);
  for (int count = 2 + dice.below(2); count > 0; --count)
    blocks->append(nn::make<Block>(dice, degree, only_plain, drop));
  if (dice.one_in(3) && blocks_may_share) {
    (*blocks)[-1]->gain = (*blocks)[0]->gain;
    (*blocks)[-1]->down->weight = (*blocks)[0]->down->weight;
  }
  const bool tied = dice.one_in(2);
  if (tied) head->weight = tokens->weight;
  for (const Tensor& parameter : parameters()) parameter.requires_grad_(!dice.one_in(5));
  head->bias.requires_grad_();  // something must need a gradient

  tensor_plan = {{"blocks.*.up", columns}, {"blocks.*.gate", columns}};
  if (!dice.one_in(8)) tensor_plan.emplace_back("blocks.*.down", rows);
  if (dice.one_in(2)) tensor_plan.emplace_back("blocks.*.mix", dice.one_in(2) ? rows : columns);
  if (!dice.one_in(4)) tensor_plan.emplace_back("blocks.*.attention", dist::TensorSplit::heads);
  if (dice.one_in(2)) tensor_plan.emplace_back("tokens", dist::TensorSplit::vocabulary);
  if (dice.one_in(2)) tensor_plan.emplace_back("head", dist::TensorSplit::vocabulary);
}

Tensor Model::forward(const dist::Stage& stage, Tensor x, const Tensor& targets) const {
  if (stage.first) x = drop(embedding(x, tokens->weight));
  for (std::int64_t i = 0; i < blocks->size(); ++i) {
    if (stage.has(i)) x = recompute ? checkpoint(policy, (*blocks)[i], x) : (*blocks)[i](x);
  }
  if (!stage.last) return x;
  if (loss == 0) return linear_cross_entropy(x, head->weight, targets, head->bias);
  const Tensor logits = loss == 1 ? head(x) : linear(x, 2 * head->weight, head->bias);
  return cross_entropy(logits.transpose(1, 2), targets, {.label_smoothing = 0.1});
}

bool Model::plain() const {
  return std::ranges::all_of(
      *blocks, [](const auto& block) { return std::ranges::all_of(block->steps, &Step::plain); });
}

std::string Model::text() const {
  std::string lines;
  for (const auto& block : *blocks) {
    lines += "\nblock with heads of " + std::to_string(block->head);
    for (const Step& step : block->steps) lines += "\n  " + step.text;
  }
  return lines;
}

}  // namespace random_models
