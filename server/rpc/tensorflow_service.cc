#include "server/rpc/tensorflow_service.h"

#include <malloc.h>

#include <list>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "proto/base/status.h"
#include "proto/tensorflow_profiler.grpc.pb.h"
#include "server/agents/descriptors.h"
#include "server/log.h"
#include "server/rpc/profiler_service.h"
#include "server/tensorflow/profile_call.h"

namespace planetrace {
namespace {

class TensorFlowService final : public tensorflow::ProfilerService::Service {
 public:
  TensorFlowService(const Backend& backend, AccessPolicy policy)
      : backend_(backend), policy_(std::move(policy)) {}

  grpc::Status Profile(grpc::ServerContext* context, const tensorflow::ProfileRequest* request,
                       tensorflow::ProfileResponse* response) override {
    return AdmitUnder(policy_, *context, [&](const Caller& caller) {
      absl::StatusOr<tensorflow::ProfileResponse> answer = Answer(*context, caller, *request);
      malloc_trim(0);
      if (answer.ok()) {
        *response = *std::move(answer);
        return absl::OkStatus();
      }
      // The stock client only logs it, and XProf's page does not even show that.
      Log(Severity::kWarning, "profile failed",
          {{"caller", caller.description}, {"why", MessageOf(answer.status())}});
      return answer.status();
    });
  }

  grpc::Status Terminate(grpc::ServerContext* context, const tensorflow::TerminateRequest* request,
                         tensorflow::TerminateResponse* /*response*/) override {
    return AdmitUnder(policy_, *context, [&](const Caller& /*caller*/) {
      const absl::MutexLock lock(&mutex_);
      for (RunningCall& call : running_) {
        if (call.session_id == request->session_id()) call.is_terminated = true;
      }
      return absl::OkStatus();
    });
  }

 private:
  struct RunningCall {
    std::string session_id;
    std::atomic<bool> is_terminated = false;
  };

  absl::StatusOr<tensorflow::ProfileResponse> Answer(const grpc::ServerContext& context,
                                                     const Caller& caller,
                                                     const tensorflow::ProfileRequest& request) {
    RETURN_IF_ERROR(CheckDescriptors());
    absl::ReleasableMutexLock lock(&mutex_);
    const auto call = running_.emplace(running_.end());
    call->session_id = request.session_id();
    lock.Release();
    const absl::Cleanup forget = [&] {
      const absl::MutexLock relock(&mutex_);
      running_.erase(call);
    };
    return AnswerProfile({.coordinator = *backend_.coordinator,
                          .caller = caller,
                          .scratch_folder = backend_.scratch_folder,
                          .max_reply_bytes = backend_.max_reply_bytes,
                          .is_terminated = [&] { return call->is_terminated.load(); },
                          .is_cancelled = [&] { return context.IsCancelled(); }},
                         request);
  }

  const Backend& backend_;
  const AccessPolicy policy_;
  absl::Mutex mutex_;
  std::list<RunningCall> running_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<grpc::Service> NewTensorFlowService(const Backend& backend, AccessPolicy policy) {
  return std::make_unique<TensorFlowService>(backend, std::move(policy));
}

}  // namespace planetrace
