#include "shardgrad/distributed/data/loader.h"

#include <deque>
#include <future>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/scoped.h"
#include "shardgrad/distributed/data/balancer.h"
#include "shardgrad/distributed/data/sampler.h"
#include "shardgrad/kernels/same_bits.h"
#include "shardgrad/kernels/threads.h"
#include "shardgrad/optim/state_reader.h"

namespace shardgrad {
namespace detail {

using dist::Batch;

namespace {

/// Marks a tensor, so that dropout knows that what is computed from it differs between samples.
Tensor as_samples(const Tensor& fetched, std::optional<Device> device) {
  Tensor samples = device ? fetched.to(*device) : fetched;
  if (!samples.requires_grad()) samples = samples.detach();  // the dataset may share its own
  impl_of(samples).source = Source::samples;
  return samples;
}

}  // namespace

class LoaderState {
 public:
  struct Position {
    std::int64_t epoch = 0;
    std::int64_t sample = 0;
  };

  LoaderState(dist::Dataset data, const dist::ProcessGroup& group, dist::DataLoaderOptions settings)
      : dataset(std::move(data)),
        options(std::move(settings)),
        sampler(dataset.size(), group,
                {.shuffle = options.shuffle,
                 .seed = options.seed,
                 .weights = std::move(options.sample_weights)}),
        balancer(group),
        rank(group.rank()),
        ranks(group.size()),
        workers(options.num_workers) {}

  /// The samples in an epoch.
  std::int64_t length() const {
    if (options.endless) return std::numeric_limits<std::int64_t>::max();
    return dataset.size() - (options.drop_last ? dataset.size() % options.global_batch : 0);
  }

  dist::Dataset dataset;
  dist::DataLoaderOptions options;
  dist::DistributedSampler sampler;
  Balancer balancer;
  int rank;
  int ranks;
  Position next_loop;
  Position reached;
  /// How many earlier loaders went over the same seed and epoch; known from the first loop on.
  std::optional<std::int64_t> pass;
  std::deque<Stream> workers;  // last, so that they stop first
};

/// One loop over a loader.
class Epoch {
 public:
  explicit Epoch(std::shared_ptr<LoaderState> loader)
      : loader_(std::move(loader)),
        sampler_(loader_->sampler),
        position_(loader_->next_loop),
        requested_(position_.sample) {
    sampler_.set_epoch(position_.epoch);
    loader_->reached = position_;
    loader_->next_loop = {position_.epoch + 1};
    if (loader_->options.balance)
      measuring_.emplace(Waiting::of_this_rank().in_step_with_gpu, true);
    const auto& passes = LoopHistory::current().passes;
    if (!loader_->pass) loader_->pass = passes.contains(key_) ? passes.at(key_) : 0;
  }
  Epoch(const Epoch&) = delete;
  Epoch& operator=(const Epoch&) = delete;
  ~Epoch() {
    LoopHistory& history = LoopHistory::current();
    if (history.draws_in_batches != draws_before_)
      history.passes[key_] = std::max(history.passes[key_], *loader_->pass + 1);
  }

  bool ended() const { return position_.sample >= loader_->length(); }

  const Batch& current() {
    if (current_) return *current_;
    check(!ended(), "DataLoader: the epoch has ended");
    const std::size_t ahead = loader_->workers.size() * loader_->options.prefetch_factor;
    while (waiting_.size() <= ahead && requested_ < loader_->length()) request();
    loader_->balancer.begin_step();
    current_ = waiting_.front().get();
    current_->enter();
    const std::int64_t next = position_.sample + loader_->options.global_batch;
    loader_->reached = next >= loader_->length() ? LoaderState::Position{position_.epoch + 1}
                                                 : LoaderState::Position{position_.epoch, next};
    return *current_;
  }

  void advance() {
    const std::int64_t samples = current().samples;
    if (loader_->options.balance) loader_->balancer.end_step(samples);
    current_.reset();
    waiting_.pop_front();
    position_.sample += loader_->options.global_batch;
  }

 private:
  /// A batch for a share of the next `total` samples, still without tensors.
  Batch describe(std::int64_t samples, std::int64_t total) const {
    Batch batch;
    batch.weight = dist::GlobalCount{total, loader_->ranks}.weight(samples);
    batch.samples = samples;
    batch.global_samples = total;
    const std::int64_t pass = *loader_->pass;
    batch.step_ = derive_key(pass == 0 ? key_ : derive_key(~key_, pass), requested_);
    batch.padded_ = loader_->options.padded;
    return batch;
  }

