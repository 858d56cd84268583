#pragma once

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cstring>
#include <map>

#include "server/agents/agent.h"
#include "tests/server/simulation.h"
#include "tests/support/record_bytes.h"
#include "tracer/abi/stack_records.h"

namespace planetrace {

// The job's end of tracer/abi, with one writing thread. It obeys the daemon at once.
class ScriptedAgent {
 public:
  using OnEvent = std::function<void(const std::shared_ptr<Agent>&, Agent::Event)>;
  struct Options {
    uint32_t id = 1;
    uid_t uid = 1000;
    int rank = -1;
    uint32_t accounts = abi::kMaxAccounts;  // With 0, it is an agent that serves one capture.
  };

  ScriptedAgent(Simulation& simulation, const Options& options)
      : simulation_(simulation), options_(options) {
    int ends[2];
    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends);
    socket_ = UniqueFd(ends[0]);
    agent = std::make_shared<Agent>(UniqueFd(ends[1]), ucred{.uid = options.uid}, options.id,
                                    std::make_shared<ProcessTree>());
    turn_ = simulation.processes.insert(simulation.processes.end(), [this] { ReadMessages(); });
  }
  ~ScriptedAgent() {
    simulation_.processes.erase(turn_);
    Unmap();
  }

  void SayHello(std::optional<int> new_rank = std::nullopt) {
    options_.rank = new_rank.value_or(options_.rank);
    Send(abi::MessageType::kHello, ++hellos_);
  }
  // It answers in advance all of doctor's inspections, which wait for it in real time.
  void SendFindings() { Send(abi::MessageType::kFindings, UINT64_MAX); }
  void Leave() {
    agent->Depart(/*sent_garbage=*/false);
    on_event(agent, Agent::Event::kDeparture);
  }

  // As an agent does that has not heard from its daemon for a long time.
  void StopByItself() {
    for (const auto& [serial, account] : std::exchange(accounts_, {})) {
      Send(abi::MessageType::kStopped, serial);
    }
  }

  bool has_buffer() const { return memory_ != nullptr; }
  abi::Header& header() const { return *reinterpret_cast<abi::Header*>(memory_); }
  // The accounts of the captures that it serves, oldest first.
  abi::Header& account(size_t position) const {
    return *std::next(accounts_.begin(), position)->second;
  }
  uint64_t ticks() const { return simulation_.Ticks(); }

  // Returns the id of a name that it puts at `offset` in the table.
  uint32_t AddName(uint32_t offset, const std::string& name) const {
    const std::string entry = BytesOf(static_cast<uint32_t>(name.size())) + name;
    entry.copy(memory_ + layout_.names_at + offset, entry.size());
    return offset / abi::kNameAlignment;
  }
  uint32_t names_bytes() const { return layout_.names_bytes; }

  void Write(const std::string& record) {
    abi::ChunkHeader* const chunks = abi::Layout::ChunkHeadersOf(&header());
    if (!chunk_ || chunks[*chunk_].length + record.size() > abi::kSmallChunkBytes) {
      if (chunk_) chunks[*chunk_].state = abi::ChunkState::kSealed;
      header().doorbell = 0;
      for (chunk_ = 0; chunks[*chunk_].state != abi::ChunkState::kFree;) ++*chunk_;
      chunks[*chunk_].sequence = next_sequence_++;
      chunks[*chunk_].thread_id = kThreadId;
      chunks[*chunk_].state = abi::ChunkState::kWriting;
    }
    record.copy(memory_ + layout_.ChunkAt(*chunk_) + chunks[*chunk_].length, record.size());
    chunks[*chunk_].length += record.size();
  }
  void Write(abi::RecordType type, const std::string& name, const WideOptions& options = {},
             uint64_t id = 0) {
    Write(WideRecordOf(type, ticks(), id, name, options));
  }

  static constexpr uint32_t kThreadId = 7;

  std::shared_ptr<Agent> agent;
  OnEvent on_event;
  bool is_frozen = false;
  std::optional<uint64_t> hangs_at_stop_of;  // A serial.
  std::vector<abi::MessageType> heard;
  std::vector<uint64_t> answered_hellos;

 private:
  void Send(abi::MessageType type, uint64_t serial) {
    abi::Message message(type, serial);
    message.Add(abi::field::kPid, 100 + options_.id);
    message.Add(abi::field::kRank, options_.rank);
    message.Add(abi::field::kRelease, "9.9");
    if (options_.accounts != 0) message.Add(abi::field::kAccounts, options_.accounts);
    message.Add(abi::field::kHasSampler, options_.accounts != 0);
    agent->Receive(message);
    on_event(agent,
             type == abi::MessageType::kHello ? Agent::Event::kHello : Agent::Event::kAnswer);
  }

  void Unmap() {
    if (memory_ != nullptr) munmap(std::exchange(memory_, nullptr), mapped_bytes_);
    accounts_.clear();
    chunk_.reset();
    next_sequence_ = 0;
  }

  void Prepare(const abi::Message& message, const UniqueFd& memfd) {
    if (struct stat file{}; fstat(memfd.get(), &file) == 0) {
      Unmap();
      mapped_bytes_ = file.st_size;
      memory_ = static_cast<char*>(
          mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, memfd.get(), 0));
      layout_ = abi::Layout(message.Number(abi::field::kBufferBytes, file.st_size));
    }
    const int64_t index = message.Number(abi::field::kAccount, -1);
    accounts_[message.head().serial] =
        index < 0 ? &header()
                  : reinterpret_cast<abi::Header*>(memory_ + layout_.total_bytes) + index;
  }

  void Obey(const abi::Message& message, const UniqueFd& memfd) {
    using enum abi::MessageType;
    const auto [type, version, serial] = message.head();
    heard.push_back(type);
    if (type == kIdle) answered_hellos.push_back(serial);
    if (type == kPrepare) {
      Prepare(message, memfd);
      Send(kPrepared, serial);
    } else if (type == kStart) {
      accounts_.at(serial)->started_ticks = ticks();
      accounts_.at(serial)->tracers_started = 1;
      if (options_.accounts != 0) Send(kStarted, serial);
    } else if (type == kStop && serial != hangs_at_stop_of) {
      accounts_.erase(serial);
      if (message.Number(abi::field::kKeepBuffer) == 0) Unmap();
      Send(kStopped, serial);
    }
  }

  void ReadMessages() {
    for (abi::Message message; !is_frozen;) {
      iovec bytes{message.data(), abi::kMaxMessageBytes};
      alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
      msghdr packet{.msg_iov = &bytes,
                    .msg_iovlen = 1,
                    .msg_control = control,
                    .msg_controllen = sizeof control};
      const ssize_t size = recvmsg(socket_.get(), &packet, 0);
      if (size <= 0 || !message.SetReceivedSize(size)) return;
      int fd = -1;
      if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet)) memcpy(&fd, CMSG_DATA(rights), sizeof fd);
      Obey(message, UniqueFd(fd));
    }
  }

  Simulation& simulation_;
  Options options_;
  std::list<std::function<void()>>::iterator turn_;
  UniqueFd socket_;
  char* memory_ = nullptr;
  size_t mapped_bytes_ = 0;
  abi::Layout layout_{abi::kMinBufferBytes};
  std::map<uint64_t, abi::Header*> accounts_;
  std::optional<uint32_t> chunk_;
  uint32_t next_sequence_ = 0;
  uint64_t hellos_ = 0;
};

}  // namespace planetrace
