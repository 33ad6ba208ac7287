#include "shardgrad/autograd/split/cut.h"

#include <algorithm>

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

std::vector<std::int64_t> Cut::places_of(int rank) const {
  std::vector<std::int64_t> places;
  std::int64_t first = 0;
  for (std::int64_t repeat = 0; repeat < repeats_; ++repeat) {
    for (const Piece& piece : pieces_) {
      for (std::int64_t i = 0; piece.rank == rank && i < piece.length; ++i)
        places.push_back(first + i);
      first += piece.length;
    }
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

std::optional<Cut> Cut::scaled(std::int64_t times, std::int64_t over) const {
  std::vector<Piece> pieces = pieces_;
  for (Piece& piece : pieces) {
    if (over == 0 || piece.length * times % over != 0) return std::nullopt;
    piece.length = piece.length * times / over;
  }
  return Cut(pieces, repeats_);
}

}  // namespace shardgrad::detail
