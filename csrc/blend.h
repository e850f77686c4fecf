// Two ways to interleave sources by weight. Neither has any randomness.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <limits>
#include <mutex>
#include <stdexcept>
#include <utility>
#include <vector>

// The source of a position, and how many earlier positions have the same source.
using Place = std::pair<int64_t, int64_t>;

// Needs no table. The sources are halved again and again. Of the first n positions that reach a group of sources, the
// left half takes its share of n, rounded. So every stretch of the run holds each source in proportion, to within a
// few samples. Whole weights keep the arithmetic exact at any position.
class HalvingBlend {
 public:
  explicit HalvingBlend(const std::vector<int64_t>& weights) : running_{0} {
    if (weights.empty()) throw std::invalid_argument("a blend needs a source");
    for (const int64_t weight : weights) {
      if (weight < 1 || weight > std::numeric_limits<int64_t>::max() - running_.back()) {
        throw std::invalid_argument("weights must be positive, and their sum must fit 63 bits");
      }
      running_.push_back(running_.back() + weight);
    }
  }

  Place locate(int64_t position) const {
    if (position < 0) throw std::out_of_range("the position is negative");
    size_t low = 0, high = running_.size() - 1;
    while (high - low > 1) {
      const int64_t went_left = left_count(position, low, high);
      if (left_count(Wide(position) + 1, low, high) > Wide(went_left)) {
        high = (low + high) / 2;
        position = went_left;
      } else {
        low = (low + high) / 2;
        position -= went_left;
      }
    }
    return {low, position};
  }

  // How many of the first `length` positions each source serves.
  std::vector<int64_t> counts(int64_t length) const {
    if (length < 0) throw std::out_of_range("the length is negative");
    std::vector<int64_t> served;
    append_counts(length, 0, running_.size() - 1, served);
    return served;
  }

 private:
  using Wide = unsigned __int128;

  Wide left_count(Wide length, size_t low, size_t high) const {
    const Wide left = running_[(low + high) / 2] - running_[low], total = running_[high] - running_[low];
    return (2 * length * left + total) / (2 * total);
  }

  void append_counts(int64_t length, size_t low, size_t high, std::vector<int64_t>& served) const {
    if (high - low == 1) return served.push_back(length);
    const int64_t left = left_count(length, low, high);
    append_counts(left, low, (low + high) / 2, served);
    append_counts(length - left, (low + high) / 2, high, served);
  }

  std::vector<int64_t> running_;
};

// Megatron's rule: each position goes to the source that lags its share the most. That depends on all positions before
// it, so the positions are gone through in order. Only the latest are kept, and an earlier one starts from 0 again.
class GreedyBlend {
 public:
  explicit GreedyBlend(std::vector<double> shares) : shares_(std::move(shares)), taken_(shares_.size()) {
    if (shares_.empty()) throw std::invalid_argument("a blend needs a source");
  }

  Place locate(int64_t position) {
    if (position < 0) throw std::out_of_range("the position is negative");
    const std::lock_guard<std::mutex> lock(growing_);
    reach(position);
    return latest_[latest_.size() - (served_ - position)];
  }

  // How many of the first `length` positions each source serves.
  std::vector<int64_t> counts(int64_t length) {
    if (length < 0) throw std::out_of_range("the length is negative");
    const std::lock_guard<std::mutex> lock(growing_);
    reach(length);
    std::vector<int64_t> served = taken_;
    for (auto place = latest_.end() - (served_ - length); place != latest_.end(); ++place) --served[place->first];
    return served;
  }

 private:
  static constexpr size_t kKept = 1 << 20;  // far more than a global batch, within which a rank goes back and forth

  // Makes `position` one of the latest.
  void reach(int64_t position) {
    if (position < served_ - static_cast<int64_t>(latest_.size())) {
      served_ = 0;
      latest_.clear();
      std::fill(taken_.begin(), taken_.end(), 0);
    }
    for (; served_ <= position; ++served_) {
      const size_t source = furthest_behind(std::max<double>(served_, 1));
      latest_.emplace_back(source, taken_[source]++);
      if (latest_.size() > kKept) latest_.pop_front();
    }
  }

  size_t furthest_behind(double served) const {
    size_t found = 0;
    double largest_lag = -std::numeric_limits<double>::infinity();
    for (size_t source = 0; source < shares_.size(); ++source) {
      if (const double lag = shares_[source] * served - taken_[source]; lag > largest_lag) {
        found = source;
        largest_lag = lag;
      }
    }
    return found;
  }

  std::vector<double> shares_;
  std::vector<int64_t> taken_;
  int64_t served_ = 0;
  std::deque<Place> latest_;
  std::mutex growing_;
};
