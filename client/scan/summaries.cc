#include "client/scan/summaries.h"

#include "absl/strings/str_cat.h"

namespace planetrace::report {

bool Summaries::StandsFor(int host, uint32_t process_id) const {
  return session_.stream(host).summary && !session_.HasEventsOf(host, process_id);
}

void Summaries::Read(int host, uint32_t process_id, ProcessProfile& process) {
  if (SummaryReader* reader = OfHost(host)) reader->ReadProcess(process_id, process);
}

SummaryReader* Summaries::OfHost(int host) {
  if (!session_.stream(host).summary) return nullptr;
  const auto [entry, is_new] = readers_.try_emplace(host);
  if (is_new) {
    absl::StatusOr<SummaryReader> reader = SummaryReader::Open(session_, host, profile_);
    if (reader.ok()) {
      entry->second.emplace(*std::move(reader));
    } else {
      session_.Warn(absl::StrCat("the summary of ", session_.host(host).name(),
                                 " cannot be read: ", reader.status().message()));
    }
  }
  return entry->second ? &*entry->second : nullptr;
}

std::optional<size_t> Summaries::max_kept() const {
  for (const v1::Host& host : session_.manifest().hosts()) {
    if (host.stream().summary().max_kept() != 0) return host.stream().summary().max_kept();
  }
  return std::nullopt;
}

}  // namespace planetrace::report
