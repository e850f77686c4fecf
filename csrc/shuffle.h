// Shuffles that depend on nothing but their seed. std::shuffle and numpy's generators may change between versions,
// and a resumed run must read the same samples on any machine.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <stdexcept>
#include <utility>

// The SplitMix64 generator (Steele, Lea and Flood), as a function of the draw's number instead of a state.
inline uint64_t random_bits(uint64_t seed, uint64_t draw) {
  uint64_t bits = seed + (draw + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Gives a Fisher-Yates shuffle the partner of each place, from the last place down. A copy goes on independently.
struct Draws {
  std::function<int64_t(int64_t)> partner;
};

inline Draws split_mix_draws(uint64_t seed) {
  return {[seed](int64_t place) { return random_bits(seed, place) % (place + 1); }};
}

// Those of numpy.random.RandomState(seed).shuffle, which numpy promises never to change: a Mersenne Twister's bits,
// masked, and drawn again while they are too large.
inline Draws numpy_draws(uint32_t seed) {
  return {[twister = std::mt19937(seed)](int64_t place) mutable {
    const uint64_t mask = ~uint64_t{0} >> __builtin_clzll(place);
    while (true) {
      uint64_t bits = twister();
      if (place > UINT32_MAX) bits = bits << 32 | twister();
      if (const int64_t partner = bits & mask; partner <= place) return partner;
    }
  }};
}

inline void shuffle(int64_t* values, int64_t count, Draws& draws) {
  for (int64_t last = count - 1; last > 0; --last) std::swap(values[last], values[draws.partner(last)]);
}

// Item `position` of a shuffle of 0 .. count - 1 that is never stored, as an epoch may have billions of samples.
// A Feistel network permutes the numbers below a power of four; it is applied until the result is below `count`.
inline int64_t permuted(int64_t position, int64_t count, uint64_t seed) {
  if (position < 0 || position >= count) throw std::out_of_range("the position is outside the permutation");
  constexpr int rounds = 8;
  int half_bits = 4;  // narrower halves mix poorly
  while (half_bits < 32 && count >> (2 * half_bits)) ++half_bits;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;

  uint64_t value = position;
  do {
    uint64_t left = value >> half_bits, right = value & mask;
    for (int round = 0; round < rounds; ++round) {
      left ^= random_bits(seed, right * rounds + round) & mask;
      std::swap(left, right);
    }
    value = left << half_bits | right;
  } while (value >= static_cast<uint64_t>(count));
  return value;
}
