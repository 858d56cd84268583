#include "client/watch/incident.h"

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <variant>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

using Fact = std::variant<std::monostate, int64_t, std::string>;  // The first: it does not apply.

std::vector<std::pair<std::string, Fact>> FactsOf(const Incident& incident) {
  const auto text = [](const std::string& value) { return value.empty() ? Fact() : Fact(value); };
  const auto number = [](bool is_known, int64_t value) { return is_known ? Fact(value) : Fact(); };
  return {{"kind", NameOf(incident.kind)},
          {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromUnixNanos(incident.time_ns),
                                    absl::UTCTimeZone())},
          {"job", incident.job},
          {"summary", incident.summary},
          {"finding", text(incident.finding)},
          {"session", text(incident.session)},
          {"step", number(incident.step.has_value(), incident.step.value_or(0))},
          {"host", text(incident.host)},
          {"pid", number(incident.pid != 0, incident.pid)},
          {"rank", number(incident.rank != kNoRank, incident.rank)},
          {"repeats", static_cast<int64_t>(incident.repeats)}};
}

}  // namespace

std::string NameOf(IncidentKind kind) {
  if (kind == IncidentKind::kSlowStep) return "slow_step";
  return kind == IncidentKind::kHang ? "hang" : "death";
}

std::string IncidentAsJson(const Incident& incident) {
  rapidjson::StringBuffer buffer;
  rapidjson::Writer writer(buffer);
  writer.StartObject();
  for (const auto& [key, fact] : FactsOf(incident)) {
    writer.Key(key.c_str());
    if (const auto* number = std::get_if<int64_t>(&fact)) {
      writer.Int64(*number);
    } else if (const auto* text = std::get_if<std::string>(&fact)) {
      const std::string valid = ValidUtf8(*text);
      writer.String(valid.data(), valid.size());
    } else {
      writer.Null();
    }
  }
  writer.EndObject();
  return buffer.GetString();
}

std::vector<std::string> IncidentAsVariables(const Incident& incident) {
  std::vector<std::string> variables;
  for (const auto& [key, fact] : FactsOf(incident)) {
    std::string& variable =
        variables.emplace_back(absl::StrCat("PLANETRACE_", absl::AsciiStrToUpper(key), "="));
    if (const auto* number = std::get_if<int64_t>(&fact)) absl::StrAppend(&variable, *number);
    if (const auto* text = std::get_if<std::string>(&fact)) variable += Printable(*text);
  }
  return variables;
}

}  // namespace planetrace
