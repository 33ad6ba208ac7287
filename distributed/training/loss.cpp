#include "shardgrad/distributed/training/loss.h"

#include <cmath>
#include <ranges>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/split/tag.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/random.h"
#include "shardgrad/distributed/training/exact.h"
#include "shardgrad/optim/gradients.h"

namespace shardgrad::detail {

/// The parts in which a model takes this rank's share of a batch.
struct Microbatches {
  Microbatches(const training::DistributedModel& model, const dist::Batch& batch)
      : model(model),
        batch(batch),
        count(model.layout().exact ? batch.microbatches() : model.layout().accumulate) {
    check(batch.microbatch_size == model.layout().microbatch,
          "--exact: the loader's option microbatch is {}, but must be the layout's, {}",
          batch.microbatch_size, model.layout().microbatch);
  }

  dist::Batch operator[](std::int64_t index) const {
    return batch.microbatch(index, count).to(model.device());
  }

  void run(const std::function<Tensor(std::int64_t)>& loss) const {
    std::optional<BufferWatch> buffers;
    if (model.layout().exact) buffers.emplace(model.module());
    model.run_microbatches(count, loss);
    if (buffers) buffers->check_unchanged();
  }

  const training::DistributedModel& model;
  const dist::Batch& batch;
  std::int64_t count;
};

}  // namespace shardgrad::detail

namespace shardgrad::training {

using detail::check;

namespace {

/// Either kind of `Mean` in one form: `sum` and `count`, both to be taken `times` times. A `Total`
/// is taken once. A plain mean has a count of 1, and is taken once for each sample. The filler of
/// an empty microbatch is taken 0 times.
struct Term {
  Term(const std::string& name, const Mean& mean, const dist::Batch& part,
       const DistributedModel& model, bool averaged) {
    const Total* total = std::get_if<Total>(&mean);
    check(total == nullptr || !averaged,
          "--strategy dp averages a model's scalar outputs by samples, but {} counts something "
          "else; let the model return a value for each sample, or use --strategy ddp",
          name);
    sum = total != nullptr ? total->sum : std::get<Tensor>(mean);
    times = total != nullptr ? std::min<std::int64_t>(part.samples, 1) : part.samples;
    const Operand counted = total != nullptr ? total->count : 1;
    count = counted.scalar()
                ? full({}, *counted.scalar(), {.dtype = float64, .device = model.device()})
                : counted.tensor();
    for (const Tensor& value : {sum, count}) {
      check(value.defined() && value.full_shape().numel() == 1,
            "{} must be one number, or a Total of two, got {}", name,
            value.defined() ? to_string(value.full_shape()) : "an undefined tensor");
    }
    // The tag of a sum over split features remembers this rank's term, and a collective would take
    // that term in place of the sum. So the tag is removed.
    sum = detail::split::untagged(sum.dim() == 0 ? sum : sum.reshape({}));
    count = detail::split::untagged(count.detach().reshape({})).to(model.device());
  }

  Tensor sum;
  Tensor count;
  std::int64_t times;
};

Tensor zero_totals(const Shape& shape, const DistributedModel& model) {
  return zeros(shape, {.dtype = float64, .device = model.device()});
}

/// Adds each row of a matrix to `sums`, strictly one after the other.
std::vector<double> add_rows(std::vector<double> sums, const Tensor& rows) {
  const std::vector<double> values = rows.to_vector<double>();
  for (std::size_t i = 0; i < values.size(); ++i) sums[i % sums.size()] += values[i];
  return sums;
}

/// Puts a model in eval mode, and afterwards each of its modules back in the mode that it had.
class EvalMode {
 public:
  explicit EvalMode(nn::Module& model) {
    model.apply([&](nn::Module& module) { modes_.emplace_back(&module, module.training()); });
    model.eval();
  }
  EvalMode(const EvalMode&) = delete;
  EvalMode& operator=(const EvalMode&) = delete;
  ~EvalMode() {
    // Parents first, because `train` also sets the modules below.
    for (const auto& [module, was_training] : std::views::reverse(modes_))
      module->train(was_training);
  }

