#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "proto/analysis/interval.h"

namespace planetrace {
struct Event;
}

namespace planetrace::report {

// Sums up the machine's faults (see proto/xplane/faults.h) by host, kind and source.
class FaultTally {
 public:
  static constexpr size_t kMaxKinds = 100'000;

  struct Kind {
    bool operator<(const Kind& other) const {
      return std::tie(host, name, source, reason, xid) <
             std::tie(other.host, other.name, other.source, other.reason, other.xid);
    }

    int host = 0;  // In Profile::hosts.
    std::string name;
    std::string source;
    std::string reason;
    std::optional<int64_t> xid;
  };
  struct Amount {
    uint64_t count = 0;  // Errors, or spans.
    int64_t lasted_ps = 0;
  };
  struct Sum {
    // Each process of a cgroup has a copy of its faults, so this is the most that any one has.
    Amount amount;
    int64_t first_ps = INT64_MAX;
    bool concerns_job = false;  // False for a card that no captured process is known to use.
    std::string first_process;  // The label of the first that has it. Empty for the host's.
    size_t processes = 0;

    // What the stream that is being read has shown so far.
    size_t stream = 0;
    Amount in_stream;
  };

  // Comes before the events of each process, or with no label before those of a host.
  void BeginStream(int host, std::string label, analysis::Interval selected);
  void Add(const Event& event);
  // In place of the events of one process, which `own.first_process` names.
  void AddOfProcess(Kind kind, const Sum& own);

  // Adds what `later` has of its processes.
  void Merge(const FaultTally& later);

  const std::map<Kind, Sum>& sums() const { return sums_; }
  bool overflowed() const { return overflowed_; }

 private:
  std::map<Kind, Sum> sums_;
  bool overflowed_ = false;
  size_t stream_ = 0;
  int host_ = 0;
  std::string label_;
  analysis::Interval selected_;
};

}  // namespace planetrace::report
