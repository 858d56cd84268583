#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "server/agents/agent.h"
#include "server/agents/runtime_socket.h"

namespace planetrace {

// Accepts agents and reads their messages, on one thread.
class AgentHub {
 public:
  static constexpr size_t kMaxAgents = 4096;
  using OnEvent = std::function<void(const std::shared_ptr<Agent>&, Agent::Event)>;

  // `on_event` runs on the hub's thread.
  static absl::StatusOr<std::unique_ptr<AgentHub>> Create(const std::filesystem::path& runtime_dir,
                                                          OnEvent on_event);
  ~AgentHub();

  const std::filesystem::path& socket_path() const { return listener_.path(); }

 private:
  AgentHub(const std::filesystem::path& runtime_dir, OnEvent on_event);
  bool Watch(int fd, uint64_t key) const;
  void Run();
  void LookAfterListener();
  // False if it is of no use to try again at once.
  bool Accept();
  void ReadFrom(uint32_t id);
  // False unless the connection's next message is a kMappedFile.
  bool ReceiveFile(const Agent& sender);
  void SettleDepartures();

  OnEvent on_event_;
  RuntimeSocket listener_;
  UniqueFd epoll_;
  UniqueFd stop_event_;
  uint32_t last_id_ = 0;
  const std::shared_ptr<ProcessTree> tree_ = std::make_shared<ProcessTree>();
  const std::shared_ptr<PassedFiles> files_ = std::make_shared<PassedFiles>();
  std::map<uint32_t, std::shared_ptr<Agent>> agents_;
  // Their sockets have closed, and the kernel has yet to say how they ended.
  std::vector<std::shared_ptr<Agent>> departing_;
  std::thread thread_;
};

}  // namespace planetrace
