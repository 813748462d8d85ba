// JAX's default generator: Threefry-2x32 with 20 rounds (Salmon and others, 2011).
// A key is its two words as they lie in memory, and so has the first in its low half.
#pragma once

namespace cwise::lax {

using Key = unsigned long long;

__device__ inline Key KeyOfWords(unsigned first, unsigned second) {
  return Key{second} << 32 | first;
}

// Element `counter` of `split(key)`, which is also `fold_in(key, counter)`.
__device__ inline Key Threefry(Key key, unsigned long long counter) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const unsigned first = key, second = key >> 32;
  const unsigned schedule[3] = {first, second, first ^ second ^ 0x1bd11bdau};
  unsigned x = unsigned(counter >> 32) + first, y = unsigned(counter) + second;
#pragma unroll
  for (int group = 0; group < 5; ++group) {
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      const int bits = kRotations[group % 2][round];
      x += y;
      y = (y << bits | y >> (32 - bits)) ^ x;
    }
    x += schedule[(group + 1) % 3];
    y += schedule[(group + 2) % 3] + group + 1;
  }
  return KeyOfWords(x, y);
}

// Element `counter` of `random.bits(key, dtype=T)`.
template <class T>
__device__ T RandomBits(Key key, unsigned long long counter) {
  const Key words = Threefry(key, counter);
  return sizeof(T) == 8 ? words << 32 | words >> 32 : words ^ words >> 32;
}

}  // namespace cwise::lax
