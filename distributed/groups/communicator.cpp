#include "shardgrad/distributed/groups/communicator.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/kernels/launch.h"
#include "shardgrad/kernels/same_bits.h"

namespace shardgrad::detail {

using dist::CommStats;
using dist::ReduceOp;
using dist::Work;

namespace {

constexpr std::chrono::duration<double> for_ever = std::chrono::years(100);
constexpr int most_channels = 32767;  // the tags that every MPI has

Bytes bytes_of(Signature& signature) { return std::as_writable_bytes(std::span(&signature, 1)); }

std::vector<int> distinct(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

std::int64_t total_size(const std::vector<Message>& messages) {
  std::int64_t total = 0;
  for (const Message& message : messages) total += std::ssize(message.bytes);
  return total;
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
                           std::vector<int> members, int channel,
                           std::shared_ptr<Counters> counters)
    : transport_(std::move(transport)),
      settings_(settings),
      members_(std::move(members)),
      rank_(static_cast<int>(std::ranges::find(members_, transport_->rank()) - members_.begin())),
      channel_(channel),
      counters_(std::move(counters)),
      algorithms_(rank(), size(), [this](Exchange& exchange) { exchange_data(exchange); }) {}

std::shared_ptr<Communicator> Communicator::world(std::shared_ptr<Transport> transport,
                                                  JobSettings settings) {
  settings.timeout = std::min(settings.timeout, for_ever);
  std::vector<int> members(transport->size());
  std::iota(members.begin(), members.end(), 0);
  std::shared_ptr<Communicator> world(new Communicator(
      std::move(transport), settings, std::move(members), 0, std::make_shared<Counters>()));
  world->family_ = world->own_family_ =
      std::make_shared<Family>(Family{.next_channel = channels_per_group});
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
  family->next_channel = channel + channels_per_group;
  check(family->next_channel <= most_channels, "split: a job can have at most {} groups",
        most_channels / channels_per_group);

  const auto counters = std::make_shared<Counters>();
  counters->parent = counters_;
  std::shared_ptr<Communicator> group(
      new Communicator(transport_, settings_, std::move(members), channel, counters));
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

void Communicator::count_bytes(std::int64_t bytes) {
  bytes_of_running_ += bytes;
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
    pair.reset(new Communicator(transport_, settings_, {members_[from], members_[to]},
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

void Communicator::gather_from_ranks(const Array& all, const Array& own) {
  all_gather(all, own, "sharded state").wait();
}

void Communicator::leave() {
  std::vector<const Communicator*> groups{this};
  std::vector<Communicator*> all{this};
  for (const auto& group : own_family_->groups) groups.push_back(all.emplace_back(group.get()));
  for (const Communicator* group : groups) {
    for (const auto& [ends, pair] : group->pairs_) all.push_back(pair.get());
  }
  const auto on_every_stream = [&](void (*task)(Communicator&)) {
    std::vector<Event> events;
    events.reserve(all.size());
    for (Communicator* each : all) events.push_back(each->stream_.submit([=] { task(*each); }));
    for (const Event& event : events) event.wait();
  };

  on_every_stream([](Communicator& /*finishing what it was given*/) {});
  stream_
      .submit([&] {
        running_ = {{Collective::leave, {}, {}}};
        agree(channels_per_group, groups);
      })
      .wait();
  on_every_stream([](Communicator& each) {
    if (each.lane_) each.lane_->close();
  });
}

GpuLane& Communicator::lane_for(Device device) {
  if constexpr (built_with_cuda) {
    if (!lane_)
      lane_ =
          GpuLane::open({device, rank(), size(), settings_.nccl, settings_.timeout}, algorithms_);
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
  Job job{.signature = signature, .link = options_.simulated_link, .routes = std::move(routes)};
  const auto submitted = std::make_shared<Submitted>();
  if (signature.count > 0) {
    job.input = input.bytes();
    job.output = output.bytes();
    submitted->arrays = {input, output};
    if (signature.device == DeviceType::cuda) submitted->ticket = lane_for(input.device()).issue();
  }
  job.signature.number = ++submitted_;
  // The task holds the arrays too, in case the caller drops the handle.
  const bool traced = tracing.recorder != nullptr && !tracing.recorder->full();
  submitted->done = stream_.submit(
      [this, job, submitted, recorder = traced ? tracing.recorder->shared_from_this() : nullptr] {
        carry_out(job, submitted->ticket.get(), recorder.get());
      });
  return Work(submitted);
}

void Communicator::carry_out(const Job& job, GpuTicket* ticket, Recorder* recorder) {
  running_ = job;
  bytes_of_running_ = 0;
  Moment begin = Moment::now();
  agree(1, {this});
  const std::chrono::duration<double> waited = Clock::now() - begin.host;
  CUstream_st* const gpu_stream = ticket != nullptr ? lane_->prepare(job, *ticket) : nullptr;
  if (recorder != nullptr && ticket != nullptr) begin = recorder->now(gpu_stream);
  if (ticket != nullptr) {
    count_bytes(lane_->run(job, *ticket));
  } else if (job.signature.count > 0) {
    algorithms_.run(job);
  }
  if (recorder == nullptr) return;
  const bool receives = job.signature.kind == Collective::send && rank_ == 1;
  const bool ring = job.signature.kind == Collective::ring_all_reduce;
  recorder->add(
      {.name = receives ? "recv" : name_of(ring ? Collective::all_reduce : job.signature.kind),
       .category = "communication",
       .lane = Recorder::first_communication_lane + channel_,
       .begin = begin,
       .end = ticket != nullptr ? recorder->now(gpu_stream) : Moment::now(),
       .communication = Span::Communication{
           job.signature.label.data(), fmt::format("{}.{}", channel_, members_[0]),
           job.signature.number, bytes_of_running_, waited.count()}});
}

/// Returns the ranks of the world that were too late.
std::vector<int> Communicator::run(Exchange& exchange) {
  // A rank that has finished waits as long as the others work, as a launcher would.
  const auto patience = running_.signature.kind == Collective::leave ? for_ever : settings_.timeout;
  try {
    return distinct(transport_->run(
        exchange, Clock::now() + std::chrono::duration_cast<Clock::duration>(patience)));
  } catch (const LostPeers& lost) {
    const bool leaving = running_.signature.kind == Collective::leave;
    throw PeerFailure(
        fmt::format("lost the connection to {}, which died or failed, during {}",
                    name_ranks(distinct(lost.ranks)),
                    leaving ? "the wait for the job's end" : describe(running_.signature)));
  }
}

/// Compares the running signature with everyone's, on the first `channels` of each group.
void Communicator::agree(int channels, const std::vector<const Communicator*>& groups) {
  Signature& own = running_.signature;
  Exchange exchange;
  for (const Communicator* group : groups) {
    for (const int peer : group->members_) {
      for (int i = 0; i < channels && peer != transport_->rank(); ++i)
        exchange.sends.push_back({peer, bytes_of(own), group->channel_ + i});
    }
  }
  std::vector<Signature> posted(exchange.sends.size());
  exchange.receives = exchange.sends;
  for (std::size_t i = 0; i < posted.size(); ++i) exchange.receives[i].bytes = bytes_of(posted[i]);

  std::vector<int> absent = run(exchange);
  if (absent.empty() && std::ranges::count(posted, own) == std::ssize(posted)) return;

  std::map<int, std::optional<Signature>> by_rank{{transport_->rank(), own}};
  for (std::size_t i = 0; i < posted.size(); ++i) {
    std::optional<Signature>& doing = by_rank[exchange.receives[i].peer];
    if (posted[i] != Signature() && doing.value_or(own) == own) doing = posted[i];
  }
  // One whose signature came has arrived, even if it gave up before it took ours.
  const auto silent = [&](int peer) { return !by_rank[peer]; };
  if (std::ranges::any_of(absent, silent)) std::erase_if(absent, std::not_fn(silent));
  if (!absent.empty())
    throw PeerFailure(fmt::format("{} did not reach a collective within {} s:{}",
                                  name_ranks(absent), settings_.timeout.count(),
                                  describe_ranks(by_rank)));
  fail("the ranks disagree about the next collective:{}", describe_ranks(by_rank));
}

void Communicator::exchange_data(Exchange& exchange) {
  const Clock::time_point started = Clock::now();
  for (std::vector<Message>* messages : {&exchange.sends, &exchange.receives}) {
    for (Message& message : *messages) message = {members_[message.peer], message.bytes, channel_};
  }
  const std::int64_t sent = total_size(exchange.sends);
  count_bytes(sent);
  const std::vector<int> absent = run(exchange);
  if (!absent.empty())
    throw PeerFailure(fmt::format("{} stalled for {} s during {}", name_ranks(absent),
                                  settings_.timeout.count(), describe(running_.signature)));

  const auto busiest = static_cast<double>(std::max(sent, total_size(exchange.receives)));
  if (const std::optional<dist::Link>& link = running_.link; link && busiest > 0) {
    std::this_thread::sleep_until(
        started +
        std::chrono::duration<double>(link->latency_seconds + busiest / link->bytes_per_second));
  }
}

}  // namespace shardgrad::detail
