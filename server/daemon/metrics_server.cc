#include "server/daemon/metrics_server.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <sys/eventfd.h>

#include <thread>

#include "absl/time/clock.h"
#include "proto/base/status.h"
#include "server/agents/descriptors.h"
#include "server/daemon/job_metrics.h"

namespace planetrace {
namespace {

constexpr int kScrapePatienceSeconds = 10;
constexpr int kMaxScrapeHeaderBytes = 8 << 10;
constexpr int kHttpForbidden = 403;

std::string MetricsText(Coordinator& coordinator, const MetricsServer::Scraper& scraper,
                        uint64_t max_spool_bytes) {
  const Caller& caller = scraper.caller;
  Totals totals = coordinator.totals();
  if (caller.only_uid) {
    const auto listed = coordinator.ListProcesses(caller, {});
    totals.agents = listed.ok() ? listed->host().processes_size() : 0;
  }

  std::string text;
  const auto add = [&](absl::string_view name, absl::string_view type, uint64_t value,
                       absl::string_view help, absl::string_view labels = "") {
    absl::StrAppend(&text, "# HELP planetrace_", name, " ", help, "\n# TYPE planetrace_", name, " ",
                    type, "\nplanetrace_", name, labels, " ", value, "\n");
  };
  add("build_info", "gauge", 1, "The daemon's release.", "{version=\"" PLANETRACE_VERSION "\"}");
  add("agents", "gauge", totals.agents, "Processes that can be captured.");
  if (scraper.sees_jobs) {
    v1::ListProcessesRequest request;
    request.set_progress(true);
    const auto listed = coordinator.ListProcesses(caller, request);
    if (listed.ok()) text += JobMetricsText(*listed);
  }
  if (caller.only_uid) return text;  // The rest count the captures of all users.
  add("captures_running", "gauge", totals.captures_running, "Captures in progress.");
  add("captures_total", "counter", totals.captures, "Captures that have finished.");
  add("events_total", "counter", totals.events, "Events that finished captures delivered.");
  add("dropped_events_total", "counter", totals.dropped, "Events that finished captures dropped.");
  add("spool_bytes", "gauge", totals.spool_bytes, "Captured data that waits for its client.");
  add("history_bytes", "gauge", totals.history_bytes, "Memory that the history takes.");
  add("spool_limit_bytes", "gauge", max_spool_bytes, "The most that the spool holds.");
  return text;
}

class HttpMetricsServer final : public MetricsServer {
 public:
  HttpMetricsServer(Coordinator& coordinator, uint64_t max_spool_bytes, Identify identify)
      : coordinator_(coordinator),
        max_spool_bytes_(max_spool_bytes),
        identify_(std::move(identify)) {}

  ~HttpMetricsServer() override {
    eventfd_write(stop_.get(), 1);
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Listen(const Address& address) {
    ASSIGN_OR_RETURN(const std::vector<SocketAddress> found, Resolve(address));
    const std::string action = "cannot listen on " + address.ToString();
    if (!stop_.valid() || base_ == nullptr) return ErrnoError(action);
    evconnlistener* listener =
        evconnlistener_new_bind(base_.get(), nullptr, nullptr,
                                LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE,
                                -1, found[0].get(), static_cast<int>(found[0].size));
    if (listener == nullptr) return ErrnoError(action);
    getsockname(evconnlistener_get_fd(listener), bound_.get(), &bound_.size);
    evconnlistener_set_error_cb(listener, [](evconnlistener*, void*) {
      if (NoteFailedAccept(errno)) absl::SleepFor(kAcceptPause);
    });

    http_.reset(evhttp_new(base_.get()));
    evhttp_bind_listener(http_.get(), listener);
    evhttp_set_allowed_methods(http_.get(), EVHTTP_REQ_GET);
    evhttp_set_timeout(http_.get(), kScrapePatienceSeconds);
    evhttp_set_max_headers_size(http_.get(), kMaxScrapeHeaderBytes);
    evhttp_set_max_body_size(http_.get(), 0);
    evhttp_set_cb(http_.get(), "/metrics", Answer, this);
    event_base_once(
        base_.get(), stop_.get(), EV_READ,
        [](int, int16_t, void* base) { event_base_loopbreak(static_cast<event_base*>(base)); },
        base_.get(), nullptr);
    thread_ = std::thread(event_base_dispatch, base_.get());
    return absl::OkStatus();
  }

  Address address() const override { return bound_.Numeric(); }

 private:
  static void Answer(evhttp_request* request, void* state) {
    const auto& self = *static_cast<HttpMetricsServer*>(state);
    const char* authorization =
        evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization");
    const int connection = bufferevent_getfd(
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request)));
    const absl::StatusOr<Scraper> caller =
        self.identify_(connection, absl::NullSafeStringView(authorization));
    const std::string text = caller.ok()
                                 ? MetricsText(self.coordinator_, *caller, self.max_spool_bytes_)
                                 : MessageOf(caller.status()) + "\n";
    evkeyvalq* headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
    evhttp_add_header(headers, "Connection", "close");
    evbuffer_add(evhttp_request_get_output_buffer(request), text.data(), text.size());
    evhttp_send_reply(request, caller.ok() ? HTTP_OK : kHttpForbidden, nullptr, nullptr);
  }

  Coordinator& coordinator_;
  const uint64_t max_spool_bytes_;
  const Identify identify_;
  const UniqueFd stop_{eventfd(0, EFD_CLOEXEC)};
  const std::unique_ptr<event_base, void (*)(event_base*)> base_{event_base_new(), event_base_free};
  std::unique_ptr<evhttp, void (*)(evhttp*)> http_{nullptr, evhttp_free};
  SocketAddress bound_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(
    const Address& address, const CoordinatorOptions& options, Coordinator& coordinator,
    Identify identify) {
  auto server = std::make_unique<HttpMetricsServer>(coordinator, options.max_spool_bytes,
                                                    std::move(identify));
  RETURN_IF_ERROR(server->Listen(address));
  return server;
}

}  // namespace planetrace
