// The columns that tables share. docs/tables.md says what each column of each table means.
#pragma once

#include "client/tables/process_outline.h"
#include "client/tables/table.h"

namespace planetrace::tables {

// A table whose rows begin by saying whose they are.
class ProcessTable : public Table {
 public:
  using Table::Table;

  // Both must last until the process's last row has been added.
  void BeginProcess(HostSession& host, const ProcessOutline& process);

 protected:
  HostSession& host() const { return *host_session_; }
  const ProcessOutline& process() const { return *outline_; }

 private:
  HostSession* host_session_ = nullptr;
  const ProcessOutline* outline_ = nullptr;

  RunColumn<std::string> host_{*this, "host"};
  RunColumn<int32_t> process_id_{*this, "process_id", Nulls::kNone};
  RunColumn<int32_t> pid_{*this, "pid"};
  RunColumn<std::string> job_{*this, "job"};
  RunColumn<std::string> role_{*this, "role"};
  RunColumn<int32_t> rank_{*this, "rank"};
};

// Null for a negative number, which stands for one that is not known.
template <typename Number>
std::optional<Number> IfKnown(Number number) {
  return number < 0 ? std::nullopt : std::optional(number);
}

// "GPU:0" for a chunk of that device's plane, and else empty.
std::string DeviceOf(const Chunk& chunk);

enum class Known { kBoth, kStart, kDuration };

class TimeColumns {
 public:
  explicit TimeColumns(Table& table) : start_(table, "start_ns"), duration_(table, "duration_ns") {}

  [[gnu::always_inline]] void Add(const HostSession& host, const analysis::Interval& time,
                                  Known known = Known::kBoth) {
    const int64_t start_ns = host.ToNs(time.start_ps);
    start_.Add(known == Known::kDuration ? std::nullopt : std::optional(start_ns));
    const int64_t duration_ns = host.ToNs(time.end_ps) - start_ns;
    duration_.Add(known == Known::kStart ? std::nullopt : std::optional(duration_ns));
  }

 private:
  NumberColumn<int64_t> start_;
  NumberColumn<int64_t> duration_;
};

}  // namespace planetrace::tables
