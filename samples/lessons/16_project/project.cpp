// The handout is docs/course/16_project.md, and project.h says what each function must do.
// Add whatever types and functions you need.

#include "project.h"

#include <algorithm>
#include <cmath>

// BEGIN HELPERS
namespace {

/// Parameters that are gathered and reduced together, as one padded flat tensor.
class Unit {
 public:
  Unit(std::vector<Tensor*> slots, ProcessGroup world)
      : slots_(std::move(slots)), world_(std::move(world)) {
    Tensors values;
    Tensors decaying;
    std::int64_t length = 0;
    for (const Tensor* slot : slots_) {
      shapes_.push_back(slot->shape());
      sizes_.push_back(slot->numel());
      length += slot->numel();
      values.push_back(slot->detach().flatten());
      decaying.push_back(sg::full({slot->numel()}, slot->dim() == 2 ? 1.0 : 0.0));
    }
    sizes_.push_back((world_.size() - length % world_.size()) % world_.size());
    shard_ = own_part(values).requires_grad_();
    decays_ = own_part(decaying);
    release();
  }

  const Tensor& shard() const { return shard_; }

  /// Each parameter's whole tensor, from the shards of the weights or of their gradients.
  Tensors whole(const Tensor& shard) const { return views_of(gather(shard)); }

  /// Puts views of the gathered weights into the slots. Their backward reduces the gradient.
  void lend() {
    sg::autograd::Op op("gather", {shard_});
    gathered_ = op.finish(gather(shard_), [this](sg::autograd::Backward& back) {
      const Tensor own = sg::empty(shard_.shape());
      world_.reduce_scatter(own, back.grad().contiguous(), sg::dist::ReduceOp::sum);
      back.add_grad(0, own);
    });
    again_ = std::make_shared<Tensor>();
    const Tensors views = views_of(gathered_);
    for (std::size_t i = 0; i < slots_.size(); ++i) *slots_[i] = views[i];
  }

  void release() {
    for (Tensor* slot : slots_) *slot = Tensor();
    gathered_ = Tensor();
    again_.reset();
  }

  bool has_lent(const Tensor& tensor) const {
    return gathered_.defined() && sg::sharding::shares_memory(tensor, gathered_);
  }

  /// A function that brings back a view of the weights without keeping them alive. The views of one
  /// forward share one gather, which is freed when backward drops the last of these functions.
  std::function<Tensor()> regather_later(const Tensor& view) const {
    const std::int64_t first = view.data_ptr<float>() - gathered_.data_ptr<float>();
    return [this, again = again_, first, shape = view.shape()] {
      if (!again->defined()) *again = gather(shard_);
      return again->slice(0, first, first + shape.numel()).view(shape);
    };
  }

  void decay(double fraction) const {
    const sg::NoGrad no_grad;
    shard_ *= 1 - decays_ * fraction;
  }

 private:
  Tensor own_part(Tensors pieces) const {
    pieces.push_back(sg::zeros({sizes_.back()}));
    return sg::cat(pieces).view({world_.size(), -1})[world_.rank()].clone();
  }

  Tensor gather(const Tensor& shard) const {
    Tensor flat = sg::empty({shard.numel() * world_.size()});
    world_.all_gather(flat, shard.detach());
    return flat;
  }

  Tensors views_of(const Tensor& flat) const {
    Tensors views = flat.split_with_sizes(sizes_);
    views.pop_back();
    for (std::size_t i = 0; i < views.size(); ++i) views[i] = views[i].view(shapes_[i]);
    return views;
  }

  std::vector<Tensor*> slots_;
  ProcessGroup world_;
  std::vector<sg::Shape> shapes_;
  std::vector<std::int64_t> sizes_;  // of the parameters, and last of the padding
  Tensor shard_;
  Tensor decays_;                  // 1 where the shard holds a matrix, and 0 elsewhere
  Tensor gathered_;                // during the unit's forward
  std::shared_ptr<Tensor> again_;  // where this forward's backward will gather
};

double sum_over_ranks(double own, const ProcessGroup& world) {
  const Tensor sum = sg::tensor(own, {.dtype = sg::float64});
  world.all_reduce(sum);
  return sum.item();
}

}  // namespace
// END HELPERS

