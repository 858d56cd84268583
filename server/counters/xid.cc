#include "server/counters/xid.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace planetrace {

std::optional<LoggedXid> ParseLoggedXid(absl::string_view record) {
  auto [prefix, message] = std::pair<absl::string_view, absl::string_view>(
      absl::StrSplit(record, absl::MaxSplits(';', 1)));
  // Programs can write to the log too, but never with the kernel's facility, which is 0.
  constexpr unsigned kLevelsPerFacility = 8;
  unsigned priority = 0;
  if (!absl::SimpleAtoi(prefix.substr(0, prefix.find(',')), &priority) ||
      priority >= kLevelsPerFacility || !absl::ConsumePrefix(&message, "NVRM: Xid (")) {
    return std::nullopt;
  }
  absl::ConsumePrefix(&message, "PCI:");
  const auto [place, rest] = std::pair<absl::string_view, absl::string_view>(
      absl::StrSplit(message, absl::MaxSplits("): ", 1)));
  // Under MIG the instance follows the address, after a space.
  const std::vector<absl::string_view> parts = absl::StrSplit(place, absl::ByAnyChar(":. "));
  unsigned domain = 0;
  unsigned bus = 0;
  unsigned device = 0;
  uint32_t xid = 0;
  if (parts.size() < 3 || !absl::SimpleHexAtoi(parts[0], &domain) ||
      !absl::SimpleHexAtoi(parts[1], &bus) || !absl::SimpleHexAtoi(parts[2], &device) ||
      !absl::SimpleAtoi(rest.substr(0, rest.find(',')), &xid)) {
    return std::nullopt;
  }
  return LoggedXid{PciAddress(domain, bus, device), xid};
}

std::string PciAddress(unsigned domain, unsigned bus, unsigned device) {
  return absl::StrFormat("%04x:%02x:%02x", domain, bus, device);
}

}  // namespace planetrace
