// Writing Megatron's .bin and .idx files. docs/data.md describes the format.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "span.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the files are little-endian");

// Buffered writing of numbers, from a given offset on, to a file that the caller opens and closes.
class NumberWriter {
 public:
  NumberWriter(int descriptor, int64_t offset) : descriptor_(descriptor), offset_(offset), buffer_(1 << 20) {}

  template <typename T>
  void put(T value) {
    if (used_ + sizeof(T) > buffer_.size()) flush();
    std::memcpy(buffer_.data() + used_, &value, sizeof(T));
    used_ += sizeof(T);
  }

  void flush() {
    for (size_t done = 0; done < used_;) {
      const ssize_t written = pwrite(descriptor_, buffer_.data() + done, used_ - done, offset_ + done);
      if (written < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
      if (written > 0) done += written;
    }
    offset_ += used_;
    used_ = 0;
  }

 private:
  int descriptor_;
  int64_t offset_;
  std::vector<char> buffer_;
  size_t used_ = 0;
};

// Tokens and lengths go straight to their files, so memory does not grow, and the files are all the state there is:
// a builder can take over from one that had flushed `documents` and `tokens`. The header is written last.
class DatasetBuilder {
 public:
  static constexpr int64_t header_bytes = 34;

  DatasetBuilder(int bin_descriptor, int idx_descriptor, bool narrow, int64_t vocab_size, int64_t documents,
                 int64_t tokens)
      : idx_descriptor_(idx_descriptor), token_bytes_(narrow ? 2 : 4),
        id_limit_(std::min(vocab_size, int64_t{1} << (narrow ? 16 : 31))), documents_(documents), tokens_(tokens),
        bin_(bin_descriptor, tokens * token_bytes_), idx_(idx_descriptor, header_bytes + 4 * documents) {}

  int64_t documents() const { return documents_; }
  int64_t tokens() const { return tokens_; }

  void add_tokens(Span<int64_t> ids) {
    for (int64_t at = 0; at < ids.size; ++at) {
      const int64_t id = ids[at];
      if (id < 0 || id >= id_limit_) {
        throw std::invalid_argument("token " + std::to_string(id) + " is outside the vocabulary");
      }
      token_bytes_ == 2 ? bin_.put<uint16_t>(id) : bin_.put<int32_t>(id);
    }
    tokens_ += ids.size;
  }

  void add_length(int64_t length) {
    if (length < 0 || length > std::numeric_limits<int32_t>::max()) throw std::length_error("a length is out of range");
    idx_.put<int32_t>(length);
    ++documents_;
  }

  void flush() {
    bin_.flush();
    idx_.flush();
  }

  // Without `boundaries`, each sequence is a document.
  void finish(Span<int64_t> boundaries) {
    flush();
    put_offsets();
    const int64_t boundary_count = boundaries.size ? boundaries.size : documents_ + 1;
    for (int64_t at = 0; at < boundary_count; ++at) idx_.put<int64_t>(boundaries.size ? boundaries[at] : at);
    idx_.flush();
    put_header(boundary_count);
  }

 private:
  void put_offsets() {
    std::vector<int32_t> lengths(1 << 16);
    int64_t before = 0;
    for (int64_t done = 0; done < documents_;) {
      const int64_t wanted = std::min<int64_t>(lengths.size(), documents_ - done);
      const ssize_t got = pread(idx_descriptor_, lengths.data(), 4 * wanted, header_bytes + 4 * done);
      if (got < 4) throw std::system_error(got < 0 ? errno : EIO, std::generic_category());
      for (ssize_t at = 0; at < got / 4; before += lengths[at++]) idx_.put<int64_t>(before * token_bytes_);
      done += got / 4;
    }
    if (before != tokens_) throw std::invalid_argument("the lengths do not add up to the tokens");
  }

  void put_header(int64_t boundary_count) const {
    NumberWriter header(idx_descriptor_, 0);
    for (const char letter : std::string("MMIDIDX\0\0", 9)) header.put(letter);
    header.put<uint64_t>(1);                         // version
    header.put<uint8_t>(token_bytes_ == 2 ? 8 : 4);  // the codes of uint16 and int32
    header.put<uint64_t>(documents_);
    header.put<uint64_t>(boundary_count);
    header.flush();
  }

  int idx_descriptor_;
  int64_t token_bytes_, id_limit_, documents_, tokens_;
  NumberWriter bin_, idx_;
};
