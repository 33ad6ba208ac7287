// The first run of a checkpointed function builds the graph as usual, but a pack hook gives each op
// an empty slot in place of each tensor that it saves. When backward first needs such a tensor,
// `refill` runs the function again and puts the nth tensor that is saved into the nth slot. The
// graph of that second run is thrown away.

#include "shardgrad/autograd/checkpoint.h"

#include "shardgrad/autograd/kept_results.h"
#include "shardgrad/core/random.h"

namespace shardgrad::detail {

/// One call of `checkpoint`: all that is needed to run its function again.
class Recomputation {
 public:
  /// Stands for one saved tensor. The op that saved the tensor owns the slot, so the slot is freed
  /// when that op's backward has run.
  struct Slot {
    Shape shape;
    DType dtype;
    std::optional<Saved> value;
  };

  Recomputation(Recompute policy, std::function<void()> forward, const std::vector<Tensor>& inputs)
      : forward_(std::move(forward)) {
    for (const Tensor& input : inputs) inputs_.emplace_back(input, nullptr);
    if (policy == Recompute::selective) kept_ = std::make_unique<KeptResults>();
  }

  KeptResults* kept() const { return kept_.get(); }

  std::shared_ptr<Slot> reserve(const Tensor& tensor) {
    auto slot = std::make_shared<Slot>(Slot{tensor.shape(), tensor.dtype(), {}});
    slots_.push_back(slot);
    return slot;
  }

  Tensor take(Slot& slot) {
    if (!slot.value) refill();
    return std::exchange(slot.value, std::nullopt).value().unpack("checkpoint");
  }

 private:
  /// Runs the function again, and fills the slots that some op still owns.
  void refill() {
    for (const Saved& input : inputs_) input.unpack("checkpoint");  // throws if one has changed
    std::size_t count = 0;
    const PackHook capture = [&](const Tensor& tensor) {
      if (const auto slot = count < slots_.size() ? slots_[count].lock() : nullptr) {
        check(tensor.shape() == slot->shape && tensor.dtype() == slot->dtype,
              "checkpoint: the function took another path when it ran again: it saved {} {}, and "
              "first {} {}",
              tensor.dtype(), tensor.shape(), slot->dtype, slot->shape);
        slot->value.emplace(tensor, nullptr);
      }
      ++count;
      return [tensor] { return tensor; };
    };
    KeptResults* replayed = kept_ && kept_->start_replay() ? kept_.get() : nullptr;
    const Scoped same_modes(
        modes(),
        Modes{.autocast = autocast_, .pack = &capture, .recomputing = true, .kept = replayed});
    const Scoped same_numbers(Generator::current(), generator_);
    forward_();
    check(count == slots_.size(),
          "checkpoint: the function took another path when it ran again: it saved {} tensors, and "
          "first {}",
          count, slots_.size());
    if (replayed != nullptr) replayed->finish_replay();
  }

  std::function<void()> forward_;
  std::vector<Saved> inputs_;
  std::vector<std::weak_ptr<Slot>> slots_;
  std::optional<DType> autocast_ = modes().autocast;
  Generator generator_ = Generator::current();
  std::unique_ptr<KeptResults> kept_;
};

RecomputeOnDemand::RecomputeOnDemand(Recompute policy, std::function<void()> forward,
                                     const std::vector<Tensor>& inputs)
    : again_(std::make_shared<Recomputation>(policy, std::move(forward), inputs)),
      hooks_([again = again_](const Tensor& tensor) {
        return [again, slot = again->reserve(tensor)] { return again->take(*slot); };
      }),
      keeping_(modes().kept, again_->kept()) {}

}  // namespace shardgrad::detail
