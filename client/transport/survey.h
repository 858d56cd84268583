#pragma once

#include <map>
#include <string>
#include <vector>

#include "client/async/event_loop.h"
#include "client/transport/dialer.h"

namespace planetrace {

// Asks all hosts for their processes. A host that does not answer is `failed`, with the reason; a
// daemon that answers at several addresses is listed once; names are made unique.
//
// With `silent_hosts`, it does not wait for hosts that answer no ping, once another has listed a
// process. Those are left out of the result, and entered there with the reason, by their address.
std::vector<v1::ListProcessesResponse> SurveyHosts(
    const std::vector<LinkedHost>& hosts, v1::ListProcessesRequest request, absl::Duration timeout,
    std::map<std::string, std::string>* silent_hosts = nullptr,
    EventLoop& loop = EventLoop::Real());

// The same again and again, without waiting for a host that is far behind the others. Its call
// goes on for the whole timeout, and its answer or failure comes with a later poll. Until then it
// is listed as it last was, but with no progress, since that would be out of date. One that has
// neither answered nor failed yet is `skipped`.
class RepeatedSurvey {
 public:
  RepeatedSurvey(v1::ListProcessesRequest request, absl::Duration timeout,
                 EventLoop& loop = EventLoop::Real());
  ~RepeatedSurvey();

  std::vector<v1::ListProcessesResponse> Poll(const std::vector<LinkedHost>& hosts);

 private:
  struct Asked {
    LinkedHost host;
    v1::ListProcessesResponse answer;
    bool is_pending = false;
    bool is_awaited = false;  // This poll has asked it, and it did not fail the last time.
  };

  Task<> Ask(Asked& asked);

  v1::ListProcessesRequest request_;
  const absl::Duration timeout_;
  EventLoop& loop_;
  std::map<std::string, Asked> asked_;  // By address.
  size_t awaited_ = 0;
  int64_t answered_ns_ = 0;  // When this poll last got an answer from a daemon. 0 if it has none.
  TaskGroup calls_{loop_};
};

}  // namespace planetrace
