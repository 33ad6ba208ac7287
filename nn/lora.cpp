#include "shardgrad/nn/lora.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/half.h"
#include "shardgrad/nn/init.h"
#include "shardgrad/nn/transformer.h"

namespace shardgrad::detail {

/// One weight of a model that has an adapter, or could have one.
struct AdapterAccess {
  Adaptable* layer;
  Tensor weight;
  std::string prefix;              // of its adapter's parameters
  std::vector<std::string> paths;  // several if the layer has several parents

  bool is_adapted() const { return layer->low_rank_ && layer->low_rank_->a.defined(); }
  bool is_named(const std::string& target) const {
    return std::ranges::any_of(paths, [&](const std::string& path) {
      return path == target || path.ends_with('.' + target);
    });
  }
  nn::Adapter adapter() const {
    return {paths[0], weight, layer->low_rank_->a, layer->low_rank_->b, layer->low_rank_->scale};
  }

  void attach(const Tensor& a, const Tensor& b, double scale, double dropout) const {
    auto& low_rank = layer->low_rank_;
    if (!low_rank)
      low_rank.emplace(Adaptable::LowRank{layer->add_parameter(prefix + "lora_a", Tensor()),
                                          layer->add_parameter(prefix + "lora_b", Tensor())});
    low_rank->a = a;
    low_rank->b = b;
    low_rank->scale = scale;
    low_rank->dropout = dropout;
    impl_of(weight).adapted_in = std::make_shared<const std::string>(paths[0]);
  }
  void remove() const {
    layer->low_rank_->a = layer->low_rank_->b = Tensor();
    impl_of(weight).adapted_in = nullptr;
  }
};

}  // namespace shardgrad::detail

namespace shardgrad::nn {
namespace {

using detail::AdapterAccess;
using detail::check;

void find_layers(Module& module, const std::string& path, std::vector<AdapterAccess>& found) {
  const auto below = [&](const std::string& name) {
    return path.empty() ? name : path + '.' + name;
  };
  const auto note = [&](const AdapterAccess& layer) {
    const auto known = std::ranges::find(found, layer.layer, &AdapterAccess::layer);
    known == found.end() ? found.push_back(layer) : known->paths.push_back(layer.paths[0]);
  };
  if (auto* layer = dynamic_cast<Linear*>(&module)) note({layer, layer->weight, "", {path}});
  if (auto* attention = dynamic_cast<MultiheadAttention*>(&module))
    note({attention, attention->in_proj_weight, "in_proj_", {below("in_proj")}});
  for (const auto& [name, child] : module.named_children()) find_layers(*child, below(name), found);
}

std::vector<AdapterAccess> layers_of(Module& model) {
  std::vector<AdapterAccess> found;
  find_layers(model, "", found);
  return found;
}

std::vector<AdapterAccess> adapted_layers_of(Module& model) {
  std::vector<AdapterAccess> layers = layers_of(model);
  std::erase_if(layers, std::not_fn(&AdapterAccess::is_adapted));
  return layers;
}

/// The last names of the layers' paths, for a message.
std::string target_names(const std::vector<AdapterAccess>& layers) {
  std::set<std::string> names;
  for (const AdapterAccess& layer : layers)
    names.insert(layer.paths[0].substr(layer.paths[0].rfind('.') + 1));
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "" : ", ") + name;
  return list;
}

bool is_wrapped(const Module& model) {
  return model.call_settings()->replicate ||
         std::ranges::any_of(model.parameters(), [](const Tensor& parameter) {
           return detail::find_placement(parameter) != nullptr ||
                  sharding::is_taken_over(parameter);
         });
}

}  // namespace

Tensor Adapter::merged_weight() const {
  const DType wide = detail::compute_type(weight.local().dtype());
  const Autocast exact(float32);
  const Tensor whole = weight.full_tensor();
  const Tensor up = b.full_tensor().to(wide);
  return matmul(up, a.full_tensor().to(wide)).mul_(scale).add_(whole);
}

void add_lora(Module& model, const LoraOptions& options) {
  const auto rank = static_cast<double>(options.rank);
  const double alpha = options.alpha.value_or(2 * rank);
  check(rank > 0 && std::isfinite(alpha) && alpha > 0,
        "add_lora: rank and alpha must be positive, got {} and {}", options.rank, alpha);
  check(options.dropout >= 0 && options.dropout < 1,
        "add_lora: dropout must be at least 0 and below 1, got {}", options.dropout);
  check(adapted_layers_of(model).empty(), "add_lora: the model already has adapters");
  check(!is_wrapped(model),
        "add_lora: the model is already split or wrapped; add the adapters first, as in the "
        "function that distribute is given");
  const std::vector<AdapterAccess> layers = layers_of(model);
  check(!layers.empty(), "add_lora: the model has no Linear and no MultiheadAttention");
  for (const std::string& target : options.targets) {
    check(std::ranges::any_of(layers, [&](const auto& layer) { return layer.is_named(target); }),
          "add_lora: the target '{}' matches no Linear or packed projection; their paths end in {}",
          target, target_names(layers));
  }

  model.requires_grad_(false);
  for (const AdapterAccess& layer : layers) {
    const auto names_it = [&](const std::string& target) { return layer.is_named(target); };
    if (!options.targets.empty() && std::ranges::none_of(options.targets, names_it)) continue;
    // Borrow the weights of temporary Linears: they take no memory until they are used, and have
    // the starting values that peft gives its matrix A.
    const Tensor a = Linear(layer.weight.size(1), options.rank, false).weight;
    const Tensor b = Linear(options.rank, layer.weight.size(0), false).weight;
    init::zeros_(b);
    for (const Tensor& factor : {a, b})
      sharding::convert(factor, detail::compute_type(layer.weight.dtype()), layer.weight.device());
    layer.attach(a, b, alpha / rank, options.dropout);
  }
}

std::vector<Adapter> adapters_of(const Module& model) {
  std::vector<Adapter> adapters;
  for (const AdapterAccess& layer : adapted_layers_of(const_cast<Module&>(model)))
    adapters.push_back(layer.adapter());
  return adapters;
}

void merge_lora(Module& model) {
  const std::vector<AdapterAccess> layers = adapted_layers_of(model);
  check(!layers.empty(), "merge_lora: the model has no adapters");
  check(!model.call_settings()->replicate,
        "merge_lora: DataParallel's replicas would keep their adapters; merge a plain model that "
        "has loaded this one's state_dict");
  std::set<std::pair<const void*, const Module*>> holders;
  model.apply([&](const Module& module) {
    for (const auto& [name, parameter] : module.named_parameters(false))
      holders.emplace(sharding::identity(parameter), &module);
  });
  for (const AdapterAccess& layer : layers) {
    check(std::ranges::count(holders, sharding::identity(layer.weight),
                             [](const auto& holder) { return holder.first; }) <= 1,
          "merge_lora: the weight of '{}' is tied to another layer, which would change too",
          layer.paths[0]);
  }

  for (const AdapterAccess& layer : layers) {
    sharding::assign(layer.weight, layer.adapter().merged_weight());
    layer.remove();
  }
}

}  // namespace shardgrad::nn
