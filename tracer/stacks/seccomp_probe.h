// A seccomp filter may answer a system call by killing the process, and does not say in advance
// which calls those are. systemd's SystemCallFilter=@system-service does so for perf_event_open.
#pragma once

namespace planetrace::stacks {

// Whether the calling thread would survive that system call, which may still fail. With a filter, a
// short-lived child makes the call with -1 for each argument, which must be harmless. The answer is
// false where that cannot be tried safely, as before Linux 5.16.
//
// With a filter it takes a descriptor for a moment, and up to some milliseconds: keep the answer.
bool SurvivesSystemCall(long number);

// A job may add a filter to all its threads at any time, and earlier answers then no longer hold.
class SeccompWatch {
 public:
  SeccompWatch() : filters_(CountFilters()) {}
  SeccompWatch(const SeccompWatch&) = delete;
  SeccompWatch& operator=(const SeccompWatch&) = delete;
  ~SeccompWatch();

  // Whether the calling thread has gained a filter since this was made.
  bool HasNewFilter() { return CountFilters() > filters_; }

 private:
  int CountFilters();

  int status_fd_ = -1;
  const int filters_;
};

}  // namespace planetrace::stacks
