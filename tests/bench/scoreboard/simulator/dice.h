// Random numbers that are the same with every compiler and standard library.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>

namespace planetrace::simulator {

// SplitMix64. Each list of keys gives a stream of its own, so that adding a fault to a job changes
// none of its noise.
class Dice {
 public:
  Dice(std::initializer_list<int64_t> keys) {
    for (const int64_t key : keys) state_ = Bits() ^ static_cast<uint64_t>(key);
  }

  uint64_t Bits() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
  int Below(int limit) { return static_cast<int>(Bits() % limit); }
  double Between(double low, double high) {
    return low + (high - low) * static_cast<double>(Bits() >> 11) * 0x1p-53;
  }
  bool Chance(double share) { return Between(0, 1) < share; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(static_cast<int>(choices.size()))];
  }
  // A factor with the mean 1 and a longer tail upwards. It is nearly log-normal.
  double Factor(double sigma) {
    double normal = 0;
    for (int i = 0; i < 3; ++i) normal += Between(-1, 1);
    return std::exp(sigma * normal - sigma * sigma / 2);
  }

 private:
  uint64_t state_ = 0;
};

}  // namespace planetrace::simulator
