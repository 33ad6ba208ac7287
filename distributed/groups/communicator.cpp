#include "shardgrad/distributed/groups/communicator.h"

#include <algorithm>
#include <numeric>

#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/kernels/launch.h"
#include "shardgrad/kernels/same_bits.h"

// The path of a collective. A method such as `all_reduce` counts the call, and describes it in a
// `Signature`. `submit` queues it on the group's stream, and returns a `Work` at once. On the
// stream's thread, `carry_out` first checks that all ranks have the same signature (agreement.h),
// and then moves the data: on the host (algorithms.h), or on a GPU (gpu_lane.h).
namespace shardgrad::detail {

using dist::CommStats;
using dist::ReduceOp;
using dist::Work;

namespace {

constexpr int most_channels = 32767;  // a channel is an MPI tag, and MPI promises only so many

/// The bytes that a rank sends in NCCL's ring algorithms, which NCCL itself does not report.
std::int64_t ring_traffic(const Job& job, int rank, int size) {
  if (!job.routes.empty()) {
    std::int64_t sent = -job.routes[rank].sent.size;
    for (const Route& route : job.routes) sent += route.sent.size;
    return sent;
  }
  const std::int64_t whole = std::max(std::ssize(job.input), std::ssize(job.output));
  if (job.signature.kind == Collective::broadcast || job.signature.kind == Collective::send)
    return (rank + 1) % size == job.signature.source ? 0 : whole;
  return (job.signature.kind == Collective::all_reduce ? 2 : 1) * whole * (size - 1) / size;
}

}  // namespace

Waiting& Waiting::of_this_rank() {
  thread_local Waiting waiting;
  return waiting;
}

struct Communicator::Counters {
  std::shared_ptr<Counters> parent;
  CommStats calls;
  std::atomic<std::int64_t> bytes_sent = 0;
};

Communicator::Communicator(std::shared_ptr<Transport> transport, const JobSettings& settings,
                           std::shared_ptr<RankLaunches> launches, std::vector<int> members,
                           int channel, std::shared_ptr<Counters> counters)
    : transport_(std::move(transport)),
      settings_(settings),
      launches_(std::move(launches)),
      members_(std::move(members)),
      rank_(static_cast<int>(std::ranges::find(members_, transport_->rank()) - members_.begin())),
      channel_(channel),
      counters_(std::move(counters)),
      agreement_(*transport_, members_, channel, settings.timeout),
      algorithms_(rank(), size(), [this](Exchange& exchange) { exchange_data(exchange); }) {}

std::shared_ptr<Communicator> Communicator::world(std::shared_ptr<Transport> transport,
                                                  JobSettings settings) {
  settings.timeout = std::min<std::chrono::duration<double>>(settings.timeout, for_ever);
  std::vector<int> members(transport->size());
  std::iota(members.begin(), members.end(), 0);
  auto launches = std::make_shared<RankLaunches>(transport->name() == std::string_view("threads"));
  std::shared_ptr<Communicator> world(new Communicator(std::move(transport), settings,
                                                       std::move(launches), std::move(members), 0,
                                                       std::make_shared<Counters>()));
  world->family_ = world->own_family_ =
      std::make_shared<Family>(Family{.next_channel = Agreement::channels});
  return world;
}

std::shared_ptr<Communicator> Communicator::split(int color, int key) {
  const std::shared_ptr<Family> family = family_.lock();
  check(family != nullptr, "split: the job has ended");
  struct Wish {
    int color, key, rank, channel;
  };
  const Array all({size(), std::int64_t{sizeof(Wish)}}, uint8, cpu);
  const std::span wishes(reinterpret_cast<Wish*>(all.bytes().data()), size());
  wishes[rank_] = {color, key, rank_, family->next_channel};
  submit({Collective::all_gather, all.select(0, rank_), "splitting the group"},
         all.select(0, rank_), all)
      .wait();

  std::ranges::sort(wishes, {}, [](const Wish& wish) { return std::pair(wish.key, wish.rank); });
  std::vector<int> members;
  for (const Wish& wish : wishes) {
    if (wish.color == color) members.push_back(members_[wish.rank]);
  }
  const int channel = std::ranges::max(wishes, {}, &Wish::channel).channel;
  family->next_channel = channel + Agreement::channels;
  check(family->next_channel <= most_channels, "split: a job can have at most {} groups",
        most_channels / Agreement::channels);

  const auto counters = std::make_shared<Counters>();
  counters->parent = counters_;
  std::shared_ptr<Communicator> group(
      new Communicator(transport_, settings_, launches_, std::move(members), channel, counters));
  group->family_ = family;
  group->options_ = options_;
  return family->groups.emplace_back(std::move(group));
}

std::shared_ptr<Communicator> Communicator::twin() {
  std::shared_ptr<Communicator> group = split(0, 0);
  group->counters_->parent = nullptr;
  return group;
}

CommStats Communicator::stats() const {
  CommStats stats = counters_->calls;
  stats.bytes_sent = counters_->bytes_sent;
  return stats;
}

void Communicator::count(std::int64_t CommStats::* calls) {
  for (Counters* level = counters_.get(); level != nullptr; level = level->parent.get())
    ++(level->calls.*calls);
}

void Communicator::count_bytes(const Job& job, std::int64_t bytes) {
  if (job.recording) job.recording->facts.bytes_sent += bytes;
  for (Counters* level = counters_.get(); level != nullptr; level = level->parent.get())
    level->bytes_sent += bytes;
}

Work Communicator::all_reduce(const Array& data, ReduceOp op, std::string_view label) {
  count(&CommStats::all_reduces);
  const bool ring = options_.all_reduce == dist::AllReduceAlgorithm::ring;
  return submit({ring ? Collective::ring_all_reduce : Collective::all_reduce, data, label, op},
                data, data);
}

Work Communicator::all_gather(const Array& whole, const Array& own, std::string_view label) {
  count(&CommStats::all_gathers);
  return submit({Collective::all_gather, own, label}, own, whole);
}

std::vector<std::int64_t> Communicator::share_lengths(const std::vector<std::int64_t>& lengths,
                                                      std::string_view label) {
  const Array all({size(), std::ssize(lengths)}, int64, cpu);
  const Array own = all.select(0, rank_);
  std::ranges::copy(lengths, own.data<std::int64_t>());
  submit({Collective::all_gather, own, fmt::format("the lengths of {}", label)}, own, all).wait();
  return {all.data<std::int64_t>(), all.data<std::int64_t>() + all.numel()};
}

Array Communicator::gather_unequal(const Array& own, std::string_view label) {
  count(&CommStats::all_gathers);
  std::vector<Route> routes;
  std::int64_t bytes = 0;
  for (const std::int64_t length : share_lengths({own.nbytes()}, label)) {
    routes.push_back({{0, own.nbytes()}, {bytes, length}});
    bytes += length;
  }
  Array whole({bytes / element_size(own.dtype())}, own.dtype(), own.device());
  submit({Collective::all_gather, whole, label}, own, whole, std::move(routes)).wait();
  return whole;
}

std::vector<Array> Communicator::gather_to_first(const Array& own, std::string_view label) {
  count(&CommStats::all_gathers);
  const std::vector<std::int64_t> lengths = share_lengths({own.nbytes()}, label);
  std::vector<Route> routes(size());
  routes[0].sent = {0, own.nbytes()};
  std::int64_t bytes = 0;
  for (int peer = 0; peer < size() && rank_ == 0; bytes += lengths[peer++])
    routes[peer].received = {bytes, lengths[peer]};
  const Array all({bytes}, uint8, cpu);
  Signature signature(Collective::all_to_all, own, label);
  signature.count = std::reduce(lengths.begin(), lengths.end());  // the same on all ranks
  submit(signature, own, all, routes).wait();

  std::vector<Array> parts;
  for (int peer = 0; peer < size() && rank_ == 0; ++peer)
    parts.push_back(all.narrow(0, routes[peer].received.first, lengths[peer]));
  return parts;
}

Work Communicator::all_to_all(const Array& output, const Array& input, std::string_view label) {
  count(&CommStats::all_to_alls);
  const std::int64_t part = input.nbytes() / size();
  std::vector<Route> routes(size());
  for (int peer = 0; peer < size(); ++peer)
    routes[peer] = {{peer * part, part}, {peer * part, part}};
  return submit({Collective::all_to_all, input, label}, input, output, std::move(routes));
}

std::vector<Array> Communicator::exchange_unequal(const Array& input,
                                                  const std::vector<std::int64_t>& counts,
                                                  std::string_view label) {
  count(&CommStats::all_to_alls);
  const std::vector<std::int64_t> all_counts = share_lengths(counts, label);
  const std::int64_t element = element_size(input.dtype());
  std::vector<Route> routes;
  std::int64_t sent = 0;
  std::int64_t received = 0;
  for (int peer = 0; peer < size(); ++peer) {
    const Route& route = routes.emplace_back(Route{
        {sent, counts[peer] * element}, {received, all_counts[peer * size() + rank_] * element}});
    sent += route.sent.size;
    received += route.received.size;
  }
  const Array output({received / element}, input.dtype(), input.device());
  Signature signature(Collective::all_to_all, input, label);
  signature.count = std::reduce(all_counts.begin(), all_counts.end());  // the same on all ranks
  submit(signature, input, output, routes).wait();

  std::vector<Array> parts;
  parts.reserve(routes.size());
  for (const Route& route : routes)
    parts.push_back(
        output.narrow(0, route.received.first / element, route.received.size / element));
  return parts;
}

Work Communicator::reduce_scatter(const Array& own, const Array& whole, ReduceOp op,
                                  std::string_view label) {
  count(&CommStats::reduce_scatters);
  return submit({Collective::reduce_scatter, whole, label, op}, whole, own);
}

Work Communicator::broadcast(const Array& data, int source, std::string_view label) {
  count(&CommStats::broadcasts);
  return submit({Collective::broadcast, data, label, {}, source}, data, data);
}

Work Communicator::barrier(std::string_view label) {
  count(&CommStats::barriers);
  return submit({Collective::barrier, {}, label});
}

Work Communicator::transfer(const Array& data, int from, int to, std::string_view label) {
  count(from == rank_ ? &CommStats::sends : &CommStats::receives);
  std::unique_ptr<Communicator>& pair = pairs_[{from, to}];
  if (!pair) {
    pair.reset(new Communicator(transport_, settings_, launches_, {members_[from], members_[to]},
                                channel_ + (from < to ? 1 : 2), counters_));
  }
  pair->options_ = options_;
  return pair->submit({Collective::send, data, label}, data, data);
}

void Communicator::sum_over_ranks(const Array& array) {
  const bool needs_order = kernels::same_bits_asked() && is_floating_point(array.dtype());
  if (!needs_order || array.device().type != DeviceType::cuda || !settings_.nccl)
    return all_reduce(array, ReduceOp::sum, "sharded state").wait();
  // NCCL adds in an order of its own choice, so in an exact run it only moves the terms.
  const Array terms({size(), array.numel()}, array.dtype(), array.device());
  gather_from_ranks(terms, array);
  const Array total = kernels::clone(terms.select(0, 0), compute_type(array.dtype()));
  for (int rank = 1; rank < size(); ++rank) kernels::write(terms.select(0, rank), {total, true});
  kernels::copy(total, array.flat());
}

void Communicator::sum_parts_over_ranks(const Array& own, const Array& all) {
  reduce_scatter(own, all, ReduceOp::sum, "split positions").wait();
}

// The send and the receive are one collective. As two calls they could deadlock, with every rank of
// the ring waiting in its send.
std::function<void()> Communicator::pass_to_next(const Array& sent, const Array& received,
                                                 std::string_view label) {
  count(&CommStats::all_to_alls);
  std::vector<Route> routes(size());
  routes[(rank_ + 1) % size()].sent = {0, sent.nbytes()};
  routes[(rank_ + size() - 1) % size()].received = {0, received.nbytes()};
  Work work = submit({Collective::all_to_all, sent, label}, sent, received, std::move(routes));
  return [work]() mutable { work.wait(); };
}

void Communicator::gather_from_ranks(const Array& all, const Array& own) {
  all_gather(all, own, "sharded state").wait();
}

void Communicator::leave() {
  std::vector<Communicator*> all{this};
  for (const auto& group : own_family_->groups) all.push_back(group.get());
  std::vector<Agreement*> groups;
  for (Communicator* group : std::vector(all)) {
    groups.push_back(&group->agreement_);
    for (const auto& [ends, pair] : group->pairs_) all.push_back(pair.get());
  }
  const auto on_every_stream = [&](void (*task)(Communicator&)) {
    std::vector<Event> events;
    events.reserve(all.size());
    for (Communicator* each : all) events.push_back(each->stream_.submit([=] { task(*each); }));
    for (const Event& event : events) event.wait();
  };

  on_every_stream([](Communicator& /*finishing what it was given*/) {});
  for (const Communicator* each : all) {
    if (each->lane_) each->lane_->drain();
  }
  stream_.submit([&] { Agreement::leave(groups); }).wait();
  on_every_stream([](Communicator& each) {
    if (each.lane_) each.lane_->close();
  });
}

GpuLane& Communicator::lane_for(Device device) {
  if constexpr (built_with_cuda) {
    if (!lane_)
      lane_ = GpuLane::open({device, rank(), size(), settings_.nccl, settings_.timeout},
                            algorithms_, agreement_, launches_);
  }
  check(lane_->device() == device, "a rank's collectives use one GPU: first {}, and now {}",
        lane_->device(), device);
  return *lane_;
}

Work Communicator::submit(Signature signature, const Array& input, const Array& output,
                          std::vector<Route> routes) {
  if (size() == 1) {
    if (signature.count > 0 && input.bytes().data() != output.bytes().data())
      kernels::copy(input.flat(), output.flat());
    return {};
  }
  signature.number = submitted_ + 1;
  Job job{.signature = signature,
          .link = options_.simulated_link,
          .routes = std::move(routes),
          .recording = start_recording(signature)};
  const auto submitted = std::make_shared<Submitted>();
  GpuLane::Issued issued;
  if (signature.count > 0) {
    job.input = input.bytes();
    job.output = output.bytes();
    submitted->arrays = {input, output};
    if (signature.device == DeviceType::cuda)
      issued = lane_for(input.device()).issue(job, submitted->arrays);
  }
  ++submitted_;
  if (issued.ticket) {
    submitted->ticket = std::move(issued.ticket);
    submitted->arrays.clear();
    count_bytes(job, ring_traffic(job, rank(), size()));
    if (!history_) history_.emplace();
  }
  // The task holds the arrays too, in case the caller drops the handle.
  submitted->done = stream_.submit([this, job, arrays = submitted->arrays, after = issued.after,
                                    run = std::move(issued.run)] { carry_out(job, after, run); });
  if (history_) {
    // A trace shows how long the ranks waited for each other, so a traced collective always waits
    // for the ranks to agree, as one that was not foreseen does.
    if (!history_->add(signature) || job.recording) surprise_ = submitted->done;
    submitted->surprise = surprise_;
  }
  return Work(submitted);
}

std::shared_ptr<Recording> Communicator::start_recording(const Signature& signature) const {
  if (tracing.recorder == nullptr || tracing.recorder->full()) return nullptr;
  const bool receives = signature.kind == Collective::send && rank_ == 1;
  const bool ring = signature.kind == Collective::ring_all_reduce;
  return std::make_shared<Recording>(Recording{
      tracing.recorder->shared_from_this(),
      {.name = receives ? "recv" : name_of(ring ? Collective::all_reduce : signature.kind),
       .category = "communication",
       .lane = Recorder::first_communication_lane + channel_},
      {signature.label.data(), fmt::format("{}.{}", channel_, members_[0]), signature.number}});
}

void Communicator::carry_out(const Job& job, const Event& after,
                             const std::function<void()>& on_gpu) {
  running_ = &job;
  try {
    after.wait();
    const Moment begin = Moment::now();
    agreement_.reach(job);
    if (job.recording) {
      job.recording->span.begin = begin;
      job.recording->facts.waited_seconds =
          std::chrono::duration<double>(Clock::now() - begin.host).count();
    }
    if (on_gpu) return on_gpu();
    job.record(nullptr, [&] {
      if (job.signature.count > 0) algorithms_.run(job);
    });
  } catch (...) {
    launches_->order.note_failure(std::current_exception());
    throw;
  }
}

void Communicator::exchange_data(Exchange& exchange) {
  count_bytes(*running_, total_size(exchange.sends));
  agreement_.move_data(exchange);
}

}  // namespace shardgrad::detail
