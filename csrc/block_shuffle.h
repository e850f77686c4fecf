// A Fisher-Yates shuffle of more numbers than memory may hold. It gives exactly the order of the plain one.
//
// The plain shuffle goes down from the last place, and swaps each with a partner at or below it. No later step touches
// that place again, so a swap with a partner in a lower block can wait until that block is in memory. The waiting swaps
// lie in a scratch file, sorted by the partner's block, so the file is read and written in long runs.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <vector>

#include "shuffle.h"

class BlockShuffle {
 public:
  // A block has 2^block_bits places. `scratch` gets 8 bytes a place, unless one block holds them all.
  BlockShuffle(int64_t count, int block_bits, int scratch) : count_(count), block_bits_(block_bits), scratch_(scratch) {
    if (count < 0 || count >> kValueBits) throw std::invalid_argument("a shuffle takes fewer than 2^40 items");
    if (block_bits < 0 || block_bits > kValueBits) throw std::invalid_argument("the block size is out of range");
    blocks_.resize(count ? ((count - 1) >> block_bits) + 1 : 0);
    if (blocks_.size() > 1 && block_bits > kPlaceBits) throw std::invalid_argument("the blocks are too large");
  }

  // Calls `emit` with the shuffled numbers 0 .. count - 1, a block at a time and from the first place on.
  template <typename Emit>
  void run(Draws& draws, Emit emit) {
    if (blocks_.empty()) return;
    for (size_t block = blocks_.size() - 1; block > 0; --block) {
      receive_swaps(block);
      send_swaps(block, draws);
    }
    receive_swaps(0);
    shuffle(values_.data(), values_.size(), draws);
    emit(values_);
    for (size_t block = 1; block < blocks_.size(); ++block) {
      collect(block);
      emit(values_);
    }
  }

 private:
  static constexpr int kValueBits = 40, kPlaceBits = 24;

  struct Swap {
    uint64_t value : kValueBits;    // what the upper place gives, and afterwards what it gets
    uint64_t partner : kPlaceBits;  // counted within the partner's block
  };

  struct Block {
    Draws draws;                // as they stood at the block's last place
    std::vector<int64_t> runs;  // where its swaps with each block start among its own, and then their end
  };

  int64_t start(size_t block) const { return static_cast<int64_t>(block) << block_bits_; }
  int64_t size(size_t block) const { return std::min(count_, start(block + 1)) - start(block); }

  // Brings a block into memory, and does the swaps that the blocks above it have left for it.
  void receive_swaps(size_t block) {
    values_.resize(size(block));
    std::iota(values_.begin(), values_.end(), start(block));
    for (size_t upper = blocks_.size() - 1; upper > block; --upper) {
      const std::vector<int64_t>& runs = blocks_[upper].runs;
      swaps_.resize(runs[block + 1] - runs[block]);
      transfer(pread, start(upper) + runs[block]);
      for (Swap& swap : swaps_) {
        if (swap.partner >= values_.size()) throw std::system_error(EIO, std::generic_category());
        swap.value = std::exchange(values_[swap.partner], static_cast<int64_t>(swap.value));
      }
      transfer(pwrite, start(upper) + runs[block]);
    }
  }

  // Does the swaps within the block, and stores every place under its partner's block.
  void send_swaps(size_t block, Draws& draws) {
    blocks_[block].draws = draws;
    draw_partners(block, draws);
    std::vector<int64_t> next(block + 2);
    for (const int64_t partner : partners_) ++next[(partner >> block_bits_) + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    blocks_[block].runs = next;
    swaps_.resize(size(block));
    for (int64_t place = size(block) - 1; place >= 0; --place) {
      const size_t lower = partners_[place] >> block_bits_;
      const uint64_t partner = partners_[place] - start(lower);
      if (lower == block) std::swap(values_[place], values_[partner]);
      swaps_[next[lower]++] = {static_cast<uint64_t>(values_[place]), partner};
    }
    transfer(pwrite, start(block));
  }

  // Puts what the block's swaps have got back into the order of its places.
  void collect(size_t block) {
    draw_partners(block, blocks_[block].draws);
    swaps_.resize(size(block));
    transfer(pread, start(block));
    values_.resize(size(block));
    std::vector<int64_t>& next = blocks_[block].runs;
    for (int64_t place = size(block) - 1; place >= 0; --place) {
      values_[place] = swaps_[next[partners_[place] >> block_bits_]++].value;
    }
  }

  void draw_partners(size_t block, Draws& draws) {
    partners_.resize(size(block));
    for (int64_t place = size(block) - 1; place >= 0; --place) partners_[place] = draws.partner(start(block) + place);
  }

  // Reads or writes `swaps_` at a place of the scratch file.
  template <typename Call>
  void transfer(Call call, int64_t place) {
    char* bytes = reinterpret_cast<char*>(swaps_.data());
    for (size_t done = 0, total = swaps_.size() * sizeof(Swap); done < total;) {
      const ssize_t moved = call(scratch_, bytes + done, total - done, place * sizeof(Swap) + done);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) throw std::system_error(moved ? errno : EIO, std::generic_category());
      done += moved;
    }
  }

  int64_t count_;
  int block_bits_, scratch_;
  std::vector<Block> blocks_;
  std::vector<int64_t> values_, partners_;  // of the block in memory
  std::vector<Swap> swaps_;
};
