// Adjacent elements that move in one memory access.
#pragma once

#include "table.h"

namespace cwise {

template <int Bytes>
struct WordFor {
  using Type = unsigned;
};
template <>
struct WordFor<2> {
  using Type = unsigned short;
};
template <>
struct WordFor<1> {
  using Type = unsigned char;
};

template <class To, class From>
__device__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Held as words: an array of narrow elements would be unpacked as soon as it is
// loaded, which takes a register per element and stalls the next load.
template <class T, int Lanes>
struct alignas(sizeof(T) * Lanes < kVectorBytes ? sizeof(T) * Lanes : kVectorBytes) Vector {
  using Word = typename WordFor<sizeof(T) * Lanes>::Type;
  using Bits = typename WordFor<sizeof(T)>::Type;
  static constexpr int kWords = sizeof(T) * Lanes / sizeof(Word);
  static constexpr int kLanesPerWord = sizeof(Word) / sizeof(T);

  Word words[kWords];

  static __device__ Vector Load(const T* address) {
    return *reinterpret_cast<const Vector*>(address);
  }

  // Spelled out, because the compiler splits some of these stores into words.
  __device__ void Store(T* address) const {
    const Index global = __cvta_generic_to_global(address);
    if constexpr (kWords == 4) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    } else if constexpr (kWords == 2) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(global), "r"(words[0]), "r"(words[1])
                   : "memory");
    } else {
      *reinterpret_cast<Vector*>(address) = *this;
    }
  }

  // The vector of element(0), element(1), ..., called in that order.
  template <class Element>
  static __device__ Vector Generate(Element element) {
    Vector vector = {};
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) vector.Set(lane, element(lane));
    return vector;
  }

  // The lane must still be zero.
  __device__ void Set(int lane, T value) {
    if constexpr (kLanesPerWord > 1) {
      words[lane / kLanesPerWord] |= Word(BitCast<Bits>(value)) << Shift(lane);
    } else {
      memcpy(&words[lane * kWords / Lanes], &value, sizeof(T));
    }
  }

  static __device__ Vector Splat(T value) {
    return Generate([=](int) { return value; });
  }

  // The first `lanes` lanes of `head`, and the others of `tail`.
  static __device__ Vector Splice(const Vector& head, const Vector& tail, int lanes) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int head_bits = 8 * (lanes * int{sizeof(T)} - i * int{sizeof(Word)});
      const unsigned from_tail = __funnelshift_lc(0, ~0u, max(head_bits, 0));
      vector.words[i] = (head.words[i] & ~from_tail) | (tail.words[i] & from_tail);
    }
    return vector;
  }

  __device__ T operator[](int lane) const {
    if constexpr (kLanesPerWord > 1) {
      return BitCast<T>(Bits(words[lane / kLanesPerWord] >> Shift(lane)));
    } else {
      T value;
      memcpy(&value, &words[lane * kWords / Lanes], sizeof(T));
      return value;
    }
  }

 private:
  static __device__ int Shift(int lane) { return lane % kLanesPerWord * 8 * sizeof(T); }
};

template <class... T>
struct Types {};

// The positions of a parameter pack, as std::index_sequence gives them.
template <int... Position>
struct Positions {
  using Type = Positions;
};
template <int Count, int... Position>
struct PositionsUpTo : PositionsUpTo<Count - 1, Count - 1, Position...> {};
template <int... Position>
struct PositionsUpTo<0, Position...> : Positions<Position...> {};

}  // namespace cwise
