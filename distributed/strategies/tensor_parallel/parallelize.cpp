#include <fnmatch.h>

#include <algorithm>

#include "shardgrad/autograd/split/positions.h"
#include "shardgrad/core/random.h"
#include "shardgrad/distributed/data/share.h"
#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/distributed/strategies/replicas.h"
#include "shardgrad/distributed/strategies/tensor_parallel/tensor_parallel.h"
#include "shardgrad/nn/layers.h"
#include "shardgrad/nn/lora.h"
#include "shardgrad/nn/transformer.h"

// Applies a plan of tensor, sequence or context parallelism to a model. Start at `parallelize`,
// which cuts each named layer's weights down to this rank's part, and tags them as split. The
// layers' code does not change: ops see the tags, and call the collectives (autograd/split/).
namespace shardgrad::dist {
namespace {

using namespace detail;

/// How to split one parameter. Along `dim` it consists of `strips` equal stretches, and each rank
/// takes its share of each. Attention's joint projection has three: queries, keys and values.
struct Division {
  Tensor parameter;
  TensorSplit style;
  std::int64_t dim = 0;
  std::int64_t strips = 1;
};

bool matches(std::string pattern, std::string path) {
  std::ranges::replace(pattern, '.', '/');
  std::ranges::replace(path, '.', '/');
  return fnmatch(pattern.c_str(), path.c_str(), FNM_PATHNAME) == 0;
}

std::vector<Division> divisions_for(const nn::Module& module, TensorSplit style, int ranks) {
  using enum TensorSplit;
  const auto expect_divisible = [&](std::int64_t count, const char* what) {
    check(count % ranks == 0, "parallelize: {} ranks do not divide the {} {} of '{}'", ranks, count,
          what, module.path());
  };
  if (const auto* attention = dynamic_cast<const nn::MultiheadAttention*>(&module);
      attention != nullptr && style == heads) {
    expect_divisible(attention->num_heads(), "heads");
    return {{attention->in_proj_weight, columns, 0, 3},
            {attention->in_proj_bias, columns, 0, 3},
            {attention->out_proj->weight, rows, 1}};
  }
  if (const auto* table = dynamic_cast<const nn::Embedding*>(&module);
      table != nullptr && style == vocabulary)
    return {{table->weight, style}};
  const auto* layer = dynamic_cast<const nn::Linear*>(&module);
  check(layer != nullptr && style != heads,
        "parallelize: '{}' is not a kind of module that can be split that way", module.path());
  if (style != vocabulary)
    expect_divisible(layer->weight.size(style == rows ? 1 : 0),
                     style == rows ? "inputs" : "outputs");
  if (style == rows) return {{layer->weight, style, 1}};
  return {{layer->weight, style}, {layer->bias, style}};
}

/// Adds the LoRA factors of the split weights. An adapter adds the product b a to its weight, so b
/// is split if the weight's rows are, and a if its columns are.
void divide_adapters(const nn::Module& model, std::vector<Division>& divisions) {
  for (const nn::Adapter& adapter : nn::adapters_of(model)) {
    const auto weight = std::ranges::find_if(
        divisions, [&](const Division& other) { return other.parameter.is_same(adapter.weight); });
    if (weight == divisions.end()) continue;
    Division factor = *weight;
    factor.parameter = factor.dim == 0 ? adapter.b : adapter.a;
    divisions.push_back(factor);
  }
}

/// Replaces the parameter with this rank's part, and records where that lies in the whole.
void apply(const Division& division, const ProcessGroup& group) {
  const Shape whole = division.parameter.shape();
  const std::int64_t strip = whole[division.dim] / division.strips;
  const Share own = Share::equal(strip, group.rank(), group.size());
  const std::int64_t outer =
      Shape(whole.begin(), whole.begin() + division.dim).numel() * division.strips;
  const std::int64_t inner = Shape(whole.begin() + division.dim + 1, whole.end()).numel();

  Placement placement{.shape = whole, .groups = {Communicator::of(group)}};
  for (std::int64_t i = 0; i < outer && own.count > 0; ++i)
    placement.runs.push_back({(i * strip + own.first) * inner, own.count * inner});
  Shape part = whole;
  part[division.dim] = own.count * division.strips;
  make_split(division.parameter, std::move(placement), part);
  split::with_tag(division.parameter,
                  std::make_shared<Tag>(Tag{Communicator::of(group), division.dim,
                                            Cut::evenly(strip, group.size(), division.strips),
                                            division.style == TensorSplit::vocabulary}));
}

/// Gives all ranks the random state of the group's first. A tensor that is not split must get the
/// same dropout mask on every rank, or the ranks' copies of it would differ.
void draw_alike(const ProcessGroup& group) {
  struct Shared {
    Generator::Counters counters;
    int rank;
  };
  Generator& generator = Generator::current();
  const Tensor bytes = wrap(kernels::zeros({std::int64_t{sizeof(Shared)}}, uint8, cpu));
  auto* shared = reinterpret_cast<Shared*>(array_of(bytes).bytes().data());
  shared->counters = generator.counters;
  shared->rank = generator.drawing_rank.value_or(Communicator::of(group)->members()[0]);
  group.broadcast_async(bytes, 0, "the random state").wait();
  generator.counters = shared->counters;
  generator.drawing_rank = shared->rank;
}

/// Adds a hook to each of the plan's modules, which splits its outputs by position.
void split_outputs(const char* caller, nn::Module& model, const ProcessGroup& group,
                   const SequencePlan& plan, Tag::Kind kind) {
  check(plan.dim < 0 && plan.dim >= -Shape::max_dims,
        "{}: the plan counts the dimension of the positions from the end, got {}", caller,
        plan.dim);
  std::vector<nn::Module*> modules;
  for (const std::string& pattern : plan.after) {
    const std::size_t before = modules.size();
    model.apply([&](nn::Module& module) {
      if (matches(pattern, module.path())) modules.push_back(&module);
    });
    check(modules.size() > before, "{}: no module has the path '{}'", caller, pattern);
  }
  if (group.size() == 1) return;
  for (nn::Module* module : modules) {
    module->register_forward_hook(
        [ranks = Communicator::of(group), kind, dim = plan.dim](std::vector<Tensor>& outputs) {
          for (Tensor& output : outputs) output = split::split_positions(output, kind, ranks, dim);
        });
  }
}

}  // namespace

void parallelize(nn::Module& model, const ProcessGroup& group, const TensorPlan& plan) {
  // Everything is checked before anything is split.
  std::vector<Division> divisions;
  for (const auto& entry : plan) {
    bool found = false;
    model.apply([&](const nn::Module& module) {
      if (!matches(entry.first, module.path())) return;
      found = true;
      for (const Division& division : divisions_for(module, entry.second, group.size())) {
        if (!division.parameter.defined()) continue;
        check(find_placement(division.parameter) == nullptr,
              "parallelize: '{}' is already split or sharded; this call must come first",
              module.path());
        const auto tied = std::ranges::find_if(divisions, [&](const Division& other) {
          return other.parameter.is_same(division.parameter);
        });
        check(tied == divisions.end() || tied->style == division.style,
              "parallelize: a weight of '{}' would be split in two ways", module.path());
        if (tied == divisions.end()) divisions.push_back(division);
      }
    });
    check(found, "parallelize: no module has the path '{}'", entry.first);
  }
  if (group.size() == 1) return;

  divide_adapters(model, divisions);
  make_replicas_equal("parallelize", model, group);
  for (const Division& division : divisions) apply(division, group);
  for (const Tensor& parameter : model.parameters()) {
    if (!is_split(parameter)) note_copies(parameter, group);
  }
  Generator::current().drawing_rank.reset();
  draw_alike(group);
}

void split_sequence(nn::Module& model, const ProcessGroup& group, const SequencePlan& plan) {
  split_outputs("split_sequence", model, group, plan, Tag::Kind::sequence);
  bool is_parallel = group.size() == 1;
  for (const Tensor& weight : model.parameters()) {
    const Tag* tag = split::of(weight);
    if (tag == nullptr || tag->group != Communicator::of(group)) continue;
    is_parallel = true;
    if (tag->dim != 1) continue;
    auto marked = std::make_shared<Tag>(*tag);
    marked->products_split_along = plan.dim;
    split::with_tag(weight, std::move(marked));
  }
  check(is_parallel, "split_sequence: parallelize has split no layer over this group");
}

void split_context(nn::Module& model, const ProcessGroup& group, const SequencePlan& plan) {
  split_outputs("split_context", model, group, plan, Tag::Kind::context);
  if (group.size() == 1) return;
  make_replicas_equal("split_context", model, group);
  draw_alike(group);
}

Tensor split_sequence(const Tensor& x, const ProcessGroup& group, std::int64_t dim) {
  return split::split_positions(x, Tag::Kind::sequence, Communicator::of(group),
                                wrap_dim("split_sequence", dim, x.dim()) - x.dim());
}

Tensor split_context(const Tensor& x, const ProcessGroup& group, std::int64_t dim) {
  return split::split_positions(x, Tag::Kind::context, Communicator::of(group),
                                wrap_dim("split_context", dim, x.dim()) - x.dim());
}

}  // namespace shardgrad::dist
