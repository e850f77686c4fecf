// The stored form of a shuffle. It is a row of groups, and each group has:
//   int64    the tokens in all documents before it, or 0 in a shuffle of samples
//   uint64   a checksum, which is verified whenever the group is read, so that no rank has to read the whole table
//   32 items of 4 or 8 bytes each. The last group is filled up with zeros.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "shuffle.h"
#include "span.h"

struct DamagedIndex : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr int64_t kGroupItems = 32;

struct Group {
  int64_t tokens_before = 0;
  std::array<int64_t, kGroupItems> items{};
};

struct TableFormat {
  // `salt` enters the checksums, so that the table of another shuffle counts as damaged.
  TableFormat(int64_t count, int64_t item_bytes, uint64_t salt) : count(count), item_bytes(item_bytes), salt(salt) {
    if (count < 0 || count >> 40) throw std::invalid_argument("a table has fewer than 2^40 items");
    if (item_bytes != 4 && item_bytes != 8) throw std::invalid_argument("an item has 4 or 8 bytes");
  }

  int64_t groups() const { return (count + kGroupItems - 1) / kGroupItems; }
  int64_t group_bytes() const { return 16 + kGroupItems * item_bytes; }
  int64_t bytes() const { return groups() * group_bytes(); }

  uint64_t checksum(const Group& group, int64_t number) const {
    const uint64_t seed = random_bits(salt, number);
    uint64_t sum = random_bits(seed + group.tokens_before, kGroupItems);
    for (int64_t at = 0; at < kGroupItems; ++at) sum += random_bits(seed + group.items[at], at);
    return sum;
  }

  int64_t count, item_bytes;
  uint64_t salt;
};

// Turns items into the bytes of a table, which it hands to `write` in order. With `lengths`, the items are documents.
class TableWriter {
 public:
  using Write = std::function<void(const std::string&)>;

  TableWriter(TableFormat format, std::optional<Span<int32_t>> lengths, Write write)
      : format_(format), lengths_(lengths), write_(std::move(write)) {}

  void add(int64_t item) {
    group_.items[filled_++] = item;
    if (filled_ == kGroupItems) end_group();
  }

  void finish() {
    if (filled_) end_group();
    write_(buffer_);
  }

 private:
  static constexpr size_t kBufferBytes = 1 << 20;

  void end_group() {
    const uint64_t checksum = format_.checksum(group_, written_groups_++);
    append(std::array<uint64_t, 2>{static_cast<uint64_t>(group_.tokens_before), checksum});
    if (format_.item_bytes == 8) {
      append(group_.items);
    } else {
      std::array<uint32_t, kGroupItems> narrow;
      std::copy(group_.items.begin(), group_.items.end(), narrow.begin());
      append(narrow);
    }
    int64_t tokens = group_.tokens_before;
    for (int64_t at = 0; lengths_ && at < filled_; ++at) tokens += (*lengths_)[group_.items[at]];
    group_ = {tokens};
    filled_ = 0;
    if (buffer_.size() >= kBufferBytes) {
      write_(buffer_);
      buffer_.clear();
    }
  }

  template <typename Array>
  void append(const Array& numbers) {
    buffer_.append(reinterpret_cast<const char*>(numbers.data()), sizeof(numbers));
  }

  TableFormat format_;
  std::optional<Span<int32_t>> lengths_;
  Write write_;
  Group group_;
  int64_t filled_ = 0, written_groups_ = 0;
  std::string buffer_;
};

class TableReader {
 public:
  TableReader(TableFormat format, Span<char> content) : format_(format), content_(content.bytes) {
    if (content.size != format.bytes()) throw DamagedIndex("a table has the wrong size");
  }

  int64_t size() const { return format_.count; }

  Group group(int64_t number) const {
    if (number < 0 || number >= format_.groups()) throw std::out_of_range("a place is outside the table");
    const Span<int64_t> header = header_of(number);
    const char* items = header.bytes + 16;
    Group found{header[0]};
    for (int64_t at = 0; at < kGroupItems; ++at) {
      found.items[at] =
          format_.item_bytes == 8 ? Span<int64_t>{items, kGroupItems}[at] : Span<uint32_t>{items, kGroupItems}[at];
    }
    if (static_cast<uint64_t>(header[1]) != format_.checksum(found, number)) throw DamagedIndex("a checksum is wrong");
    return found;
  }

  int64_t item(int64_t place) const {
    if (place < 0 || place >= size()) throw std::out_of_range("a place is outside the table");
    return group(place / kGroupItems).items[place % kGroupItems];
  }

  // The last group that starts at or before a token. The search verifies nothing: if damage misleads it, the damage
  // is in the group that it finds or in the next, which the caller then reads on its way to the token.
  int64_t group_at(int64_t token) const {
    int64_t low = 0, high = format_.groups();
    while (high - low > 1) {
      const int64_t middle = low + (high - low) / 2;
      (header_of(middle)[0] <= token ? low : high) = middle;
    }
    return low;
  }

 private:
  Span<int64_t> header_of(int64_t number) const { return {content_ + number * format_.group_bytes(), 2}; }

  TableFormat format_;
  const char* content_;
};
