#include "tests/fakes/cupti/buffers.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "tests/fakes/cupti/config.h"
#include "tests/fakes/cupti/records.h"
#include "tests/fakes/knobs.h"

namespace fakes::cupti {
namespace {

constexpr size_t kOtherClientBufferBytes = 1 << 20;
constexpr size_t kHeadRecords = 64;

void OtherClientRequest(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(std::calloc(kOtherClientBufferBytes, 1));
  *size = kOtherClientBufferBytes;
  *max_records = 0;
}

// Frees nothing, since the buffer may be the first client's.
void OtherClientComplete(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* /*buffer*/,
                         size_t /*size*/, size_t /*used*/) {}

uint32_t KindOf(const void* record) {
  uint32_t kind;
  std::memcpy(&kind, record, sizeof(kind));
  return kind;
}

// Clears the times that the device has not reached yet.
void ClearFutureTimes(uint8_t* data, size_t used) {
  const uint64_t now_ns = Reported(NowNs());
  for (size_t at = 0; at < used; at += RecordSize(KindOf(data + at))) {
    const uint32_t kind = KindOf(data + at);
    if (kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && kind != CUPTI_ACTIVITY_KIND_MEMCPY &&
        kind != CUPTI_ACTIVITY_KIND_MEMCPY2 && kind != CUPTI_ACTIVITY_KIND_MEMSET) {
      continue;
    }
    auto* record = reinterpret_cast<CUpti_ActivityMemset4*>(data + at);  // All four agree on times.
    // An H100's copies that have not begun have a start all the same, from minutes ago.
    constexpr uint64_t kLongAgoNs = 200'000'000'000;
    const uint64_t no_start = kind == CUPTI_ACTIVITY_KIND_MEMCPY ? now_ns - kLongAgoNs : 0;
    if (record->start > now_ns) record->start = no_start;
    if (record->end > now_ns) record->end = 0;
  }
}

}  // namespace

void Buffers::Register(CUpti_BuffersCallbackRequestFunc request,
                       CUpti_BuffersCallbackCompleteFunc complete) {
  const std::lock_guard lock(mutex_);
  request_ = request;
  complete_ = complete;
  if (!std::exchange(worker_started_, true)) std::thread([this] { RunWorker(); }).detach();
}

void Buffers::Register(ScopedRequest request, ScopedComplete complete) {
  Register(CUpti_BuffersCallbackRequestFunc{}, CUpti_BuffersCallbackCompleteFunc{});
  scoped_request_ = request;
  scoped_complete_ = complete;
}

void Buffers::Steal() { Register(OtherClientRequest, OtherClientComplete); }

void Buffers::AddForeignBuffer() {
  Context context = {.id = 1};
  const Stream stream = {.id = 7, .context = &context};
  const auto record = KernelRecord({.name = "foreign_kernel"}, {&stream, NowNs(), NowNs() + 1}, 0);
  Buffer buffer;
  OtherClientRequest(&buffer.data, &buffer.size, &buffer.max_records);
  std::memcpy(buffer.data, &record, sizeof(record));
  buffer.used = RecordSize(record.kind);
  const std::lock_guard lock(mutex_);
  retired_.push_back(buffer);
}

void Buffers::Reset() {
  const std::lock_guard lock(mutex_);
  request_ = nullptr;
  complete_ = nullptr;
  scoped_request_ = nullptr;
  scoped_complete_ = nullptr;
  open_.clear();
  retired_.clear();
}

bool Buffers::HoldsAny() {
  const std::lock_guard lock(mutex_);
  return !retired_.empty() || std::any_of(open_.begin(), open_.end(), [](const auto& entry) {
    return entry.second.data != nullptr;
  });
}

void Buffers::Append(const void* record, size_t size_built, uint64_t ready_ns) {
  const uint32_t kind = KindOf(record);
  const size_t size = RecordSize(kind);
  const std::lock_guard lock(mutex_);
  if (!registered()) return;
  // With per-thread buffers, device records travel apart from the calls that caused them.
  Buffer& buffer = open_[per_thread_ && ready_ns == 0 ? pthread_self() : 0];
  const bool has_last_record = buffer.max_records != 0 && buffer.records == buffer.max_records;
  if (buffer.used + size > buffer.size || has_last_record) {
    Retire(buffer);
    retired_changed_.notify_one();
    if (!Request(buffer, size)) return CountDropped();
  }
  uint8_t* place = buffer.data + buffer.used;
  __builtin_prefetch(place + 1024, 1);
  std::memcpy(place, record, std::min(size, size_built));
  if (size > size_built) std::memset(place + size_built, 0xa5, size - size_built);
  ++buffer.records;
  buffer.used += size;
  if (buffer.records <= kHeadRecords) buffer.head = buffer.used;
  buffer.ready_ns = std::max(buffer.ready_ns, ready_ns);
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) PlaceKernel(buffer, place, size);
}

