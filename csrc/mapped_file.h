#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <system_error>

// A read-only map that, unlike Python's, keeps no descriptor open: a blend may have more files than a process may open.
class MappedFile {
 public:
  MappedFile(int descriptor, size_t size)
      : size_(size), start_(mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0)) {
    if (start_ == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() { munmap(start_, size_); }

  const uint8_t* bytes() const { return static_cast<const uint8_t*>(start_); }
  size_t size() const { return size_; }

 private:
  size_t size_;
  void* start_;
};
