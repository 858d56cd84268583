// Answers the Python package's requests for the tables of one session.
//
// The work comes in parts: each is some processes of one host, and needs no other part.
//
//   message  what the session holds: its parts, the tables' schemas, and what is missing
//   request  "HOST PART TABLE...", where both are numbers from 0
//   messages a batch of one of those tables each, and at last one with what was found missing
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/session/session.h"
#include "client/tables/channel.h"

namespace planetrace::tables {

// Offers the hosts with those names, or all if there are none. `copy` is a folder where others can
// open this session more cheaply than from its inputs, or empty. Returns when Python has gone.
absl::Status ServeTables(const Session& session, const std::vector<std::string>& hosts,
                         const std::string& copy, Channel& channel);

}  // namespace planetrace::tables
