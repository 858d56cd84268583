// A job for the cluster tests. It answers each line with "ok":
//   beat N   from now on, every N microseconds, a "beacon" that knows the true time
//   noise N  N events that do not compress, about 1 KB each
//   write N  N events, numbered
//   flood N  N plain scopes, at a million a second

#include <chrono>
#include <iostream>
#include <random>
#include <string>
#include <thread>

#include "planetrace/scope.h"

namespace {

using BeaconClock = std::chrono::steady_clock;

int64_t TrueNs() { return std::chrono::nanoseconds(BeaconClock::now().time_since_epoch()).count(); }

// A beacon begins between its `before` and `after`. The one before it began after `previous`.
void Beat(std::chrono::microseconds period) {
  for (int64_t previous_ns = TrueNs();; std::this_thread::sleep_for(period)) {
    const int64_t before_ns = TrueNs();
    planetrace::Scope beacon("beacon", planetrace::kCoarse);
    beacon.End({{"after", TrueNs()}, {"before", before_ns}, {"previous", previous_ns}});
    previous_ns = before_ns;
  }
}

void WriteNoise(int64_t count) {
  static std::mt19937 random(1);
  std::string text(1300, ' ');
  for (int64_t i = 0; i < count; ++i) {
    for (char& c : text) c = static_cast<char>('?' + random() % 64);
    PLANETRACE_SCOPE("noise", {"text", text});
  }
}

void Flood(int64_t count) {
  for (int64_t i = 0; i < count; i += 2) {
    PLANETRACE_SCOPE("outer");
    PLANETRACE_SCOPE("inner");
    if (i % 1000 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

int main() {
  std::string command;
  for (int64_t number = 0; std::cin >> command >> number; std::cout << "ok" << std::endl) {
    if (command == "beat") std::thread(Beat, std::chrono::microseconds(number)).detach();
    if (command == "noise") WriteNoise(number);
    if (command == "flood") Flood(number);
    for (int64_t i = 0; command == "write" && i < number; ++i) {
      PLANETRACE_SCOPE("numbered", {"i", i});
    }
  }
}
