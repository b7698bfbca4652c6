#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <utility>

namespace roundel {

// A vector whose first `Inline` elements need no allocation. An operation has a dozen short lists,
// and allocating them costs more than moving a small tensor.
template <class T, size_t Inline>
class SmallVector {
 public:
  SmallVector() {}  // NOLINT(modernize-use-equals-default): that would zero the storage
  explicit SmallVector(size_t count) { resize(count); }
  SmallVector(size_t count, const T& value) {
    reserve(count);
    while (size_ < count) push_back(value);
  }
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    append(first, last);
  }
  SmallVector(std::initializer_list<T> items) { append(items.begin(), items.end()); }
  SmallVector(const SmallVector& other) { append(other.begin(), other.end()); }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  SmallVector& operator=(SmallVector other) noexcept {
    release();
    take(other);
    return *this;
  }
  ~SmallVector() { release(); }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* data() const { return data_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t i) { return data_[i]; }
  const T& operator[](size_t i) const { return data_[i]; }
  const T& back() const { return data_[size_ - 1]; }
  bool operator==(const SmallVector& other) const { return std::ranges::equal(*this, other); }

  // By value, so that it may be one of the elements that growing moves.
  T& push_back(T value) {
    if (size_ == capacity_) reserve(2 * capacity_);
    return *std::construct_at(data_ + size_++, std::move(value));
  }
  void append(auto first, auto last) {
    reserve(size_ + std::distance(first, last));
    for (; first != last; ++first, ++size_) std::construct_at(data_ + size_, *first);
  }
  void resize(size_t count) {
    reserve(count);
    for (; size_ < count; ++size_) std::construct_at(data_ + size_);
    while (size_ > count) std::destroy_at(data_ + --size_);
  }
  void clear() {
    std::destroy_n(data_, size_);
    size_ = 0;
  }
  void reserve(size_t count) {
    if (count <= capacity_) return;
    const size_t capacity = std::max(count, 2 * capacity_);
    T* larger = std::allocator<T>().allocate(capacity);
    const size_t size = size_;
    std::uninitialized_move_n(data_, size, larger);
    release();
    data_ = larger;
    size_ = size;
    capacity_ = capacity;
  }

 private:
  T* storage() { return reinterpret_cast<T*>(storage_); }

  // Leaves it empty and inline.
  void release() {
    clear();
    if (data_ != storage()) std::allocator<T>().deallocate(data_, capacity_);
    data_ = storage();
    capacity_ = Inline;
  }

  // Into an empty, inline vector.
  void take(SmallVector& other) {
    if (other.data_ == other.storage()) {
      for (; size_ < std::min(other.size_, Inline); ++size_) {
        std::construct_at(data_ + size_, std::move(other.data_[size_]));
      }
      return other.clear();
    }
    data_ = std::exchange(other.data_, other.storage());
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, Inline);
  }

  T* data_ = storage();
  size_t size_ = 0;
  size_t capacity_ = Inline;
  alignas(T) std::byte storage_[Inline * sizeof(T)];
};

}  // namespace roundel
