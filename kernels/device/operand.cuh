// Reading an operand that is broadcast.
#pragma once

#include "table.h"
#include "vector.cuh"

namespace cwise {

// Where an element of the result falls in an operand.
struct Cursor {
  Index element;
  Index repeats_left;  // This one included.

  __device__ Cursor(const Operand& operand, Index i) {
    element = __umul64hi(i, operand.inverse);  // i / repeat, or one less.
    Index repeats_done = i - element * operand.repeat;
    if (repeats_done >= operand.repeat) {
      repeats_done -= operand.repeat;
      ++element;
    }
    repeats_left = operand.repeat - repeats_done;
    if (element >= operand.count) element %= operand.count;
  }
};

__device__ inline Index NextElement(const Operand& operand, Index element) {
  return element + 1 == operand.count ? 0 : element + 1;
}

template <class T>
__device__ T ReadElement(const Operand& operand, Index i) {
  return static_cast<const T*>(operand.data)[Cursor(operand, i).element];
}

// An operand that is one row, over and over, as seen from a stretch of the result.
class RepeatedRow {
 public:
  // Whether the operand is one, of whole vectors.
  static __device__ bool Suits(const Operand& operand, int lanes) {
    return operand.repeat == 1 && operand.count % lanes == 0 && operand.count < 1u << 31;
  }

  __device__ RepeatedRow(const Operand& operand, Index begin)
      : count_(operand.count), first_(begin % count_) {}

  __device__ unsigned Element(unsigned offset) const { return (first_ + offset) % count_; }

 private:
  unsigned count_, first_;
};

// A vector that holds one value, and then perhaps another.
template <class T, int Lanes>
struct Seam {
  T before, after;
  int lanes_before;

  __device__ Vector<T, Lanes> Values() const {
    using V = Vector<T, Lanes>;
    const V head = V::Splat(before);
    return lanes_before >= Lanes ? head : V::Splice(head, V::Splat(after), lanes_before);
  }
};

// A per-row operand as seen from a stretch of up to Span elements of the result,
// where 32 bits are enough and reading needs no branch.
template <class T, int Lanes, unsigned Span>
class Window {
  static_assert(Span <= 1 << 15 && (Span & (Span - 1)) == 0, "or the division is inexact");

 public:
  __device__ Window(const Operand& operand, Index begin, unsigned length) {
    const Cursor cursor(operand, begin);
    first_ = cursor.element;
    data_ = static_cast<const T*>(operand.data) + first_;
    repeat_ = min(operand.repeat, Index{Span});
    repeats_done_ = repeat_ - min(cursor.repeats_left, Index{repeat_});
    // Row() divides by multiplying with ceil(2^32 / repeat_) = floor((2^32 - 1) / repeat_) + 1.
    // That floor is the high half of the operand's 64-bit inverse, unless repeat_ was cut down
    // to Span. Either way it is the larger of the two, so the kernel divides nothing.
    const unsigned for_whole_rows = operand.inverse >> 32;
    constexpr unsigned for_span = ~0u / Span;
    inverse_ = max(for_whole_rows, for_span) + 1;
    usable_ = repeat_ >= Lanes && repeat_ > 1 && cursor.element + Row(length - 1) < operand.count;
  }

  // Whether rows are at least a vector long, and the operand does not start over.
  __device__ bool usable() const { return usable_; }

  __device__ Index Element(unsigned offset) const { return first_ + Row(offset); }

  __device__ Seam<T, Lanes> Load(unsigned offset) const {
    const unsigned row = Row(offset);
    const int lanes_before = (row + 1) * repeat_ - (repeats_done_ + offset);
    return {data_[row], data_[row + (lanes_before < Lanes)], lanes_before};
  }

 private:
  __device__ unsigned Row(unsigned offset) const {
    return __umulhi(repeats_done_ + offset, inverse_);
  }

  Index first_;
  const T* data_;
  unsigned repeat_, repeats_done_, inverse_;
  bool usable_;
};

// Any operand's values for Lanes elements of the result from i on. Inlined, this
// rare path would be most of every kernel's code.
template <class T, int Lanes>
__device__ __noinline__ Vector<T, Lanes> Gather(const Operand operand, Index i) {
  using Values = Vector<T, Lanes>;
  const T* data = static_cast<const T*>(operand.data);
  const Cursor cursor(operand, i);
  const T* next = data + cursor.element;
  if (cursor.repeats_left >= Lanes) return Values::Splat(*next);

  // Counts past the end of the vector are all alike, so 32 bits do from here.
  const int repeat = min(operand.repeat, Index{Lanes});
  int elements_left = min(operand.count - cursor.element, Index{Lanes});
  if (repeat == 1 && elements_left == Lanes) {
    if (cursor.element % Lanes == 0) return Values::Load(next);
    return Values::Generate([=](int lane) { return next[lane]; });
  }
  const int count = min(operand.count, Index{Lanes});
  int repeats_left = cursor.repeats_left;
  return Values::Generate([&](int) {
    const T value = *next;
    if (--repeats_left == 0) {
      repeats_left = repeat;
      ++next;
      if (--elements_left == 0) {
        elements_left = count;
        next = data;
      }
    }
    return value;
  });
}

}  // namespace cwise
