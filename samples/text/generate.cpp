#include "text/generate.h"

#include <algorithm>
#include <chrono>

namespace samples {
namespace {

using Clock = std::chrono::steady_clock;

/// Sets to 0 all but the largest probabilities that together reach `share`.
sg::Tensor keep_nucleus(const sg::Tensor& probabilities, double share) {
  // The probabilities below this floor add up to less than 1 - share, so none of them is kept.
  // Dropping them first leaves only a few to sort.
  const double floor = (1 - share) / static_cast<double>(probabilities.numel());
  std::vector<double> sorted = probabilities.to_vector<double>();
  double least = std::ranges::max(sorted);
  std::erase_if(sorted, [&](double probability) { return probability < floor; });
  std::ranges::sort(sorted, std::greater());
  for (const double probability : sorted) {
    if (share <= 0) break;
    least = probability;
    share -= probability;
  }
  return sg::where(probabilities >= least, probabilities, 0);
}

sg::Tensor choose(const sg::Tensor& logits, const GenerateOptions& options) {
  if (options.temperature == 0) return sg::argmax(logits, 0).view({1});
  const auto draw = [&](const sg::Tensor& among) {
    const sg::Tensor chances =
        sg::softmax((among - sg::max(among)).to(sg::float64) / options.temperature, 0);
    return sg::multinomial(options.top_p < 1 ? keep_nucleus(chances, options.top_p) : chances, 1);
  };
  if (options.top_k == 0 || options.top_k >= logits.numel()) return draw(logits);
  const auto [values, ids] = sg::topk(logits, options.top_k);
  return sg::index_select(ids, 0, draw(values));
}

}  // namespace

Continuation generate(const DistributedDecoder& model, std::vector<std::int64_t> prompt,
                      const GenerateOptions& options) {
  require(!prompt.empty() || options.tokens == 0, "the prompt is empty");
  const sg::NoGrad no_grad;
  model->eval();
  // Cached keys and values belong to fixed positions, so they cannot slide along with the context.
  // When the context is full, the cache is rebuilt from the last `kept` tokens. Llama and Qwen keep
  // half a context. GPT-2 keeps a whole one, and so rebuilds its cache for every further token.
  const std::int64_t kept = model->config.is_gpt2() ? options.context : (options.context + 1) / 2;
  const auto started = Clock::now();
  auto first_token = started;
  Continuation result;
  Past past;
  std::int64_t unseen = std::min(std::ssize(prompt), options.context);
  while (std::ssize(result.ids) < options.tokens && !result.ended) {
    if (past.positions + unseen > options.context) {
      past = {};
      unseen = kept;
    }
    const sg::Tensor recent = sg::from_data(std::span(prompt).last(unseen), {1, -1});
    const sg::Tensor logits = model(recent.to(model.device()), &past)[0];
    const sg::Tensor next =
        choose(logits.slice(0, 0, options.vocab).to(sg::float32).to(sg::cpu), options);
    if (Clock::now() - started > std::chrono::duration<double>(options.seconds)) next.fill_(-1);
    model.world().broadcast(next, 0);
    const auto id = next.item<std::int64_t>();
    if (id < 0) break;
    if (result.ids.empty()) first_token = Clock::now();
    prompt.push_back(id);
    unseen = 1;
    result.ids.push_back(id);
    result.ended = std::ranges::count(options.end_ids, id) > 0;
  }
  const auto count = static_cast<double>(result.ids.size());
  const std::chrono::duration<double> elapsed = Clock::now() - (count > 1 ? first_token : started);
  if (count > 0) result.tokens_per_second = std::max(count - 1, 1.0) / elapsed.count();
  return result;
}

}  // namespace samples
