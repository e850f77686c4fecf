// Finding and reading fixed-length samples in documents that are joined, in any order, into one stream.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "shuffle_table.h"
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

// Calls visit(document, skipped, taken) for each part of a document among `count` tokens of the stream that `order`
// joins, from token `first` on.
template <typename Visit>
void visit_documents(const TableReader& order, Span<int32_t> lengths, int64_t first, int64_t count, Visit visit) {
  if (first < 0) throw std::out_of_range("the sample is outside the stream");
  int64_t place = order.group_at(first) * kGroupItems;
  Group group = order.group(place / kGroupItems);
  if (group.tokens_before < 0 || group.tokens_before > first) throw std::out_of_range("the stream has a gap");
  for (int64_t skipped = first - group.tokens_before; count > 0; ++place) {
    if (place >= order.size()) throw std::out_of_range("the sample is outside the stream");
    if (place % kGroupItems == 0) group = order.group(place / kGroupItems);
    const int64_t document = group.items[place % kGroupItems], length = lengths[document];
    if (length < 0) throw std::out_of_range("a document has a negative length");
    if (skipped >= length) {
      skipped -= length;
      continue;
    }
    const int64_t taken = std::min(count, length - skipped);
    visit(document, skipped, taken);
    count -= taken;
    skipped = 0;
  }
}

// The documents of a token file, joined in the order of a table.
// It trusts none of its arrays: a file may be corrupt, or be overwritten while it is mapped.
class DocumentStream {
 public:
  DocumentStream(Span<char> bin, int64_t token_bytes, Span<int32_t> lengths, Span<int64_t> byte_offsets,
                 TableReader order)
      : bin_(bin), token_bytes_(token_bytes), lengths_(lengths), byte_offsets_(byte_offsets), order_(order) {}

  // Copies `count` tokens of the stream, from token `first` on.
  void read(int64_t first, int64_t count, char* out) const {
    visit_documents(order_, lengths_, first, count, [&](int64_t document, int64_t skipped, int64_t taken) {
      out = copy_tokens(document, skipped, taken, out);
    });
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
  Span<int32_t> lengths_;
  Span<int64_t> byte_offsets_;
  TableReader order_;
};
