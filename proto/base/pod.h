// Pods with `hostNetwork` share their node's ports, so a port does not say whose daemon is behind
// it. A daemon that knows its pod ("NAMESPACE/NAME") moves to a spare port if its own is taken, and
// refuses calls that are meant for another pod. Client and daemon must agree on this file for good.
#pragma once

#include <array>
#include <cstdint>

#include "absl/strings/string_view.h"

namespace planetrace {

// The metadata in which a call names the pod that it is meant for.
inline constexpr char kPodHeader[] = "planetrace-pod";

// They lie above the ports that Linux hands out, and above those that launchers use by default.
inline std::array<int, 2> SparePortsOf(absl::string_view pod) {
  constexpr int kFirstSparePort = 61000;
  constexpr uint32_t kSparePorts = 65536 - kFirstSparePort;
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a.
  for (const char c : pod) hash = (hash ^ static_cast<uint8_t>(c)) * 0x100000001b3;
  return {static_cast<int>(kFirstSparePort + hash % kSparePorts),
          static_cast<int>(kFirstSparePort + hash / kSparePorts % kSparePorts)};
}

}  // namespace planetrace