/// What one rank keeps from call to call.
struct ShardedGpt::State {
  // BEGIN HELPERS
  Model model;
  ProcessGroup world;
  double weight_decay;
  std::vector<Unit> units;  // the root, and then the blocks
  std::unique_ptr<sg::optim::Adam> adam;

  Tensors in_slot_order(const std::function<Tensor(const Unit&)>& shard_of) const {
    Tensors all = units[0].whole(shard_of(units[0]));
    // The embeddings come before the blocks, and the last norm's weight and bias after them.
    for (std::size_t i = 1; i < units.size(); ++i) {
      const Tensors block = units[i].whole(shard_of(units[i]));
      all.insert(all.end() - 2, block.begin(), block.end());
    }
    return all;
  }
  // END HELPERS
};

ShardedGpt::ShardedGpt(const Model& model, const ProcessGroup& world,
                       const AdamWSettings& settings) {
  // BEGIN SOLUTION
  state_ = std::make_unique<State>(State{model, world, settings.weight_decay, {}, {}});
  std::vector<std::vector<Tensor*>> slots(model->blocks->size() + 1);
  for (const Slot& slot : slots_of(model)) slots[slot.block + 1].push_back(slot.tensor);
  Tensors shards;
  shards.reserve(slots.size());
  for (const auto& own : slots) shards.push_back(state_->units.emplace_back(own, world).shard());
  state_->adam = std::make_unique<sg::optim::Adam>(
      shards,
      sg::optim::AdamOptions{.betas = {settings.beta1, settings.beta2}, .eps = settings.eps});

  for (std::int64_t index = 0; index < model->blocks->size(); ++index) {
    Unit* unit = &state_->units[index + 1];
    const auto& block = (*model->blocks)[index];
    block->register_forward_pre_hook([unit](const Tensors& /*inputs*/) { unit->lend(); });
    block->register_forward_hook([unit](Tensors& /*outputs*/) { unit->release(); });
  }
  // END SOLUTION
}

ShardedGpt::~ShardedGpt() = default;

Tensors ShardedGpt::full_weights() const {
  // BEGIN SOLUTION
  return state_->in_slot_order([](const Unit& unit) { return unit.shard(); });
  // END SOLUTION
}

double ShardedGpt::backward(const Tensor& ids, const Tensor& targets) {
  // BEGIN SOLUTION
  const auto rows = static_cast<double>(ids.size(0));
  const double share = rows / sum_over_ranks(rows, state_->world);
  Unit& root = state_->units[0];
  // The root's backward starts right after its forward, so its saved views are simply kept.
  const sg::SavedTensorHooks discarding([&](const Tensor& saved) -> std::function<Tensor()> {
    for (const Unit& unit : state_->units)
      if (&unit != &root && unit.has_lent(saved)) return unit.regather_later(saved);
    return [saved] { return saved; };
  });
  root.lend();
  const Tensor loss = state_->model(ids, targets) * share;
  root.release();
  loss.backward();
  return sum_over_ranks(loss.item(), state_->world);
  // END SOLUTION
}

Tensors ShardedGpt::full_gradients() const {
  // BEGIN SOLUTION
  return state_->in_slot_order([](const Unit& unit) { return unit.shard().grad(); });
  // END SOLUTION
}

double ShardedGpt::clip(double max_norm) {
  // BEGIN SOLUTION
  double squares = 0;
  for (const Unit& unit : state_->units) squares += sg::pow(unit.shard().grad(), 2).sum().item();
  const double norm = std::sqrt(sum_over_ranks(squares, state_->world));
  const double factor = std::min(1.0, max_norm / (norm + 1e-6));
  for (const Unit& unit : state_->units) unit.shard().grad() *= factor;
  return norm;
  // END SOLUTION
}

void ShardedGpt::step(double rate) {
  // BEGIN SOLUTION
  for (const Unit& unit : state_->units) unit.decay(rate * state_->weight_decay);
  state_->adam->param_group().settings["lr"] = rate;
  state_->adam->step();
  state_->adam->zero_grad();
  // END SOLUTION
}