  /// Returns a function that fills `batch` with these rows of the global batch. Any thread may call
  /// it.
  std::function<Batch()> fetcher(Batch batch, Share rows) {
    std::vector<std::int64_t> indices;
    for (std::int64_t i = rows.first; i < rows.end(); ++i)
      indices.push_back(sampler_[requested_ + i]);
    batch.first_sample_ = rows.first;
    // A dataset that augments its samples also draws random numbers by their positions in the
    // batch, but under another key than the model's.
    Generator generator;
    generator.counters = Generator::current().counters;
    generator.enter_batch(BatchPosition{~batch.step_, rows.first, rows.count});
    generator.batch.fetching = true;

    return [=, &dataset = loader_->dataset, device = loader_->options.device] {
      const Scoped numbers(Generator::current(), generator);
      // A later loader with this seed gets fresh random numbers only if the model has drawn some in
      // this loop, so the dataset's draws are not counted.
      const Scoped<std::uint64_t> uncounted(LoopHistory::current().draws_in_batches, 0);
      const std::vector<Tensor> tensors = dataset.get_all(indices);
      Batch filled = batch;
      filled.inputs = tensors[0];
      if (tensors.size() > 1) filled.targets = tensors[1];
      if (tensors.size() > 2) filled.others_.assign(tensors.begin() + 2, tensors.end());
      return filled.with_each([&](const Tensor& tensor) { return as_samples(tensor, device); });
    };
  }

  std::function<Batch()> share_fetcher(std::int64_t total) {
    const Share share = loader_->balancer.share_of(total);
    return fetcher(describe(share.count, total), share.or_filler());
  }

  /// The ranks take one microbatch each in every round. A rank for which none is left repeats the
  /// batch's first microbatch as filler, so it uses no parameter that the real samples do not use.
  std::function<Batch()> microbatch_fetcher(std::int64_t total) {
    const std::int64_t size = loader_->options.microbatch;
    std::vector<std::function<Batch()>> parts;
    std::int64_t samples = 0;
    for (std::int64_t round_start = 0; round_start < total; round_start += size * loader_->ranks) {
      const std::int64_t first = round_start + size * loader_->rank;
      const std::int64_t count = std::clamp<std::int64_t>(total - first, 0, size);
      parts.push_back(fetcher(describe(count, total),
                              count > 0 ? Share{first, count} : Share{0, std::min(size, total)}));
      samples += count;
    }
    return [=, empty = describe(samples, total)] {
      const auto same_bits = kernels::ask_for_same_bits();  // this may be a worker's thread
      Batch batch = empty;
      batch.microbatch_size = size;
      for (const auto& fetch : parts) batch.parts_.push_back(fetch());
      return batch;
    };
  }

  void request() {
    const dist::DataLoaderOptions& options = loader_->options;
    const std::int64_t total = std::min(options.global_batch, loader_->length() - requested_);
    const auto fetch = std::make_shared<std::packaged_task<Batch()>>(
        options.microbatch > 0 ? microbatch_fetcher(total) : share_fetcher(total));
    waiting_.emplace_back(fetch->get_future());
    if (loader_->workers.empty()) {
      (*fetch)();
    } else {
      loader_->workers[requested_ / options.global_batch % loader_->workers.size()].submit([fetch] {
        set_num_threads(1);
        (*fetch)();
      });
    }
    requested_ += total;
  }

