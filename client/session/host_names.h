#pragma once

#include <map>
#include <set>
#include <string>

#include "proto/session.pb.h"

namespace planetrace {

// Renames later hosts that share a name with an earlier one: node, node-2, node-3.
class HostNames {
 public:
  // No host is renamed to one of these, which may come later.
  void Reserve(const v1::Manifest& manifest) {
    for (const v1::Host& host : manifest.hosts()) taken_.insert(host.name());
  }

  void MakeUnique(v1::Host& host) {
    const auto [entry, is_first] = last_suffix_.try_emplace(host.name(), 1);
    if (is_first) return;
    do {
      host.set_name(entry->first + "-" + std::to_string(++entry->second));
    } while (!taken_.insert(host.name()).second);
    last_suffix_.try_emplace(host.name(), 1);
  }

 private:
  std::set<std::string> taken_;
  std::map<std::string, int> last_suffix_;  // Of each name that a host has.
};

}  // namespace planetrace
