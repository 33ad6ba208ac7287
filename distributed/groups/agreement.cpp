#include "shardgrad/distributed/groups/agreement.h"

#include <algorithm>
#include <deque>
#include <thread>

#include "shardgrad/core/check.h"

namespace shardgrad::detail {
namespace {

std::vector<int> distinct(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

std::vector<int> without(std::vector<int> ranks, int own) {
  std::erase(ranks, own);
  return ranks;
}

}  // namespace

Agreement::Agreement(Transport& transport, const std::vector<int>& members, int channel,
                     std::chrono::duration<double> timeout)
    : transport_(transport),
      members_(members),
      peers_(without(members, transport.rank())),
      rank_(static_cast<int>(std::ranges::find(members, transport.rank()) - members.begin())),
      channel_(channel),
      timeout_(std::chrono::round<Clock::duration>(timeout)),
      announcer_(transport, peers_, channel + channels - Announcer::channels,
                 std::min<Clock::duration>(timeout_ / 8, std::chrono::seconds(10))) {}

void Agreement::address(std::vector<Message>& messages, Bytes bytes, int channel) const {
  for (const int peer : peers_) messages.push_back({peer, bytes, channel});
}

Exchange Agreement::round(int distance, Bytes sent, Bytes received) const {
  return {{{members_[(rank_ + distance) % size()], sent, channel_}},
          {{members_[(rank_ + size() - distance) % size()], received, channel_}}};
}

void Agreement::reach(const Job& job) {
  const Signature previous = std::exchange(running_, job.signature);
  link_ = job.link;
  if (size() > few_ranks) {
    if (agree_in_rounds(announcer_.has_announced(previous.number))) clear_announcements(previous);
    return;
  }
  Note own{running_};
  Exchange exchange;
  address(exchange.sends, own.bytes(), channel_);
  exchange.receives = exchange.sends;
  compare(exchange, running_, deadline());
}

/// Returns whether `announced` holds on any rank.
bool Agreement::agree_in_rounds(bool announced) {
  const Clock::time_point limit = deadline();
  Note own{.signature = running_, .announced = announced ? 1 : 0};
  std::vector<int> late;
  announcer_.begin(running_);
  for (int distance = 1; distance < size() && late.empty(); distance *= 2) {
    Note heard;
    Exchange exchange = round(distance, own.bytes(), heard.bytes());
    try {
      late = run(exchange, limit);
    } catch (const PeerFailure&) {
      own.differs = 1;  // going on brings all ranks to the roll call, where each sees who is gone
    }
    if (heard.differs != 0 || heard.signature != running_) own.differs = 1;
    own.announced |= heard.announced;
  }
  announcer_.end();
  if (own.differs != 0 || !late.empty()) call_the_roll(late, limit);
  return own.announced != 0;
}

void Agreement::call_the_roll(const std::vector<int>& late, Clock::time_point deadline) {
  // By then, every rank that arrived before the deadline has announced itself.
  deadline = std::max(deadline, Clock::now()) + announcer_.patience();
  announcer_.announce(running_);
  Exchange exchange;
  address(exchange.receives, {}, announcer_.channel(running_.number));
  try {
    compare(exchange, running_, deadline);
  } catch (const PeerFailure&) {
    throw;
  } catch (const Error&) {
    announcer_.finish(running_.number, deadline);  // this error ends the process at once
    throw;
  }
  throw_stalled(late.empty() ? peers_ : late);
}

/// Some ranks announced a collective that then went well, and their messages are still waiting. To
/// empty that channel, every rank announces the collective and receives from all the others.
void Agreement::clear_announcements(const Signature& announced) {
  announcer_.announce(announced);
  Exchange exchange;
  address(exchange.receives, {}, announcer_.channel(announced.number));
  compare(exchange, announced, deadline());
  if (!announcer_.finish(announced.number, deadline())) throw_stalled(peers_);
}

void Agreement::leave(const std::vector<Agreement*>& groups) {
  Agreement& world = *groups[0];
  const Signature leaving(Collective::leave, {}, {});
  std::vector<Signature> last;
  std::deque<Note> own;
  Exchange exchange;
  for (Agreement* group : groups) {
    const std::int64_t number = last.emplace_back(group->running_).number;
    Note& note = own.emplace_back(
        Note{.signature = leaving, .announced = group->announcer_.has_announced(number) ? 1 : 0});
    for (int i = 0; i < channels - Announcer::channels; ++i)
      group->address(exchange.sends, note.bytes(), group->channel_ + i);
    if (group->size() > few_ranks)
      group->address(exchange.sends, note.bytes(), group->announcer_.channel(number + 1));
    group->running_ = leaving;
    group->link_.reset();
  }
  exchange.receives = exchange.sends;
  // A rank that has finished waits as long as the others work, as a launcher would.
  const std::vector<Note> heard = world.compare(exchange, leaving, Clock::now() + for_ever);

  for (std::size_t i = 0; i < groups.size(); ++i) {
    bool announced = own[i].announced != 0;
    for (std::size_t k = 0; k < heard.size(); ++k) {
      if (exchange.receives[k].channel == groups[i]->channel_ && heard[k].announced != 0)
        announced = true;
    }
    if (announced) groups[i]->clear_announcements(last[i]);
  }
}

/// Runs an exchange that receives notes, and throws unless all of them come and equal `own`.
std::vector<Note> Agreement::compare(Exchange exchange, const Signature& own,
                                     Clock::time_point deadline) {
  std::vector<Note> heard(exchange.receives.size());
  for (std::size_t i = 0; i < heard.size(); ++i) exchange.receives[i].bytes = heard[i].bytes();
  std::vector<int> absent = run(exchange, deadline);
  if (absent.empty() && std::ranges::count(heard, own, &Note::signature) == std::ssize(heard))
    return heard;

  std::map<int, std::optional<Signature>> by_rank{{transport_.rank(), own}};
  for (std::size_t i = 0; i < heard.size(); ++i) {
    std::optional<Signature>& doing = by_rank[exchange.receives[i].peer];
    if (heard[i].signature != Signature() && doing.value_or(own) == own) doing = heard[i].signature;
  }
  // A peer whose signature came has arrived, even if it gave up before it received this rank's.
  const auto silent = [&](int peer) { return !by_rank[peer]; };
  if (std::ranges::any_of(absent, silent)) std::erase_if(absent, std::not_fn(silent));
  const char* advice = own.kind == Collective::send
                           ? "\nA send waits for its receive. If two ranks, or all ranks of a "
                             "ring, send first or receive first, use send_async before recv"
                           : "";
  if (!absent.empty())
    throw PeerFailure(fmt::format("{} did not reach a collective within {} s:{}{}",
                                  name_ranks(absent), seconds(), describe_ranks(by_rank), advice));
  fail("the ranks disagree about the next collective:{}", describe_ranks(by_rank));
}

void Agreement::move_data(Exchange& exchange) {
  for (std::vector<Message>* messages : {&exchange.sends, &exchange.receives}) {
    for (Message& message : *messages) message = {members_[message.peer], message.bytes, channel_};
  }
  run_or_throw(exchange);
}

std::int64_t Agreement::highest(std::int64_t value) {
  for (int distance = 1; distance < size(); distance *= 2) {
    std::int64_t heard = 0;
    Exchange exchange = round(distance, std::as_writable_bytes(std::span(&value, 1)),
                              std::as_writable_bytes(std::span(&heard, 1)));
    run_or_throw(exchange);
    value = std::max(value, heard);
  }
  return value;
}

/// Runs an exchange, at the speed of the simulated link if there is one. Returns the world ranks of
/// the peers that missed the deadline.
std::vector<int> Agreement::run(Exchange& exchange, Clock::time_point deadline) {
  const Clock::time_point started = Clock::now();
  std::vector<int> late;
  try {
    late = distinct(transport_.run(exchange, deadline));
  } catch (const LostPeers& lost) {
    const bool leaving = running_.kind == Collective::leave;
    throw PeerFailure(fmt::format("lost the connection to {}, which died or failed, during {}",
                                  name_ranks(distinct(lost.ranks)),
                                  leaving ? "the wait for the job's end" : describe(running_)));
  }
  const auto busiest =
      static_cast<double>(std::max(total_size(exchange.sends), total_size(exchange.receives)));
  if (link_ && late.empty() && busiest > 0) {
    std::this_thread::sleep_until(
        started +
        std::chrono::duration<double>(link_->latency_seconds + busiest / link_->bytes_per_second));
  }
  return late;
}

void Agreement::run_or_throw(Exchange& exchange) {
  const std::vector<int> late = run(exchange, deadline());
  if (!late.empty()) throw_stalled(late);
}

void Agreement::throw_stalled(const std::vector<int>& ranks) const {
  throw PeerFailure(fmt::format("{} stalled for {} s during {}", name_ranks(ranks), seconds(),
                                describe(running_)));
}

}  // namespace shardgrad::detail
