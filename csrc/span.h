#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

// A bounds-checked view of numbers in someone else's memory. Items are copied out, because the arrays of an .idx
// file are not aligned.
template <typename T>
struct Span {
  const char* bytes;
  int64_t size;

  T operator[](int64_t index) const {
    if (index < 0 || index >= size) throw std::out_of_range("an index is outside its array");
    T value;
    std::memcpy(&value, bytes + index * sizeof(T), sizeof(T));
    return value;
  }
};
