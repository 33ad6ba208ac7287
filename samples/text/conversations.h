#pragma once

#include <set>

#include "text/chat_template.h"
#include "training/require.h"

namespace samples {

/// JSON Lines of {"messages": …} or {"prompt": …, "completion": …}, with a sample for each line.
class Conversations {
 public:
  /// The target at positions that add nothing to the loss.
  static constexpr std::int64_t ignored = -100;

  /// A folder in `paths` stands for the files below it. A conversation is cut to `context` + 1 ids,
  /// which give `context` inputs. The chat template of `model_folder` is read only if a line has
  /// messages.
  Conversations(const std::vector<std::string>& paths, const Tokenizer& tokenizer,
                const std::filesystem::path& model_folder, std::int64_t context);

  std::int64_t size() const { return std::ssize(*samples_); }
  /// How many conversations were cut to the context.
  std::int64_t cut() const { return cut_; }
  /// How many conversations have no target left to learn.
  std::int64_t without_targets() const { return without_targets_; }
  std::uint32_t checksum() const { return checksum_; }
  std::int32_t largest_id() const { return largest_id_; }
  /// The ids with which the conversations' last answers end.
  const std::set<std::int32_t>& end_ids() const { return end_ids_; }

  /// The conversations from `first` to `end`, as int64 inputs and their next ids as targets. The
  /// samples that are fetched together are padded on the right to the longest of them.
  sg::dist::Dataset samples(std::int64_t first, std::int64_t end) const;

 private:
  struct Sample {
    std::vector<std::int32_t> inputs;
    std::vector<std::int32_t> targets;
  };

  void add(const MarkedIds& marked, std::int64_t context);

  std::shared_ptr<std::vector<Sample>> samples_ = std::make_shared<std::vector<Sample>>();
  std::int64_t cut_ = 0;
  std::int64_t without_targets_ = 0;
  std::uint32_t checksum_ = 0;
  std::int32_t largest_id_ = 0;
  std::set<std::int32_t> end_ids_;
};

/// Drops the positions after the last one that has a target in any row, but keeps at least one.
std::pair<sg::Tensor, sg::Tensor> without_padding(const sg::Tensor& inputs,
                                                  const sg::Tensor& targets);

}  // namespace samples
