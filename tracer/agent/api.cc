// The functions of planetrace.h.
#include <algorithm>
#include <bit>
#include <charconv>

#include "tracer/agent/events.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/names.h"
#include "tracer/agent/system.h"
#include "tracer/platform/sinks.h"

namespace agent = planetrace::agent;

int planetrace_active_level = 0;

namespace {

using agent::Name;
using agent::Track;

std::atomic<uint64_t> flows_made;

inline bool Wanted(int level) { return agent::WantsEvent(level < 1 ? 1 : level); }

std::string_view TextOf(const char* text, size_t size) {
  return text == nullptr ? "" : std::string_view(text, size);
}

Name NameOf(int level, const char* text, size_t size) {
  return Name::Copied(TextOf(text, size)).AtLevel(level);
}

}  // namespace

planetrace_handle planetrace_begin(planetrace_site* site) {
  if (agent::active.level.load(std::memory_order_relaxed) < site->level ||
      agent::sink_level.load(std::memory_order_relaxed) != 0) [[unlikely]] {
    return planetrace_begin_with(site, nullptr, 0);
  }
  return agent::BeginSite(*site);
}

__attribute__((noinline)) planetrace_handle planetrace_begin_with(planetrace_site* site,
                                                                  const planetrace_arg* args,
                                                                  size_t arg_count) {
  const Name name = Name::Cached(site->name, site->cache).AtLevel(site->level);
  const planetrace_handle scope =
      Wanted(site->level) ? agent::Begin(Track::kScopes, name, {args, arg_count}) : 0;
  if (!agent::SinkWants(site->level)) return scope;
  return agent::BeginInSink(site->name != nullptr ? site->name : "", scope);
}

planetrace_handle planetrace_begin_named(int level, const char* name, size_t name_size,
                                         const planetrace_arg* args, size_t arg_count) {
  const planetrace_handle scope =
      Wanted(level)
          ? agent::Begin(Track::kScopes, NameOf(level, name, name_size), {args, arg_count})
          : 0;
  return agent::SinkWants(level) ? agent::BeginInSink(TextOf(name, name_size), scope) : scope;
}

planetrace_handle planetrace_begin_operator(int level, const char* op, size_t op_size, int64_t node,
                                            int64_t subgraph) {
  constexpr size_t kMaxOpBytes = 256;
  constexpr size_t kNumberBytes = 20;
  char name[kMaxOpBytes + 2 * (1 + kNumberBytes)];
  const std::string_view text = TextOf(op, std::min(op_size, kMaxOpBytes));
  char* end = std::copy(text.begin(), text.end(), name);
  *end++ = '@';
  end = std::to_chars(end, end + kNumberBytes, node).ptr;
  *end++ = '/';
  end = std::to_chars(end, end + kNumberBytes, subgraph).ptr;
  return planetrace_begin_named(level, name, end - name, nullptr, 0);
}

void planetrace_end(planetrace_handle scope) {
  if (agent::IsInSink(scope)) return planetrace_end_with(scope, nullptr, 0);
  agent::End(Track::kScopes, scope);
}

__attribute__((noinline)) void planetrace_end_with(planetrace_handle scope,
                                                   const planetrace_arg* args, size_t arg_count) {
  if (agent::IsInSink(scope)) scope = agent::EndInSink(scope);
  agent::End(Track::kScopes, scope, {args, arg_count});
}

planetrace_handle planetrace_range_start(int level, const char* name, size_t name_size,
                                         const planetrace_arg* args, size_t arg_count) {
  return Wanted(level)
             ? agent::StartRange(Track::kScopes, NameOf(level, name, name_size), {args, arg_count})
             : 0;
}

void planetrace_range_end(planetrace_handle range) { agent::EndRange(range); }

planetrace_handle planetrace_scope_to_range(planetrace_handle scope) {
  if (agent::IsInSink(scope)) scope = agent::EndInSink(scope);
  return agent::ScopeToRange(Track::kScopes, scope);
}

void planetrace_instant(int level, const char* name, size_t name_size, const planetrace_arg* args,
                        size_t arg_count) {
  if (agent::SinkWants(level)) planetrace_end(agent::BeginInSink(TextOf(name, name_size), 0));
  if (!Wanted(level)) return;
  agent::Emit(planetrace::abi::RecordType::kInstant, Track::kScopes, NameOf(level, name, name_size),
              0, {args, arg_count});
}

void planetrace_counter(int level, const char* name, size_t name_size, double value) {
  if (agent::SinkWants(level)) agent::CountInSink(TextOf(name, name_size), value);
  if (!Wanted(level)) return;
  agent::Emit(planetrace::abi::RecordType::kCounter, Track::kScopes, NameOf(level, name, name_size),
              std::bit_cast<uint64_t>(value));
}

uint64_t planetrace_new_flow() { return flows_made.fetch_add(1, std::memory_order_relaxed) + 1; }

void planetrace_name_thread(const char* name, size_t name_size) {
  if (name != nullptr) agent::NameThread(agent::ThreadId(), {name, name_size});
}

void planetrace_start() { agent::StartAgent(); }
