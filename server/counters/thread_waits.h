#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace planetrace {

// How long the threads of one process have been ready to run but had no core.
//
// The kernel counts this by thread, a file for each, and forgets a thread that ends. A rank has a
// hundred threads, of which few run. So threads that have been quiet are read again only now and
// then, or when the process has used CPU time that the others do not account for.
class ThreadWaits {
 public:
  // `folder` is like /proc/41, and `cpu_ns` is all that the process has used so far.
  std::optional<uint64_t> ReadTotalNs(const std::filesystem::path& folder, uint64_t cpu_ns);

 private:
  struct Thread {
    uint64_t run_ns = 0;
    uint64_t wait_ns = 0;
    int quiet_reads = 0;
  };

  // False if the thread has ended.
  bool Read(const std::filesystem::path& thread_folder, Thread& thread);
  void ReadAll(const std::filesystem::path& tasks);

  std::map<std::string, Thread> threads_;
  uint64_t total_wait_ns_ = 0;
  uint64_t explained_cpu_ns_ = 0;  // At the last ReadAll, plus what threads have shown since.
  int rounds_since_all_ = 0;
};

}  // namespace planetrace