// Runs the client's callback on the job's thread and under the lock, as the real one may.
bool Buffers::Request(Buffer& buffer, size_t needed) {
  if (const ScopedRequest scoped = scoped_request_) {
    scoped(&buffer.data, &buffer.size, &buffer.max_records, nullptr);
  } else {
    request_.load()(&buffer.data, &buffer.size, &buffer.max_records);
  }
  Log("buffer_requested", buffer.data == nullptr ? 0 : static_cast<int64_t>(buffer.size));
  if (buffer.data == nullptr || buffer.size == 0) {
    if (GetConfig().release < 1209) Misuse("a declined buffer crashes CUPTI before 12.9");
    buffer = {};
    return false;
  }
  if (reinterpret_cast<uintptr_t>(buffer.data) % 8 != 0) Misuse("a buffer is not 8-byte aligned");
  return buffer.size >= needed;
}

void Buffers::PlaceKernel(Buffer& buffer, uint8_t* record, size_t size) {
  auto* kernel = reinterpret_cast<CUpti_ActivityKernel10*>(record);
  if (GetConfig().reuse_names) kernel->name = LendName(buffer, kernel->name);
  if (buffer.last_kernel == nullptr) {
    buffer.last_kernel = record;
    return;
  }
  // Every second kernel trades places with the one before, so that no client relies on order.
  uint8_t held[256];
  std::memcpy(held, record, size);
  std::memcpy(record, buffer.last_kernel, size);
  std::memcpy(std::exchange(buffer.last_kernel, nullptr), held, size);
}

const char* Buffers::LendName(Buffer& buffer, const char* name) {
  NameSlot*& slot = buffer.names[name];
  if (slot != nullptr) return slot->text.data();
  const size_t size = std::strlen(name) + 1;
  // Prefers an address that last held another name, which is what fools a cache by address.
  for (NameSlot* candidate : free_slots_) {
    if (candidate->text.size() < size) continue;
    if (slot == nullptr || candidate->last_name != name) slot = candidate;
  }
  if (slot == nullptr) slot = new NameSlot{std::vector<char>(std::max<size_t>(size, 1024))};
  std::erase(free_slots_, slot);
  slot->last_name = name;
  std::memcpy(slot->text.data(), name, size);
  return slot->text.data();
}

void Buffers::Retire(Buffer& buffer) {
  if (buffer.data != nullptr) retired_.push_back(std::move(buffer));
  buffer = {};
}

// Newest first.
std::vector<Buffers::Buffer> Buffers::TakeRetired(uint64_t ready_by_ns) {
  std::vector<Buffer> taken;
  for (auto it = retired_.end(); it != retired_.begin();) {
    if ((--it)->ready_ns > ready_by_ns) continue;
    taken.push_back(std::move(*it));
    it = retired_.erase(it);
  }
  return taken;
}

void Buffers::Flush(bool forced) {
  const std::lock_guard delivering(delivery_mutex_);
  std::unique_lock lock(mutex_);
  const uint64_t now_ns = NowNs();
  const uint64_t ready_by_ns = forced ? UINT64_MAX : now_ns;
  for (auto& [thread, buffer] : open_) {
    if (buffer.ready_ns <= ready_by_ns) Retire(buffer);
  }
  std::vector<Buffer> buffers = TakeRetired(ready_by_ns);
  lock.unlock();
  for (const Buffer& buffer : buffers) {
    if (buffer.ready_ns > now_ns) ClearFutureTimes(buffer.data, buffer.used);
  }
  Deliver(std::move(buffers));
}

void Buffers::Deliver(std::vector<Buffer> buffers) {
  const auto complete_one = [this](const Buffer& buffer) {
    const CUpti_BuffersCallbackCompleteFunc complete = complete_;
    const ScopedComplete scoped = scoped_complete_;
    if (complete == nullptr && scoped == nullptr) return;
    if (buffer.head != 0) {
      std::rotate(buffer.data, buffer.data + RecordSize(KindOf(buffer.data)),
                  buffer.data + buffer.head);
    }
    Log("buffer_completed", static_cast<int64_t>(buffer.used));
    if (scoped != nullptr) {
      scoped(buffer.data, buffer.size, buffer.used, nullptr);
    } else {
      complete(nullptr, 0, buffer.data, buffer.size, buffer.used);
    }
    const std::lock_guard lock(mutex_);
    for (const auto& [name, slot] : buffer.names) {
      std::strcpy(slot->text.data(), "SCRIBBLED");
      free_slots_.push_back(slot);
    }
  };
  for (Buffer& buffer : buffers) {
    if (GetConfig().late_ms == 0) {
      complete_one(buffer);
      continue;
    }
    std::thread([complete_one, late = std::move(buffer)] {
      SleepMs(GetConfig().late_ms);
      complete_one(late);
    }).detach();
  }
}

// Like CUPTI's own thread, returns only buffers that are full and complete.
void Buffers::RunWorker() {
  for (;;) {
    std::unique_lock lock(mutex_);
    retired_changed_.wait(lock, [this] { return !retired_.empty(); });
    lock.unlock();
    SleepMs(1);
    const std::lock_guard delivering(delivery_mutex_);
    lock.lock();
    std::vector<Buffer> buffers = TakeRetired(NowNs());
    lock.unlock();
    Deliver(std::move(buffers));
  }
}

}  // namespace fakes::cupti
