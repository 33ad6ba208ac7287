#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::detail {

/// A collective for work that can fail on one rank, such as writing a file. Every rank reports,
/// rank 0 decides, and all get its decision or else the first error, so that none goes on alone.
class Verdict {
 public:
  using Json = nlohmann::json;
  using Decide = std::function<Json(const std::vector<Json>& reports)>;

  /// Without `decide`, rank 0's report is the decision.
  Verdict(const dist::ProcessGroup& world, const std::string& label,
          const std::function<Json()>& report, const Decide& decide = {});

  /// Throws the error, if there was one, after `context`.
  Json decision(const std::string& context) const;
  /// Empty if all went well.
  std::string error() const { return outcome_.value("error", ""); }
  bool is_newer_format() const { return outcome_.value("newer_format", false); }

 private:
  Json outcome_;
};

/// The message without the rank that `Error` has added to it.
std::string plain_message(const std::exception& failure);

}  // namespace shardgrad::detail
