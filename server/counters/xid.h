// Xid errors: the numbered faults that NVIDIA's driver reports of a GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace planetrace {

struct LoggedXid {
  std::string pci_address;  // As Card::pci_address.
  uint32_t xid = 0;
};

// Reads a record of /dev/kmsg, like "4,812,9157,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=41, ...".
std::optional<LoggedXid> ParseLoggedXid(absl::string_view record);

std::string PciAddress(unsigned domain, unsigned bus, unsigned device);

}  // namespace planetrace