 private:
  std::vector<std::pair<nn::Module*, bool>> modes_;
};

}  // namespace

// The count over all ranks is known only after the last forward, but the earlier backwards cannot
// wait for it. So each loss is first divided by the number of samples in the global batch, and the
// gradients are multiplied by samples / count at the end.
BatchLoss compute_gradients(const DistributedModel& model, const dist::Batch& batch,
                            const LossFunction& loss, const optim::GradScaler* scaler) {
  enum : std::uint8_t { weighted_loss, counted, samples };
  const detail::Microbatches parts(model, batch);
  const bool exact = model.layout().exact;
  const int ranks = model.data_group().size();
  // In an exact run each microbatch has a row of its own, so the all-reduce adds only zeros to it.
  const Tensor rows = zero_totals({exact ? parts.count * ranks : 1, 3}, model);
  model.module().zero_grad();
  model.has_averaged_a_scalar();  // asking clears the flag
  // Averaging divides by the number of ranks only after backward, so until then a rank's gradients
  // are that many times larger than a single rank's, and in fp16 could overflow. The loss is
  // divided by this factor, and the gradients are multiplied by it at the end.
  const double headroom = model.layout().dtype() == float16 && !exact ? ranks : 1;
  parts.run([&](std::int64_t index) {
    const dist::Batch part = parts[index];
    const Autocast precision(model.layout().dtype());
    const Mean mean = loss(part);
    const Term term("the loss", mean, part, model, model.has_averaged_a_scalar());
    const double share =
        term.times == 0 ? 0 : static_cast<double>(term.times) / static_cast<double>(part.samples);
    // An exact run sums the ranks' gradients and does not average them, so its weight lacks the
    // factor of the number of ranks that `part.weight` has.
    const double weight =
        exact ? static_cast<double>(part.samples) / static_cast<double>(part.global_samples)
              : part.weight;
    const Tensor weighted = term.sum * (weight * share);
    if (model.reports_loss()) {
      const Tensor totals = rows[exact ? index * ranks + model.data_group().rank() : 0];
      totals[weighted_loss] += weighted.detach();
      totals[counted].add_(term.count, term.times);
      totals[samples] += part.samples;
    }
    const Tensor lowered = headroom == 1 ? weighted : weighted / headroom;
    return scaler != nullptr ? scaler->scale(lowered) : lowered;
  });
  if (!exact) rows[0][weighted_loss] /= ranks;
  model.world().all_reduce_async(rows, dist::ReduceOp::sum, "the loss").wait();

  const std::vector<double> sums = add_rows({0, 0, 0}, rows);
  check(sums[counted] >= 0 && std::isfinite(sums[counted]),
        "the loss's count must be finite and not negative, got {}", sums[counted]);
  const double correction = sums[counted] == 0 ? 0 : sums[samples] / sums[counted];
  if (const double factor = correction * headroom; factor != 1)
    detail::scale_gradients(model.module().parameters(), tensor(factor, {.dtype = float64}));
  return {sums[weighted_loss] * correction, static_cast<std::int64_t>(sums[samples]),
          sums[counted]};
}

Evaluation::Evaluation(DistributedModel model, LossFunction loss, MetricsFunction metrics)
    : model_(std::move(model)), loss_(std::move(loss)), metrics_(std::move(metrics)) {}

void Evaluation::add(const dist::Batch& batch) {
  // Training draws the same random numbers however often it is evaluated.
  detail::Generator& generator = detail::Generator::current();
  const detail::Scoped same_numbers(generator, detail::Generator(generator));
  const EvalMode mode(model_.module());
  const NoGrad no_grad;
  const Autocast precision(model_.layout().dtype());
  model_.has_averaged_a_scalar();  // asking clears the flag
  const detail::Microbatches parts(model_, batch);
  for (std::int64_t index = 0; index < parts.count; ++index) {
    const dist::Batch part = parts[index];
    const auto sum_and_count = [&](const std::string& name, const Mean& mean, bool averaged) {
      const Term term(name, mean, part, model_, averaged);
      if (term.times == 0) return zero_totals({2}, model_);
      return stack({term.sum.to(model_.device()).to(float64), term.count.to(float64)}) * term.times;
    };
    if (loss_) {
      add("val_loss", model_.evaluate([&] {
        const Mean mean = loss_(part);
        return sum_and_count("the loss", mean, model_.has_averaged_a_scalar());
      }));
    }
    if (!metrics_) continue;
    const Metrics metrics = metrics_(part);
    const bool averaged = model_.has_averaged_a_scalar();
    for (const auto& [name, mean] : metrics) {
      check(name != "val_loss" || !loss_, "a metric cannot be named val_loss, as the loss is");
      add(name, sum_and_count("the metric " + name, mean, averaged));
    }
  }
}

void Evaluation::add(const std::string& name, const Tensor& sum_and_count) {
  Tensor& total = totals_[name];
  if (!model_.layout().exact) {
    total = total.defined() ? total + sum_and_count : sum_and_count;
    return;
  }
  // In an exact run, every rank adds up the terms of all ranks, in the order of the microbatches.
  const Tensor round = zero_totals({model_.data_group().size(), 2}, model_);
  model_.data_group().all_gather_async(round, sum_and_count, "the score " + name).wait();
  const std::vector so_far = total.defined() ? total.to_vector<double>() : std::vector<double>(2);
  total = from_data(add_rows(so_far, round)).to(model_.device());
}

Scores Evaluation::scores() const {
  // The label lists the metrics' names. Labels must be equal, so ranks with different metrics
  // throw.
  std::string label = "the scores";
  std::vector<Tensor> totals{zero_totals({2}, model_)};
  for (const auto& [name, total] : totals_) {
    label += ' ' + name;
    totals.push_back(total);
  }
  const Tensor all = stack(totals);
  if (!model_.layout().exact)
    model_.data_group().all_reduce_async(all, dist::ReduceOp::sum, label).wait();

  Scores scores;
  std::int64_t row = 0;
  for (const auto& [name, total] : totals_) {
    const std::vector<double> sums = all[++row].to_vector<double>();
    if (sums[1] != 0) scores[name] = sums[0] / sums[1];
  }
  return scores;
}

}  // namespace shardgrad::training
