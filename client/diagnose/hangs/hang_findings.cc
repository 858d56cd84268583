#include "client/diagnose/hangs/hang_findings.h"

#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/diagnose/hangs/arrows.h"
#include "client/diagnose/hangs/hang_causes.h"
#include "client/diagnose/number_text.h"
#include "client/scan/ranks_text.h"
#include "proto/base/units.h"

namespace planetrace::report::hang {
namespace {

// Of one job. Ranks that are absent in yet other places share the last.
constexpr size_t kMaxFindings = 4;
constexpr size_t kMaxArrowsInEvidence = 3;

const char* Verb(const std::vector<int>& subjects, const char* one, const char* many) {
  return subjects.size() == 1 ? one : many;
}

// Whether, earlier on, a call like `first` was followed in its group by one like `second`.
bool HasFollowed(const ProcessProfile& process, const Collective& first, const Collective& second) {
  const auto is_like = [](const Collective& a, const Collective& b) {
    return a.name == b.name && a.bytes == b.bytes;
  };
  bool is_after_first = false;
  for (const Collective& call : process.collectives) {
    if (call.communicator != first.communicator || call.sequence >= first.sequence) continue;
    if (is_after_first && is_like(call, second)) return true;
    is_after_first = is_like(call, first);
  }
  return false;
}

class Writer {
 public:
  Writer(const Profile& profile, const Job& job, const WaitGraph& graph)
      : profile_(profile), job_(job), graph_(graph) {}

  // One finding for each set of ranks that are absent alike.
  void AddAbsent(const Hang& hang, std::vector<Finding>& findings) const {
    std::map<std::pair<std::string, RootCause>, std::vector<int>> by_place;
    for (const int i : hang.at_fault) {
      const Explanation why = Explain(profile_, job_, graph_, graph_.members[i]);
      by_place[{why.ending, why.cause}].push_back(i);
    }
    std::vector<std::vector<int>> alike;
    alike.reserve(by_place.size());
    for (auto& [place, members] : by_place) alike.push_back(std::move(members));
    std::ranges::sort(alike, {},
                      [](const auto& set) { return std::pair(-std::ssize(set), set[0]); });
    const bool has_rest = alike.size() > kMaxFindings;
    for (; alike.size() > kMaxFindings; alike.pop_back()) {
      std::vector<int>& rest = alike[kMaxFindings - 1];
      rest.insert(rest.end(), alike.back().begin(), alike.back().end());
    }
    for (const std::vector<int>& members : alike) {
      findings.push_back(Absent(hang, members, has_rest && &members == &alike.back()));
    }
  }

  Finding Mismatch(const Hang& hang) const {
    Finding finding = Begin(hang, "mismatch");
    const Meeting& most = graph_.meetings[hang.meetings[0]];
    const Meeting& odd = graph_.meetings[hang.meetings[1]];
    const bool by_name = most.call.name != odd.call.name;
    const std::string usual = by_name ? profile_.names[most.call.name] : CallText(most.call);
    const std::string other = by_name ? profile_.names[odd.call.name] : CallText(odd.call);
    finding.summary = hang.at_fault.empty()
                          ? absl::StrCat("The ranks", OfJob(), " disagree: some call ", usual,
                                         " and some ", other)
                          : absl::StrCat(SubjectOf(profile_, finding.culprits),
                                         Verb(hang.at_fault, " calls ", " call "), other,
                                         hang.meetings.size() > 2 ? " or the like" : "",
                                         " where the others call ", usual);
    for (size_t i = 0; i < std::min(hang.meetings.size(), kMaxArrowsInEvidence); ++i) {
      finding.evidence.push_back(SideText(graph_.meetings[hang.meetings[i]]));
    }
    finding.cause = RootCause::kCode;
    finding.advice =
        by_name
            ? "See that no branch lets some ranks skip a collective, or call one of their own."
            : "Give the tensors one shape and type on all ranks, and let none skip a collective.";
    if (hang.at_fault.empty()) {
      finding.evidence.emplace_back("No call has a clear majority, so no rank is blamed.");
    } else {
      const ProcessProfile& peer = profile_.processes[graph_.members[most.waiting[0]].process];
      if (HasFollowed(peer, most.call, odd.call)) {
        finding.evidence.emplace_back(
            "Its call is the one that came next before, so it has skipped one and runs ahead.");
      }
      AddLineOf(odd.waiting[0], finding);
    }
    AddVictims(finding, hang.meetings.size());
    return finding;
  }

  Finding Deadlock(const Hang& hang) const {
    Finding finding = Begin(hang, "deadlock");
    finding.summary = absl::StrCat(
        SubjectOf(profile_, finding.culprits),
        Verb(hang.at_fault, " waits for ranks that wait for it", " wait for each other"),
        ", in a circle");
    AddVictims(finding, 0);
    if (graph_.rests_on_order) {
      finding.evidence.emplace_back(
          "The ends of these calls were not recorded, but the ranks queued them in different "
          "orders, as they had not in earlier steps.");
    }
    finding.cause = RootCause::kCode;
    finding.advice =
        "Make all ranks call their collectives, sends and receives in one order, and skip none.";
    AddLineOf(hang.at_fault[0], finding);
    return finding;
  }