  std::shared_ptr<LoaderState> loader_;
  dist::DistributedSampler sampler_;
  LoaderState::Position position_;
  std::int64_t requested_;
  std::uint64_t key_ = derive_key(loader_->options.seed, position_.epoch);
  std::uint64_t draws_before_ = LoopHistory::current().draws_in_batches;
  std::deque<std::shared_future<Batch>> waiting_;
  std::optional<Batch> current_;
  Scoped<Generator::Batch> outer_random_scope_{Generator::current().batch, {}};
  std::optional<Scoped<bool>> measuring_;
};

}  // namespace detail

namespace dist {

using detail::check;

Batch Batch::microbatch(std::int64_t index, std::int64_t count) const {
  check(index >= 0 && index < count, "microbatch: there is no part {} of {}", index, count);
  if (!parts_.empty()) {
    check(count == microbatches(),
          "microbatch: the loader has cut this batch into {} parts, not {}", microbatches(), count);
    parts_[index].enter();
    return parts_[index];
  }
  const auto share = detail::Share::equal(samples, index, count);
  const detail::Share rows = share.or_filler();
  Batch part =
      with_each([&](const Tensor& tensor) { return tensor.slice(0, rows.first, rows.end()); });
  part.weight *= share.fraction_of(samples);
  part.samples = share.count;
  part.first_sample_ += rows.first;
  part.enter();
  return part;
}

Batch Batch::to(Device device) const {
  return with_each([&](const Tensor& tensor) { return tensor.to(device); });
}

const Tensor& Batch::operator[](std::size_t position) const {
  expect_own_tensors();
  check(position < tensor_count(), "Batch: there is no tensor {} among {}", position,
        tensor_count());
  if (position < 2) return position == 0 ? inputs : targets;
  return others_[position - 2];
}

void Batch::expect_own_tensors() const {
  check(parts_.empty(),
        "Batch: the loader's option microbatch puts the tensors in the batch's parts; take them "
        "with microbatch(index, microbatches())");
}

void Batch::expect_tensors(std::size_t count) const {
  expect_own_tensors();
  check(count == tensor_count(), "Batch: {0} tensors cannot be unpacked as {1}; use unpack<{0}>()",
        tensor_count(), count);
}

Batch Batch::with_each(const std::function<Tensor(const Tensor&)>& change) const {
  Batch changed = *this;
  for (Batch& part : changed.parts_) part = part.with_each(change);
  if (inputs.defined()) changed.inputs = change(inputs);
  if (targets.defined()) changed.targets = change(targets);
  for (Tensor& other : changed.others_) other = change(other);
  return changed;
}

void Batch::enter() const {
  if (!parts_.empty()) return parts_[0].enter();
  detail::Generator::current().enter_batch(
      detail::BatchPosition{step_, first_sample_, inputs.size(0), samples == 0, padded_});
}

DataLoader::DataLoader(Dataset dataset, const ProcessGroup& group, DataLoaderOptions options) {
  check(options.global_batch > 0, "DataLoader: global_batch must be positive, got {}",
        options.global_batch);
  check(!options.padded || options.global_batch <= 1 << 16,
        "DataLoader: a padded batch can have at most 65536 samples, got {}", options.global_batch);
  check(options.microbatch >= 0 && options.microbatch <= 1 << 30,
        "DataLoader: microbatch must be from 0 to 2^30, got {}", options.microbatch);
  check(options.microbatch == 0 || !options.balance,
        "DataLoader: balance cannot be combined with microbatch, which fixes each rank's samples");
  check(!options.endless || dataset.size() > 0,
        "DataLoader: an endless loader needs at least one sample");
  check(options.num_workers >= 0 && options.num_workers <= 1024 && options.prefetch_factor > 0,
        "DataLoader: expected 0 to 1024 workers and a positive prefetch_factor, got {} and {}",
        options.num_workers, options.prefetch_factor);
  state_ = std::make_shared<detail::LoaderState>(std::move(dataset), group, std::move(options));
}

DataLoader::Iterator DataLoader::begin() {
  return Iterator(std::make_shared<detail::Epoch>(state_));
}

std::int64_t DataLoader::size() const {
  const std::int64_t samples = state_->dataset.size();
  const DataLoaderOptions& options = state_->options;
  return options.drop_last ? samples / options.global_batch
                           : detail::ceil_div(samples, options.global_batch);
}

std::int64_t DataLoader::epoch() const { return state_->next_loop.epoch; }

void DataLoader::set_epoch(std::int64_t epoch) {
  state_->sampler.set_epoch(epoch);
  if (epoch != this->epoch()) state_->reached = state_->next_loop = {epoch};
}

StateDict DataLoader::state_dict() const {
  StateDict state{{"epoch", tensor(state_->reached.epoch)},
                  {"sample", tensor(state_->reached.sample)},
                  {"dataset_size", tensor(state_->dataset.size())},
                  {"seed", tensor(static_cast<std::int64_t>(state_->options.seed))}};
  if (state_->pass > 0) state["pass"] = tensor(*state_->pass);
  return state;
}

void DataLoader::load_state_dict(const StateDict& state) {
  detail::StateReader reader("loader", state);
  const detail::LoaderState::Position position{reader.take_count("epoch"),
                                               reader.take_count("sample")};
  const std::int64_t samples = reader.take_count("dataset_size");
  const auto seed = static_cast<std::uint64_t>(reader.take("seed").item<std::int64_t>());
  const std::int64_t pass = state.contains("pass") ? reader.take_count("pass") : 0;
  reader.finish();
  check(samples == state_->dataset.size(),
        "load_state_dict: the loader's position is in {} samples, but the dataset has {}", samples,
        state_->dataset.size());
  check(seed == state_->options.seed,
        "load_state_dict: the loader's position is for seed {}, not {}", seed,
        state_->options.seed);
  state_->reached = state_->next_loop = position;
  state_->pass = pass;
}

const Batch& DataLoader::Iterator::operator*() { return epoch_->current(); }

DataLoader::Iterator& DataLoader::Iterator::operator++() {
  epoch_->advance();
  return *this;
}

bool DataLoader::Iterator::operator==(std::default_sentinel_t /*end*/) const {
  return epoch_->ended();
}

}  // namespace dist
}  // namespace shardgrad
