#include "shardgrad/autograd/split/cut.h"

#include <algorithm>
#include <map>

namespace shardgrad::detail {

Cut::Cut(const std::vector<Piece>& pieces, std::int64_t repeats) : repeats_(repeats) {
  for (const Piece& piece : pieces) {
    if (!pieces_.empty() && pieces_.back().rank == piece.rank) {
      pieces_.back().length += piece.length;
    } else if (piece.length > 0) {
      pieces_.push_back(piece);
    }
  }
  const std::int64_t count = std::ssize(pieces_);
  for (std::int64_t period = 2; period < count; ++period) {
    if (count % period != 0 ||
        !std::equal(pieces_.begin() + period, pieces_.end(), pieces_.begin()))
      continue;
    repeats_ *= count / period;
    pieces_.resize(period);
    return;
  }
}

Cut Cut::evenly(std::int64_t length, int ranks, std::int64_t repeats) {
  std::vector<Piece> pieces;
  pieces.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    pieces.push_back({rank, length / ranks + (rank < length % ranks ? 1 : 0)});
  return Cut(pieces, repeats);
}

Cut Cut::balanced(std::int64_t length, int ranks) {
  const int count = 2 * ranks;
  std::vector<Piece> pieces;
  pieces.reserve(count);
  for (int i = 0; i < count; ++i)
    pieces.push_back({std::min(i, count - 1 - i), length / count + (i < length % count ? 1 : 0)});
  return Cut(pieces);
}

Cut Cut::joined(const std::vector<Cut>& cuts) {
  std::vector<Piece> pieces;
  for (const Cut& cut : cuts) {
    for (std::int64_t i = 0; i < cut.repeats_; ++i)
      pieces.insert(pieces.end(), cut.pieces_.begin(), cut.pieces_.end());
  }
  return Cut(pieces);
}

std::int64_t Cut::size() const {
  std::int64_t period = 0;
  for (const Piece& piece : pieces_) period += piece.length;
  return period * repeats_;
}

std::int64_t Cut::size_on(int rank) const {
  std::int64_t period = 0;
  for (const Piece& piece : pieces_) period += piece.rank == rank ? piece.length : 0;
  return period * repeats_;
}

bool Cut::is_even(int ranks) const {
  for (int rank = 1; rank < ranks; ++rank) {
    if (size_on(rank) != size_on(0)) return false;
  }
  return true;
}

std::int64_t Cut::largest_part(int ranks) const {
  std::int64_t largest = 0;
  for (int rank = 0; rank < ranks; ++rank) largest = std::max(largest, size_on(rank));
  return largest;
}

std::vector<Cut::Stretch> Cut::stretches() const {
  std::vector<Stretch> all;
  std::map<int, std::int64_t> owned;
  std::int64_t first = 0;
  for (std::int64_t repeat = 0; repeat < repeats_; ++repeat) {
    for (const auto& [rank, length] : pieces_) {
      all.push_back({rank, first, owned[rank], length});
      first += length;
      owned[rank] += length;
    }
  }
  return all;
}

std::vector<std::int64_t> Cut::places_of(int rank) const {
  std::vector<std::int64_t> places;
  for (const Stretch& stretch : stretches()) {
    for (std::int64_t i = 0; stretch.rank == rank && i < stretch.length; ++i)
      places.push_back(stretch.first + i);
  }
  return places;
}

bool Cut::in_rank_order() const {
  return repeats_ == 1 && std::ranges::is_sorted(pieces_, {}, &Piece::rank);
}

std::int64_t Cut::first_of(int rank) const {
  std::int64_t first = 0;
  for (const Piece& piece : pieces_) first += piece.rank < rank ? piece.length : 0;
  return first;
}

Cut Cut::sliced(std::int64_t first, std::int64_t end) const {
  std::vector<Piece> pieces;
  for (const Stretch& stretch : stretches()) {
    const std::int64_t length =
        std::min(end, stretch.first + stretch.length) - std::max(first, stretch.first);
    if (length > 0) pieces.push_back({stretch.rank, length});
  }
  return Cut(pieces);
}

std::optional<Cut> Cut::scaled(std::int64_t times, std::int64_t over) const {
  std::vector<Piece> pieces = pieces_;
  for (Piece& piece : pieces) {
    if (over == 0 || piece.length * times % over != 0) return std::nullopt;
    piece.length = piece.length * times / over;
  }
  return Cut(pieces, repeats_);
}

}  // namespace shardgrad::detail