  Finding Stalled(const Hang& hang) const {
    Finding finding = Begin(hang, "stalled");
    if (hang.meetings.empty()) return Standstill(hang, std::move(finding));
    const Meeting& meeting = graph_.meetings[hang.meetings[0]];
    const auto is_complete = [&](int i) {
      const Meeting& one = graph_.meetings[i];
      return one.basis == Meeting::Basis::kOpen && one.unseen == 0 && one.awaited.empty() &&
             one.suspects.empty();
    };
    const bool all_have_entered = std::ranges::all_of(hang.meetings, is_complete);
    finding.summary = all_have_entered
                          ? absl::StrCat("All members", OfJob(), " have entered ",
                                         finding.waits[0].where, ", and it does not finish")
                          : absl::StrCat("The ranks", OfJob(), " wait in ", finding.waits[0].where,
                                         ", and no captured rank is at fault");
    AddVictims(finding, 0);
    if (meeting.basis != Meeting::Basis::kStacks) AddLineOf(meeting.waiting[0], finding);
    finding.advice =
        "Check the links between their hosts and their GPUs, and read NCCL's warnings.";
    if (!all_have_entered && !job_.uncaptured_ranks.empty()) {
      finding.evidence.push_back(absl::StrCat("They may be waiting for ", UncapturedRanksText(job_),
                                              ", which nobody captured."));
      finding.advice = graph_.is_dump
                           ? "Read the logs of the ranks that left no dump: one may be at fault."
                           : "Capture the other ranks too: one of them may be at fault.";
    } else if (!all_have_entered && !job_.is_whole) {
      finding.advice = "Report on all ranks: one of the others may be at fault.";
    }
    AddHardwareFault(profile_, finding.peers, finding);
    if (all_have_entered && finding.cause == RootCause::kUnknown)
      finding.cause = RootCause::kNetwork;
    return finding;
  }

 private:
  std::string Names(const std::vector<int>& members) const {
    return NamesOf(profile_, ProcessesOf(graph_, members));
  }
  std::string OfJob() const { return job_.label.empty() ? "" : " of " + job_.label; }

  // To begin a sentence with. A host's name stays as it is.
  std::string Capitalized(const std::vector<int>& processes) const {
    std::string names = NamesOf(profile_, processes);
    if (profile_.processes[processes[0]].rank != kNoRank) names[0] = absl::ascii_toupper(names[0]);
    return names;
  }

  std::string CallText(const Collective& call) const {
    return absl::StrCat(profile_.names[call.name],
                        call.bytes > 0 ? " of " + Plural(call.bytes, "byte") : "",
                        call.type == kNoName ? "" : " of " + profile_.names[call.type]);
  }

  // The line that it is at, or that a dump says has called its oldest collective. It may be empty.
  std::string LineOf(int index) const {
    const Member& member = graph_.members[index];
    if (!member.is_still) return "";  // No sample need have found it there yet.
    if (!member.place.frames.empty()) return LineText(profile_, member.place);
    return member.open.empty() ? "" : ShortFrameName(profile_.names[member.open[0].call_site]);
  }

  std::string SideText(const Meeting& side) const {
    const std::string line = LineOf(side.waiting[0]);
    const Collective& call = side.call;
    return absl::StrCat(
        Capitalized(ProcessesOf(graph_, side.waiting)), " entered ", CallText(call), " as number ",
        call.sequence, call.group == kNoName ? "" : " of group " + profile_.names[call.group],
        graph_.is_dump ? "" : ", " + TimeText(ToNs(side.wait_ps)) + " before the end",
        line.empty() ? "" : ", in " + line, ".");
  }

  // Fills all but the words.
  Finding Begin(const Hang& hang, const char* kind) const {
    Finding finding = hang.at_fault.empty()
                          ? Finding{.kind = kind, .job = job_.name}
                          : FindingAbout(profile_, ProcessesOf(graph_, hang.at_fault), kind);
    finding.waits = ArrowsTo(profile_, graph_, hang);
    for (const Wait& wait : finding.waits) {
      std::ranges::set_difference(wait.waiting, finding.culprits,
                                  std::back_inserter(finding.peers));
    }
    std::ranges::sort(finding.peers);
    int64_t longest_ps = 0;
    for (const int i : hang.meetings) longest_ps = std::max(longest_ps, graph_.meetings[i].wait_ps);
    for (const int i : hang.still) longest_ps = std::max(longest_ps, graph_.members[i].still_ps);
    finding.when = {std::max(graph_.now_ps - longest_ps, profile_.window.start_ps), graph_.now_ps};
    finding.cost = 1;
    return finding;
  }

