#pragma once

#include <vector>

#include "client/transport/dialer.h"

namespace planetrace {

// Asks all hosts for their processes. A host that does not answer is `failed`, with the reason; a
// daemon that answers at several addresses is listed once; names are made unique.
std::vector<v1::ListProcessesResponse> SurveyHosts(const std::vector<LinkedHost>& hosts,
                                                   v1::ListProcessesRequest request,
                                                   absl::Duration timeout);

}  // namespace planetrace
