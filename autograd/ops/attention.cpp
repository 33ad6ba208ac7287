#include "shardgrad/autograd/ops/attention.h"

#include <cmath>
#include <cstdlib>
#include <functional>

#include "shardgrad/autograd/kept_results.h"
#include "shardgrad/autograd/ops/composite.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/ring_attention.h"
#include "shardgrad/autograd/split/rules.h"
#include "shardgrad/core/random.h"

namespace shardgrad {

using namespace detail;

namespace {

constexpr const char* name = "scaled_dot_product_attention";

Shape with_matrix(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

Shape batch_of(const Tensor& x) { return {x.shape().begin(), x.shape().end() - 2}; }

/// Broadcasts to `batch`, and folds that into the kernel's [batch, heads].
Tensor four_dimensional(const Tensor& x, const Shape& batch) {
  if (x.dim() == 4 && batch_of(x) == batch) return x;
  const std::int64_t heads = batch.empty() ? 1 : batch[-1];
  const std::int64_t outer = batch.empty() ? 1 : Shape(batch.begin(), batch.end() - 1).numel();
  return x.expand(with_matrix(batch, x.size(-2), x.size(-1)))
      .reshape({outer, heads, x.size(-2), x.size(-1)});
}

/// Laid out as [batch, positions, heads, features], so that merging the heads copies nothing.
Array allocate_by_position(const Shape& shape, DType dtype, Device device) {
  return Array({shape[0], shape[2], shape[1], shape[3]}, dtype, device).transpose(1, 2);
}

/// Memory for the gradients of the query, key and value. If those came from a joint projection,
/// their gradients share one array, which the projection's backward then takes without copying.
std::array<Array, 3> allocate_gradients(const kernels::AttentionProblem& problem) {
  const Array& query = problem.query;
  if (const std::int64_t apart = problem.packing()) {
    const Array all({3 * query.numel()}, query.dtype(), query.device());
    const auto third = [&](int i) {
      return all.as_strided(query.shape(), query.strides(), i * apart);
    };
    return {third(0), third(1), third(2)};
  }
  const auto like = [](const Array& x) {
    return allocate_by_position(x.shape(), x.dtype(), x.device());
  };
  return {like(query), like(problem.key), like(problem.value)};
}

thread_local AttentionChoice last_choice;

AttentionPath path_from_environment() {
  const char* variable = std::getenv("SHARDGRAD_ATTENTION");
  const std::string_view text = variable != nullptr ? variable : "";
  if (text == "cudnn") return AttentionPath::cudnn;
  if (text == "own") return AttentionPath::own;
  check(text.empty() || text == "automatic",
        "{}: SHARDGRAD_ATTENTION must be automatic, cudnn or own, got '{}'", name, text);
  return AttentionPath::automatic;
}

std::string cudnn_objection(const kernels::AttentionProblem& problem) {
  const Device device = problem.query.device();
  if constexpr (built_with_cuda) {
    if (device.type == DeviceType::cuda)
      return kernels::cuda::cudnn_objection(Gpu::of(device), problem);
  }
  return "the tensors are not on a CUDA device";
}

/// Records the choice. `objection` may compile kernels, so it is called only if it matters.
AttentionPath choose_path(AttentionPath asked, const std::function<std::string()>& objection) {
  if (asked == AttentionPath::automatic) asked = path_from_environment();
  std::string reason = asked == AttentionPath::own ? "the own path was asked for" : objection();
  check(asked != AttentionPath::cudnn || reason.empty(),
        "{}: cuDNN was asked for, but cannot be used: {}", name, reason);
  last_choice = {reason.empty() ? AttentionPath::cudnn : AttentionPath::own, std::move(reason)};
  return last_choice.path;
}

struct Settings {
  double scale;
  bool causal;
  double dropout;
  kernels::ScoreNumbers random;
  std::optional<split::Ring> ring;  // if other ranks have the other positions
};

/// The random numbers for dropout on the scores. If the heads are split, each head gets the numbers
/// that it would get on a single rank.
kernels::ScoreNumbers numbers_for_scores(Shape scores, const Tensor& query, const Tag* heads) {
  if (heads != nullptr) scores[-3] = heads->cut.size();
  kernels::ScoreNumbers numbers{.first = numbers_for(scores, query),
                                .head_stride = scores[-2] * scores[-1],
                                .query_stride = scores[-1]};
  numbers.sample_stride = (scores.size() > 2 ? scores[-3] : 1) * numbers.head_stride;
  if (const std::int64_t samples = numbers.first.padded_samples; samples > 0) {
    const bool has_heads = scores.size() == 4;
    check(scores[0] == samples && (has_heads || scores.size() == 3),
          "{}: dropout on padded samples needs scores of [{}, heads, queries, keys], got {}", name,
          samples, scores);
    const std::int64_t head_count = has_heads ? scores[1] : 1;
    check(std::max(scores[-2], scores[-1]) <= 1 << 18 && head_count <= 1 << 10,
          "{}: dropout on padded samples takes up to 2^18 positions and 1024 heads, got scores {}",
          name, scores);
    // Fixed strides make a score's number independent of the padded length. If the scores have no
    // dimension of heads, the kernel sees the samples as its heads.
    numbers.query_stride = 1 << 18;
    numbers.head_stride = has_heads ? std::int64_t{1} << 36 : RandomKey::sample_spacing;
    numbers.sample_stride = RandomKey::sample_spacing;
  }
  if (heads != nullptr)
    numbers.first.offset += heads->cut.first_of(heads->group->rank()) * numbers.head_stride;
  return numbers;
}

/// A ring runs the kernels on many blocks, and chooses for each.
split::ChooseCudnn chooser(AttentionPath asked) {
  return [asked](const kernels::AttentionProblem& problem) {
    return choose_path(asked, [&] { return cudnn_objection(problem); }) == AttentionPath::cudnn;
  };
}

Tensor fused(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
             const Settings& settings, AttentionPath asked) {
  PureOp op(name, {query, key, value, mask});
  const ResultKeeper keeper(op);
  const Shape rows{query.size(0), query.size(1), query.size(2)};
  const Array out =
      keeper.allocate({rows[0], rows[2], rows[1], value.size(3)}, query.dtype(), query.device())
          .transpose(1, 2);  // as in allocate_by_position
  const Array stats =
      keeper.allocate({rows[0], rows[1], rows[2], 2}, compute_type(query.dtype()), query.device());
  kernels::AttentionProblem forward{
      array_of(query), array_of(key),  array_of(value), optional_array(mask), out,
      stats,           settings.scale, settings.causal, settings.dropout,     settings.random};
  const bool with_cudnn = !settings.ring && chooser(asked)(forward);
  forward.with_cudnn = with_cudnn;
  if (keeper.must_compute()) {
    const kernels::Attention kernel{forward};
    settings.ring ? attend_in_ring(*settings.ring, kernel, chooser(asked))
                  : kernels::launch(out.device(), kernel);
  }
  op.save({query, key, value, mask, wrap(out), wrap(stats)});
  return op.finish(wrap(out), [settings, with_cudnn, asked](autograd::Backward& back) {
    const auto saved = [&](std::size_t index) -> const Array& {
      return optional_array(back.saved(index));
    };
    const kernels::AttentionProblem problem{
        saved(0),       saved(1),        saved(2),         saved(3),        saved(4),  saved(5),
        settings.scale, settings.causal, settings.dropout, settings.random, with_cudnn};
    std::array<Array, 3> grads = allocate_gradients(problem);
    const kernels::AttentionBackward kernel{problem, array_of(back.grad()), grads[0], grads[1],
                                            grads[2]};
    settings.ring ? attend_in_ring(*settings.ring, kernel, chooser(asked))
                  : kernels::launch(saved(0).device(), kernel);
    for (std::size_t i = 0; i < grads.size(); ++i) back.add_grad(i, wrap(std::move(grads[i])));
  });
}

/// `heads` is set if the tensors hold only some of the heads, and `ring` if only some positions.
Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value,
              const AttentionOptions& options, const Tag* heads,
              const std::optional<split::Ring>& ring) {
  check_floating(name, query);
  const DType dtype = lowered(query);
  check(lowered(key) == dtype && lowered(value) == dtype, "{}: dtypes differ: {}, {} and {}", name,
        query.dtype(), key.dtype(), value.dtype());
  check(query.dim() >= 2 && key.dim() >= 2 && value.dim() >= 2 && query.size(-1) == key.size(-1) &&
            key.size(-2) == value.size(-2),
        "{}: expected [..., L, E], [..., S, E] and [..., S, V], got {}, {} and {}", name,
        query.shape(), key.shape(), value.shape());
  check(options.dropout_p >= 0 && options.dropout_p <= 1,
        "{}: dropout_p must be between 0 and 1, got {}", name, options.dropout_p);

  Shape key_batch = broadcast_shapes(name, batch_of(key), batch_of(value));
  const std::int64_t key_heads = key_batch.empty() ? 1 : key_batch[-1];
  if (options.enable_gqa && query.dim() > 2 && !key_batch.empty()) {
    check(key_heads > 0 && query.size(-3) % key_heads == 0,
          "{}: {} key heads do not divide {} query heads", name, key_heads, query.size(-3));
    key_batch[-1] = 1;
  }
  const Shape batch = broadcast_shapes(name, batch_of(query), key_batch);
  key_batch = batch;
  if (!batch.empty()) key_batch[-1] = key_heads;
  const Shape scores = ring ? with_matrix(batch, ring->queries.size(), ring->keys.size())
                            : with_matrix(batch, query.size(-2), key.size(-2));

  Tensor mask = options.attn_mask;
  if (mask.defined()) {
    check(broadcasts_to(mask.shape(), scores), "{}: mask {} does not broadcast to the scores {}",
          name, mask.shape(), scores);
    check(mask.dtype() == boolean || is_floating_point(mask.dtype()),
          "{}: the mask must be bool or floating-point, got {}", name, mask.dtype());
    if (mask.requires_grad() && is_grad_enabled()) {
      choose_path(options.path, [] { return "the mask needs a gradient"; });
      return composite::scaled_dot_product_attention(query.to(dtype), key.to(dtype),
                                                     value.to(dtype), options);
    }
    mask = four_dimensional(
        (mask.dtype() == boolean ? where(mask, 0.0, -INFINITY) : mask).expand(scores), batch);
  }
  Settings settings{
      options.scale.value_or(1 / std::sqrt(std::max<std::int64_t>(query.size(-1), 1))),
      options.is_causal,
      options.dropout_p,
      {},
      ring};
  if (options.dropout_p > 0) settings.random = numbers_for_scores(scores, query, heads);
  Tensor out =
      fused(four_dimensional(query.to(dtype), batch), four_dimensional(key.to(dtype), key_batch),
            four_dimensional(value.to(dtype), key_batch), mask, settings, options.path);
  return batch.size() == 2
             ? out
             : as_result(out.reshape(with_matrix(batch, query.size(-2), value.size(-1))));
}

/// Each rank attends with its own heads or samples. Positions and features are gathered.
Tensor attend_parts(const Tensor& query, const Tensor& key, const Tensor& value,
                    AttentionOptions options, const std::optional<split::Ring>& ring = {}) {
  if (!tagged(query, key, value, options.attn_mask))
    return attend(query, key, value, options, nullptr, ring);
  const auto batch_kept = [](const Tensor& x) -> split::Input {
    return {x, split::kept_except(x, x.defined() ? x.dim() - 2 : 0, Shape::max_dims, split::mixed)};
  };
  const auto head_count = [](const Tensor& x) {
    return x.dim() < 3 ? 1 : split::whole_shape(x)[-3];
  };
  std::vector<split::Input> inputs{batch_kept(query), batch_kept(options.attn_mask)};
  // Grouped key heads need no copies if each rank has just those that its query heads use.
  const auto serves_own_queries = [&](const Tensor& x) {
    return options.enable_gqa && split::is_along(query, -3) && split::is_along(x, -3) &&
           head_count(x) > 1 &&
           split::of(x)->cut.scaled(head_count(query), head_count(x)) == split::of(query)->cut;
  };
  const bool grouped = serves_own_queries(key) && serves_own_queries(value);
  for (Tensor x : {key, value}) {
    const std::int64_t count = head_count(x);
    if (!grouped && options.enable_gqa && count > 1 && head_count(query) % count == 0) {
      Shape copies = x.shape();
      copies.insert(x.dim() - 2, head_count(query) / count);
      x = x.unsqueeze(-3).expand(copies).flatten(-4, -3);
    }
    inputs.push_back(grouped ? split::Input{} : batch_kept(x));
  }

  const split::Local own(name, inputs);
  const Tag* tag = own.deciding();
  // The kernels can draw this rank's share of the whole tensor's dropout only if the rank has
  // consecutive heads. In any other case every rank computes all of the attention, and keeps its
  // part.
  const bool is_fused = !(options.attn_mask.requires_grad() && is_grad_enabled());
  if (tag != nullptr && options.dropout_p > 0 &&
      !(own.fate() == -3 && tag->cut.in_rank_order() && is_fused)) {
    options.attn_mask = split::untagged(make_whole(options.attn_mask));
    const auto whole = [](const Tensor& x) { return split::untagged(make_whole(x)); };
    const Tensor all = attend(whole(query), whole(key), whole(value), options, nullptr, ring);
    return own.result(
        split::own_places(split::enter(all, tag->group), all.dim() + own.fate(), *tag));
  }
  options.attn_mask = own[1];
  return own.result(attend(own[0], grouped ? split::untagged(key) : own[2],
                           grouped ? split::untagged(value) : own[3], options, tag, ring));
}

/// Queries that context parallelism has split stay on their rank. A mask is whole on every rank.
Tensor attend_in_context(const Tensor& query, const Tensor& key, const Tensor& value,
                         AttentionOptions options) {
  using split::whole_positions;
  options.attn_mask = whole_positions(options.attn_mask);
  const bool is_fused = !(options.attn_mask.requires_grad() && is_grad_enabled());
  if (!split::in_context(query) || !split::is_along(query, -2) || !is_fused || key.dim() < 2 ||
      value.dim() < 2)
    return attend_parts(whole_positions(query), whole_positions(key), whole_positions(value),
                        options);

  Tag queries = *split::of(query);
  const bool keys_are_split =
      split::in_context(key) && split::is_along(key, -2) && split::of(key)->group == queries.group;
  const Tag keys = keys_are_split ? *split::of(key)
                                  : split::positions_tag(queries.kind, queries.group, 0,
                                                         split::whole_shape(key)[-2]);
  const Tensor own_keys = split::positions_part(name, key, key.dim() - 2, keys);
  const Tensor own_values = split::positions_part(name, value, value.dim() - 2, keys);
  const Tensor out = attend_parts(split::untagged(query), own_keys, own_values, options,
                                  split::Ring{queries.group, queries.cut, keys.cut});
  queries.dim = out.dim() - 2;
  return split::with_positions(out, queries);
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  if (!tagged(query, key, value, options.attn_mask))
    return attend(query, key, value, options, nullptr, {});
  const bool in_context =
      std::ranges::any_of(std::array{query, key, value, options.attn_mask}, split::in_context);
  return in_context ? attend_in_context(query, key, value, options)
                    : attend_parts(query, key, value, options);
}

AttentionChoice last_attention_choice() { return last_choice; }

}  // namespace shardgrad
