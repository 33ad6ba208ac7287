#include "shardgrad/distributed/state/verdict.h"

#include "shardgrad/core/check.h"
#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/distributed/state/manifest.h"

namespace shardgrad::detail {
namespace {

Verdict::Json outcome_of(const std::function<Verdict::Json()>& action) {
  try {
    return {{"result", action()}};
  } catch (const PeerFailure&) {
    throw;
  } catch (const std::exception& failure) {
    return {{"error", plain_message(failure)},
            {"newer_format", dynamic_cast<const NewerFormat*>(&failure) != nullptr}};
  }
}

Array encoded(const Verdict::Json& json) {
  const std::vector<std::uint8_t> bytes = Verdict::Json::to_cbor(json);
  Array array({std::ssize(bytes)}, uint8, cpu);
  std::ranges::copy(bytes, array.data<std::uint8_t>());
  return array;
}

Verdict::Json decoded(const Array& array) {
  const std::uint8_t* first = array.data<std::uint8_t>();
  return Verdict::Json::from_cbor(first, first + array.numel());
}

Verdict::Json judge(const std::vector<Array>& outcomes, const Verdict::Decide& decide) {
  std::vector<Verdict::Json> reports;
  for (const Array& bytes : outcomes) {
    Verdict::Json outcome = decoded(bytes);
    if (outcome.contains("error")) return outcome;
    reports.push_back(std::move(outcome["result"]));
  }
  return outcome_of([&] { return decide ? decide(reports) : reports[0]; });
}

}  // namespace

Verdict::Verdict(const dist::ProcessGroup& world, const std::string& label,
                 const std::function<Json()>& report, const Decide& decide)
    : outcome_(outcome_of(report)) {
  Communicator& ranks = *Communicator::of(world);
  std::vector<Array> outcomes;
  try {
    outcomes = ranks.gather_to_first(encoded(outcome_), label);
  } catch (const Error&) {
    // If this rank's own work failed, that is why the ranks are now in different collectives, so
    // its error is the more useful one.
    check(error().empty(), "{}", error());
    throw;
  }
  const Array own = world.rank() == 0 ? encoded(judge(outcomes, decide)) : Array({0}, uint8, cpu);
  outcome_ = decoded(ranks.gather_unequal(own, label));
}

Verdict::Json Verdict::decision(const std::string& context) const {
  check(!outcome_.contains("error"), "{}: {}", context, error());
  return outcome_.at("result");
}

std::string plain_message(const std::exception& failure) {
  const std::string message = failure.what();
  return message.substr(0, message.rfind(" (rank "));
}

}  // namespace shardgrad::detail