  // Puts the arrows from `first` on into words.
  void AddVictims(Finding& finding, size_t first) const {
    const std::vector<Wait>& waits = finding.waits;
    const size_t end = std::min(waits.size(), std::max(first + 1, kMaxArrowsInEvidence));
    for (size_t i = first; i < end; ++i) {
      const Wait& wait = waits[i];
      finding.evidence.push_back(absl::StrCat(
          Capitalized(wait.waiting),
          graph_.is_dump
              ? Verb(wait.waiting, " waits", " wait")
              : absl::StrCat(Verb(wait.waiting, " has", " have"), " been for ", TimeText(wait.ns)),
          " in ", wait.where,
          wait.awaited.empty() ? "" : (graph_.is_dump ? " for " : ", waiting for "),
          wait.awaited.empty() ? "" : NamesOf(profile_, wait.awaited), "."));
    }
    size_t more = 0;
    for (size_t i = end; i < waits.size(); ++i) more += waits[i].waiting.size();
    if (more > 0) {
      finding.evidence.push_back(
          absl::StrCat(Plural(more, "more rank waits", "more ranks wait"), " behind these."));
    }
  }

  void AddLineOf(int index, Finding& finding) const {
    const Member& member = graph_.members[index];
    if (member.place.frames.empty() || !member.is_still) return;
    finding.evidence.push_back(absl::StrCat(Capitalized({member.process}), " is in ",
                                            StackText(profile_, member.place), "."));
    if (finding.culprits.empty()) return;
    absl::StrAppend(&finding.summary, ", in ", LineText(profile_, member.place));
    finding.causes = {CauseAt(profile_, member.place, "code", finding.when.ps())};
  }

  void AddExplanation(int member, Finding& finding) const {
    Explanation why = Explain(profile_, job_, graph_, graph_.members[member]);
    absl::StrAppend(&finding.summary, why.ending);
    finding.evidence.insert(finding.evidence.end(), why.evidence.begin(), why.evidence.end());
    finding.cause = why.cause;
    finding.advice = std::move(why.advice);
    finding.causes = std::move(why.causes);
    AddHardwareFault(profile_, {graph_.members[member].process}, finding);
  }

  Finding Absent(const Hang& all, const std::vector<int>& members, bool differ) const {
    std::vector<bool> is_ours(graph_.members.size());
    for (const int i : members) is_ours[i] = true;
    const auto has_ours = [&](const std::vector<int>& some) {
      return std::ranges::any_of(some, [&](int i) { return is_ours[i]; });
    };
    Hang hang{Hang::Kind::kAbsent, members, all.meetings};
    std::erase_if(hang.meetings, [&](int i) {
      return !has_ours(graph_.meetings[i].awaited) && !has_ours(graph_.meetings[i].suspects);
    });
    Finding finding = Begin(hang, "absent");
    finding.summary =
        absl::StrCat(SubjectOf(profile_, finding.culprits), Verb(members, " is", " are"),
                     " elsewhere while the others wait");
    AddVictims(finding, 0);
    if (members.size() > 1) {
      finding.evidence.push_back(
          absl::StrCat(differ ? "They are in different places. " : "They are alike. ", "Of ",
                       Names({members[0]}), ":"));
    }
    AddExplanation(members[0], finding);
    if (differ) absl::StrAppend(&finding.summary, " and in other places");
    if (!job_.uncaptured_ranks.empty()) {
      finding.evidence.push_back(absl::StrCat(
          "They may also be waiting for ", UncapturedRanksText(job_), ", which nobody captured."));
    }
    return finding;
  }

  Finding Standstill(const Hang& hang, Finding finding) const {
    const Member& first = graph_.members[hang.still[0]];
    const ProcessProfile& process = profile_.processes[first.process];
    finding.culprits = ProcessesOf(graph_, hang.still);
    finding.summary = absl::StrCat(SubjectOf(profile_, finding.culprits),
                                   Verb(hang.still, " stands", " stand"), " still");
    finding.evidence.push_back(
        process.steps.empty()
            ? absl::StrCat("It has been in one step for all of the ",
                           TimeText(ToNs(finding.when.ps())), " that were captured.")
            : absl::StrCat("It has ended no step for ",
                           TimeText(ToNs(graph_.now_ps - LastStepEndPs(process).value_or(0))),
                           ", where a step takes ", TimeText(process.step_times.PercentileNs(50)),
                           "."));
    AddExplanation(hang.still[0], finding);
    return finding;
  }

  const Profile& profile_;
  const Job& job_;
  const WaitGraph& graph_;
};

}  // namespace

std::vector<Finding> DescribeHangs(const Profile& profile, const Job& job, const WaitGraph& graph,
                                   const std::vector<Hang>& hangs) {
  const Writer writer(profile, job, graph);
  std::vector<Finding> findings;
  for (const Hang& hang : hangs) {
    using enum Hang::Kind;
    if (hang.kind == kAbsent) {
      writer.AddAbsent(hang, findings);
    } else if (findings.size() < kMaxFindings) {
      findings.push_back(hang.kind == kMismatch   ? writer.Mismatch(hang)
                         : hang.kind == kDeadlock ? writer.Deadlock(hang)
                                                  : writer.Stalled(hang));
    }
  }
  return findings;
}

}  // namespace planetrace::report::hang
