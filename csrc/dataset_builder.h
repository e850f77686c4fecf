// Writing Megatron's .bin and .idx files. docs/data.md describes the format.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <deque>
#include <limits>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the files are little-endian");

// Buffered writing of numbers to a file that the caller opens and closes.
class NumberWriter {
 public:
  explicit NumberWriter(int descriptor) : descriptor_(descriptor) {}

  template <typename T>
  void put(T value) {
    buffer_.append(reinterpret_cast<const char*>(&value), sizeof(T));
    if (buffer_.size() >= 1 << 20) flush();
  }

  void flush() {
    for (size_t done = 0; done < buffer_.size();) {
      const ssize_t written = write(descriptor_, buffer_.data() + done, buffer_.size() - done);
      if (written < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
      if (written > 0) done += written;
    }
    buffer_.clear();
  }

 private:
  int descriptor_;
  std::string buffer_;
};

// Tokens go straight to the .bin file; only the documents' lengths stay in memory.
class DatasetBuilder {
 public:
  DatasetBuilder(int bin_descriptor, int idx_descriptor, int64_t vocab_size)
      : bin_(bin_descriptor), idx_(idx_descriptor), vocab_size_(vocab_size),
        narrow_(vocab_size < 65500) {}  // Megatron's threshold, a little below 2^16

  void add(const std::vector<std::vector<int32_t>>& documents) {
    for (const auto& document : documents) {
      if (document.size() > std::numeric_limits<int32_t>::max()) throw std::length_error("a document is too long");
      for (const int32_t token : document) put_token(token);
      lengths_.push_back(static_cast<int32_t>(document.size()));
    }
  }

  void finish() {
    bin_.flush();
    put_header();
    for (const int32_t length : lengths_) idx_.put(length);
    int64_t byte_offset = 0;
    for (const int64_t length : lengths_) {
      idx_.put(byte_offset);
      byte_offset += length * (narrow_ ? 2 : 4);
    }
    for (size_t boundary = 0; boundary <= lengths_.size(); ++boundary) idx_.put<int64_t>(boundary);
    idx_.flush();
  }

 private:
  void put_token(int32_t token) {
    if (token < 0 || token >= vocab_size_) {
      throw std::invalid_argument("token " + std::to_string(token) + " is outside the vocabulary");
    }
    narrow_ ? bin_.put<uint16_t>(token) : bin_.put<int32_t>(token);
  }

  void put_header() {
    for (const char letter : std::string("MMIDIDX\0\0", 9)) idx_.put(letter);
    idx_.put<uint64_t>(1);               // version
    idx_.put<uint8_t>(narrow_ ? 8 : 4);  // the codes of uint16 and int32
    idx_.put<uint64_t>(lengths_.size());
    idx_.put<uint64_t>(lengths_.size() + 1);
  }

  NumberWriter bin_, idx_;
  int64_t vocab_size_;
  bool narrow_;
  std::deque<int32_t> lengths_;  // grows without the copy that a vector would make
};
