#include "server/agents/agent_hub.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <chrono>
#include <cstring>

#include "proto/base/address.h"
#include "proto/base/status.h"
#include "server/agents/descriptors.h"
#include "server/log.h"

namespace planetrace {
namespace {

// An agent's key is its id.
constexpr uint64_t kListenerKey = uint64_t{1} << 32;
constexpr uint64_t kStopKey = kListenerKey + 1;
// No descriptor tells when /proc has a process's status, so those that are ending are polled.
constexpr std::chrono::milliseconds kDeparturePollPause{4};

}  // namespace

absl::StatusOr<std::unique_ptr<AgentHub>> AgentHub::Create(const std::filesystem::path& runtime_dir,
                                                           OnEvent on_event) {
  std::unique_ptr<AgentHub> hub(new AgentHub(runtime_dir, std::move(on_event)));
  RETURN_IF_ERROR(hub->listener_.Listen());
  hub->epoll_ = UniqueFd(epoll_create1(EPOLL_CLOEXEC));
  hub->stop_event_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
  if (!hub->Watch(hub->listener_.fd(), kListenerKey) ||
      !hub->Watch(hub->stop_event_.get(), kStopKey)) {
    return ErrnoError("cannot listen on " + hub->socket_path().string());
  }
  hub->thread_ = std::thread(&AgentHub::Run, hub.get());
  return hub;
}

AgentHub::AgentHub(const std::filesystem::path& runtime_dir, OnEvent on_event)
    : on_event_(std::move(on_event)),
      listener_(runtime_dir / abi::kAgentSocketName, SOCK_SEQPACKET) {}

AgentHub::~AgentHub() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_event_.get(), 1);
  thread_.join();
  listener_.Close();
}

bool AgentHub::Watch(int fd, uint64_t key) const {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = key}};
  return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0;
}

void AgentHub::Run() {
  using Clock = std::chrono::steady_clock;
  Clock::time_point upkeep_due = Clock::now();
  Clock::time_point departures_due = upkeep_due;
  while (true) {
    if (!departing_.empty() && Clock::now() >= departures_due) {
      SettleDepartures();
      departures_due = Clock::now() + kDeparturePollPause;
    }
    if (Clock::now() >= upkeep_due) {
      LookAfterListener();
      files_->Expire(absl::Now());
      upkeep_due = Clock::now() + absl::ToChronoMilliseconds(kUpkeepPeriod);
    }
    const auto due = departing_.empty() ? upkeep_due : std::min(upkeep_due, departures_due);
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now());
    epoll_event event{};
    if (epoll_wait(epoll_.get(), &event, 1, std::max<int>(wait.count(), 0)) != 1) continue;
    if (event.data.u64 == kStopKey) return;
    if (event.data.u64 != kListenerKey) {
      ReadFrom(static_cast<uint32_t>(event.data.u64));
    } else if (!Accept()) {
      // New agents wait in the socket's backlog, while those that are here are still heard.
      epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, listener_.fd(), nullptr);
      upkeep_due = Clock::now() + absl::ToChronoMilliseconds(kAcceptPause);
    }
  }
}

void AgentHub::LookAfterListener() {
  listener_.Restore();
  Watch(listener_.fd(), kListenerKey);  // This does nothing unless it is new or was paused.
}

bool AgentHub::Accept() {
  if (!CheckDescriptors().ok()) return false;
  UniqueFd socket(accept4(listener_.fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid()) return !NoteFailedAccept(errno);
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return true;
  const auto agent = std::make_shared<Agent>(std::move(socket), peer, ++last_id_, tree_, files_);
  if (agents_.size() < kMaxAgents && Watch(agent->socket(), agent->id())) {
    agents_[agent->id()] = agent;
    return true;
  }
  agent->Send(abi::Message(abi::MessageType::kRefuse, 0));
  Log(Severity::kWarning, "refused an agent: too many are connected",
      {{"pid", absl::StrCat(peer.pid)}, {"limit", absl::StrCat(kMaxAgents)}});
  return true;
}

bool AgentHub::ReceiveFile(const Agent& sender) {
  abi::MessageHead head{};
  if (recv(sender.socket(), &head, sizeof head, MSG_PEEK) != sizeof head ||
      head.type != abi::MessageType::kMappedFile) {
    return false;
  }
  if (!files_->HasRoomFor(sender.uid())) return true;
  int fd = -1;
  iovec bytes{&head, sizeof head};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)];
  // The padding of CMSG_SPACE would take a second descriptor.
  msghdr packet{.msg_iov = &bytes,
                .msg_iovlen = 1,
                .msg_control = control,
                .msg_controllen = CMSG_LEN(sizeof fd)};
  if (recvmsg(sender.socket(), &packet, MSG_CMSG_CLOEXEC) <= 0) return true;
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof fd)) {
    memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    files_->Put(sender.uid(), head.serial, UniqueFd(fd), absl::Now());
  }
  return true;
}

void AgentHub::ReadFrom(uint32_t id) {
  const std::shared_ptr<Agent> agent = agents_.at(id);
  if (!agent->has_said_hello() && ReceiveFile(*agent)) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, agent->socket(), nullptr);
    agents_.erase(id);
    return;
  }
  abi::Message message;
  const ssize_t size = recv(agent->socket(), message.data(), abi::kMaxMessageBytes, MSG_TRUNC);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (size > 0 && message.SetReceivedSize(size) && agent->Receive(message)) {
    const bool is_hello = message.head().type == abi::MessageType::kHello;
    return on_event_(agent, is_hello ? Agent::Event::kHello : Agent::Event::kAnswer);
  }
  if (size > 0) {
    Log(Severity::kWarning, "dropped an agent that sent garbage",
        {{"pid", absl::StrCat(agent->host_pid())}, {"uid", absl::StrCat(agent->uid())}});
  }
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, agent->socket(), nullptr);
  agents_.erase(id);
  if (!agent->Depart(size > 0, /*may_wait=*/true)) return departing_.push_back(agent);
  on_event_(agent, Agent::Event::kDeparture);
}

void AgentHub::SettleDepartures() {
  std::erase_if(departing_, [this](const std::shared_ptr<Agent>& agent) {
    if (!agent->Depart(/*sent_garbage=*/false, /*may_wait=*/true)) return false;
    on_event_(agent, Agent::Event::kDeparture);
    return true;
  });
}

}  // namespace planetrace
