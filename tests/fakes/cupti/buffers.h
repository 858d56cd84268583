// The client's activity buffers: asking for them, filling them and handing them back.

#ifndef TESTS_FAKES_CUPTI_BUFFERS_H_
#define TESTS_FAKES_CUPTI_BUFFERS_H_

#include <cupti.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

namespace fakes::cupti {

// The callbacks of the scoped API, which the headers of 13.0 lack.
using ScopedRequest = void (*)(uint8_t** buffer, size_t* size, size_t* max_records, void* info);
using ScopedComplete = void (*)(uint8_t* buffer, size_t size, size_t used, void* info);

class Buffers {
 public:
  void Register(CUpti_BuffersCallbackRequestFunc request,
                CUpti_BuffersCallbackCompleteFunc complete);
  void Register(ScopedRequest request, ScopedComplete complete);
  // Registers the callbacks of another client, which also gets the buffers now held.
  void Steal();
  // Takes in a buffer that another client gave, holding one kernel called "foreign_kernel".
  void AddForeignBuffer();
  // Forgets the callbacks, and the buffers without returning them.
  void Reset();

  // `ready_ns` is when the device finishes the work, or 0 for a record of the host's.
  template <typename Record>
  void Add(const Record& record, uint64_t ready_ns = 0) {
    Append(&record, sizeof(record), ready_ns);
  }
  void Flush(bool forced);

  bool registered() const { return complete_ != nullptr || scoped_complete_ != nullptr; }
  bool HoldsAny();
  void set_per_thread(bool per_thread) { per_thread_ = per_thread; }
  void CountDropped() { ++dropped_; }
  size_t TakeDropped() { return dropped_.exchange(0); }

 private:
  struct NameSlot {
    std::vector<char> text;
    const char* last_name = nullptr;
  };

  struct Buffer {
    uint8_t* data = nullptr;
    size_t size = 0;
    size_t used = 0;
    size_t records = 0;
    size_t max_records = 0;
    size_t head = 0;  // On delivery, the first record moves to end here.
    uint8_t* last_kernel = nullptr;
    uint64_t ready_ns = 0;
    std::map<const char*, NameSlot*> names;
  };

  void Append(const void* record, size_t size_built, uint64_t ready_ns);
  bool Request(Buffer& buffer, size_t needed);
  void PlaceKernel(Buffer& buffer, uint8_t* record, size_t size);
  const char* LendName(Buffer& buffer, const char* name);
  void Retire(Buffer& buffer);
  std::vector<Buffer> TakeRetired(uint64_t ready_by_ns);
  void Deliver(std::vector<Buffer> buffers);
  void RunWorker();

  std::atomic<CUpti_BuffersCallbackRequestFunc> request_ = nullptr;
  std::atomic<CUpti_BuffersCallbackCompleteFunc> complete_ = nullptr;
  std::atomic<ScopedRequest> scoped_request_ = nullptr;
  std::atomic<ScopedComplete> scoped_complete_ = nullptr;
  std::atomic<bool> per_thread_ = false;
  std::atomic<size_t> dropped_ = 0;

  std::mutex mutex_;
  std::condition_variable retired_changed_;
  std::map<uint64_t, Buffer> open_;  // By thread, or 0 for the shared one.
  std::vector<Buffer> retired_;      // No longer written to, but perhaps waiting for the device.
  std::vector<NameSlot*> free_slots_;
  bool worker_started_ = false;

  // Held by the worker while it delivers, so that a flush can wait for it.
  std::recursive_mutex delivery_mutex_;
};

}  // namespace fakes::cupti

#endif  // TESTS_FAKES_CUPTI_BUFFERS_H_
