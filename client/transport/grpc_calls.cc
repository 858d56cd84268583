#include "client/transport/grpc_calls.h"

#include <grpc/support/cpu.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <atomic>

#include "absl/strings/str_cat.h"
#include "client/async/event_loop.h"
#include "proto/clock/client_clock.h"

// gRPC sizes three pools of threads by the machine's cores, which makes 50 threads or more on a big
// one, and has no setting for it. These take the place of its own two functions. Two cores' worth
// is more than one event loop can feed. gRPC indexes arrays of the first's size by the second, so
// both are replaced or neither:
//   - A static gRPC has just these two in one member of libgpr.a, which the linker then never
//     takes. Were it taken for another symbol, the link would fail.
//   - A shared gRPC finds them in the program, which ELF searches before any library.
//   - Where a library is bound to its own, as on macOS, these go unused and there are more threads.
// They have no file of their own, since nothing would make the linker take it from this library.
unsigned gpr_cpu_num_cores() { return 2; }
unsigned gpr_cpu_current_cpu() { return 0; }

namespace planetrace {
namespace {

using AnyMessage = google::protobuf::MessageLite;
using AnyStub = grpc::TemplatedGenericStub<AnyMessage, AnyMessage>;

// On a slow link, a burst of clock probes ends after this long, provided that it has kMinTrips.
constexpr int64_t kBurstLimitNs = 100'000'000;
constexpr size_t kMinTrips = 3;

class StreamCall : public grpc::ClientBidiReactor<AnyMessage, AnyMessage> {
 public:
  void Bind(const std::shared_ptr<grpc::Channel>& channel, grpc::ClientContext& context,
            absl::string_view method) {
    context.set_initial_metadata_corked(true);  // The headers go with the first message.
    AnyStub(channel).PrepareBidiStreamingCall(&context, DaemonMethod(method), {}, this);
  }

  Task<grpc::Status> Finish() {
    co_await done_.Wait();
    co_return status_;
  }

 private:
  void OnDone(const grpc::Status& status) final {
    status_ = status;
    done_.SetFromAnyThread();
  }

  grpc::Status status_;
  Wakeup done_;
};

class ClockBurst final : public StreamCall {
 public:
  ClockBurst(const std::string& capture_id, int trips, std::vector<v1::ClockSample>& samples)
      : trips_(trips), samples_(samples) {
    request_.set_capture_id(capture_id);
  }

  void Ask() {
    pending_ = 2;
    sent_ns_ = ClientNowNs();
    StartRead(&response_);
    StartWrite(&request_);
  }

 private:
  void OnReadDone(bool ok) override {
    const int64_t received_ns = ClientNowNs();
    if (ok) {
      v1::ClockSample& sample = samples_.emplace_back();
      sample.set_sent_ns(sent_ns_);
      sample.set_remote_ns(response_.time_ns());
      sample.set_received_ns(received_ns);
    }
    EndOperation(ok);
  }
  void OnWriteDone(bool ok) override { EndOperation(ok); }

  // The read and the write may end on different threads, in either order. The later one goes on.
  void EndOperation(bool ok) {
    if (!ok) has_failed_ = true;
    if (--pending_ != 0) return;
    const bool wants_more =
        !has_failed_ && samples_.size() < trips_ &&
        (samples_.size() < kMinTrips || ClientNowNs() < samples_.front().sent_ns() + kBurstLimitNs);
    wants_more ? Ask() : StartWritesDone();
  }

  const size_t trips_;
  std::vector<v1::ClockSample>& samples_;
  v1::ProbeClockRequest request_;
  v1::ProbeClockResponse response_;
  int64_t sent_ns_ = 0;
  std::atomic<int> pending_ = 0;
  std::atomic<bool> has_failed_ = false;
};

struct ReadCall final : StreamCall {
  void OnReadDone(bool ok) override {
    has_message = ok;
    read_done.SetFromAnyThread();
  }

  bool has_message = false;
  Wakeup read_done;
};

}  // namespace

std::string DaemonMethod(absl::string_view name) {
  return absl::StrCat("/planetrace.v1.Profiler/", name);
}

Task<grpc::Status> CallUnary(std::shared_ptr<grpc::Channel> channel, grpc::ClientContext& context,
                             const std::string& method, const AnyMessage& request,
                             AnyMessage& response, v1::ClockSample* trip) {
  grpc::Status status;
  Wakeup done;
  if (trip != nullptr) trip->set_sent_ns(ClientNowNs());
  AnyStub(std::move(channel))
      .UnaryCall(&context, method, {}, &request, &response, [&](grpc::Status result) {
        if (trip != nullptr) trip->set_received_ns(ClientNowNs());
        status = std::move(result);
        done.SetFromAnyThread();
      });
  co_await done.Wait();
  co_return status;
}

Task<grpc::Status> CallProbeClock(std::shared_ptr<grpc::Channel> channel,
                                  grpc::ClientContext& context, const std::string& capture_id,
                                  int trips, std::vector<v1::ClockSample>& samples) {
  ClockBurst burst(capture_id, trips, samples);
  burst.Bind(channel, context, "ProbeClock");
  burst.Ask();
  burst.StartCall();
  co_return co_await burst.Finish();
}

Task<grpc::Status> CallRead(std::shared_ptr<grpc::Channel> channel, grpc::ClientContext& context,
                            const v1::ReadRequest& request, absl::Duration idle_timeout,
                            absl::FunctionRef<bool(const v1::ReadResponse&)> receive) {
  ReadCall call;
  call.Bind(channel, context, "Read");
  call.AddHold();  // The reads start on this thread, so the call must not end between two of them.
  call.StartWriteLast(&request, {});
  call.StartCall();
  bool is_in_time = true;
  for (v1::ReadResponse response;;) {
    call.StartRead(&response);
    is_in_time = co_await call.read_done.Wait(EventLoop::Current().NsAfter(idle_timeout));
    if (!is_in_time) {
      context.TryCancel();
      co_await call.read_done.Wait();
      break;
    }
    if (!call.has_message) break;
    if (!receive(response)) {
      context.TryCancel();
      break;
    }
  }
  call.RemoveHold();
  const grpc::Status status = co_await call.Finish();
  if (!is_in_time) co_return grpc::Status(grpc::DEADLINE_EXCEEDED, "");
  co_return status;
}

}  // namespace planetrace
