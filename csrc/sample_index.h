// Finding and reading fixed-length samples in documents that are joined, in any order, into one stream.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "span.h"

// The first document that has a negative length or does not start where the one before it ends; -1 if there is none.
inline int64_t first_misplaced_document(Span<int32_t> lengths, Span<int64_t> byte_offsets, int64_t token_bytes) {
  int64_t expected = 0;
  for (int64_t document = 0; document < lengths.size; ++document) {
    if (lengths[document] < 0 || byte_offsets[document] != expected) return document;
    expected += lengths[document] * token_bytes;
  }
  return -1;
}

// Sample k is tokens k * seq_length to (k + 1) * seq_length of the stream, both included.
// It trusts none of its arrays: a file may be corrupt, or be overwritten while it is mapped.
class SampleIndex {
 public:
  SampleIndex(Span<char> bin, int64_t token_bytes, Span<int32_t> lengths, Span<int64_t> byte_offsets,
              Span<int64_t> order, int64_t seq_length)
      : bin_(bin), token_bytes_(token_bytes), byte_offsets_(byte_offsets), order_(order), seq_length_(seq_length),
        stream_starts_(order.size + 1) {
    if (seq_length < 1 || seq_length > INT32_MAX) throw std::invalid_argument("the sequence length is out of range");
    for (int64_t place = 0; place < order.size; ++place) {
      const int32_t length = lengths[order[place]];
      if (length < 0) throw std::out_of_range("a document has a negative length");
      stream_starts_[place + 1] = stream_starts_[place] + length;
    }
  }

  int64_t size() const { return std::max<int64_t>(stream_starts_.back() - 1, 0) / seq_length_; }
  int64_t sample_tokens() const { return seq_length_ + 1; }

  void read(int64_t sample, char* out) const {
    if (sample < 0 || sample >= size()) throw std::out_of_range("the sample is outside the stream");
    int64_t next = sample * seq_length_;
    const int64_t end = next + sample_tokens();
    int64_t place = std::upper_bound(stream_starts_.begin(), stream_starts_.end(), next) - stream_starts_.begin() - 1;
    for (; next < end; ++place) {
      const int64_t count = std::min(end, stream_starts_[place + 1]) - next;
      out = copy_tokens(order_[place], next - stream_starts_[place], count, out);
      next += count;
    }
  }

 private:
  char* copy_tokens(int64_t document, int64_t skipped, int64_t count, char* out) const {
    const int64_t offset = byte_offsets_[document];
    if (offset < 0 || offset > bin_.size - (skipped + count) * token_bytes_) {
      throw std::out_of_range("a document lies outside the token file");
    }
    return std::copy_n(bin_.bytes + offset + skipped * token_bytes_, count * token_bytes_, out);
  }

  Span<char> bin_;
  int64_t token_bytes_;
  Span<int64_t> byte_offsets_;
  Span<int64_t> order_;
  int64_t seq_length_;
  std::vector<int64_t> stream_starts_;  // where each document of `order_` starts, then the stream's length
};
