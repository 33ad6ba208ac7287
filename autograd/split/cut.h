#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace shardgrad::detail {

/// Which rank owns each position of one dimension: a list of pieces, repeated. A joint projection
/// of query, key and value, for example, repeats a piece for each rank three times.
class Cut {
 public:
  struct Piece {
    int rank;
    std::int64_t length;

    bool operator==(const Piece&) const = default;
  };

  /// A piece with its start: `first` is its index in the whole, and `own_first` in the rank's part.
  struct Stretch {
    int rank;
    std::int64_t first;
    std::int64_t own_first;
    std::int64_t length;
  };

  Cut() = default;
  /// Finds the shortest form, so that equal cuts compare equal.
  explicit Cut(const std::vector<Piece>& pieces, std::int64_t repeats = 1);
  /// Nearly equal pieces in the order of the ranks; the first ones are the larger.
  static Cut evenly(std::int64_t length, int ranks, std::int64_t repeats = 1);
  /// An early and a late piece for each rank. Under a causal mask, late positions have more keys to
  /// look at, so this gives all ranks the same work.
  static Cut balanced(std::int64_t length, int ranks);
  static Cut joined(const std::vector<Cut>& cuts);

  bool operator==(const Cut&) const = default;

  std::int64_t repeats() const { return repeats_; }
  std::int64_t size() const;
  std::int64_t size_on(int rank) const;
  bool is_even(int ranks) const;
  std::int64_t largest_part(int ranks) const;
  std::vector<Stretch> stretches() const;
  /// The positions that `rank` owns, in order.
  std::vector<std::int64_t> places_of(int rank) const;
  /// Whether each rank owns one stretch, and those follow in the order of the ranks.
  bool in_rank_order() const;
  /// Where the stretch of `rank` begins, in a cut that is `in_rank_order`.
  std::int64_t first_of(int rank) const;

  Cut repeated(std::int64_t repeats) const { return Cut(pieces_, repeats); }
  /// The positions from `first` up to `end`, with their owners.
  Cut sliced(std::int64_t first, std::int64_t end) const;
  /// With every length multiplied by `times` and divided by `over`, if those are whole numbers.
  std::optional<Cut> scaled(std::int64_t times, std::int64_t over = 1) const;

 private:
  std::vector<Piece> pieces_;
  std::int64_t repeats_ = 1;
};

}  // namespace shardgrad::detail
