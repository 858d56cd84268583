#include "client/diagnose/explain.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/number_text.h"

namespace planetrace::report {
namespace {

std::string DescribeCause(const Cause& cause) {
  const char* subject = cause.view == "kernels"   ? "Its GPU spends "
                        : cause.view == "workers" ? "Its workers spend "
                        : cause.view == "gil"     ? "It waits for the GIL for "
                                                  : "It spends ";
  return absl::StrCat(subject, cause.is_sampled ? "about " : "", TimeText(cause.own_ns),
                      ", against the others' ", TimeText(cause.peers_ns),
                      cause.view == "gil" ? ", while another thread is in " : ", in ",
                      cause.stack.empty() ? cause.name : DescribeStack(cause.stack));
}

}  // namespace

void ExplainSlowRank(const Profile& profile, int index, const std::vector<int>& peers,
                     double lost_ns, Finding& finding) {
  const ProcessProfile& process = profile.processes[index];
  std::vector<Cause> causes = FindCauses(profile, index, peers, lost_ns);
  if (causes.empty()) {
    const char* reason = process.code_times.empty() ? " None of its stacks were recorded."
                         : process.code_is_sampled  ? " A longer capture has more samples to go by."
                                                    : "";
    finding.evidence.push_back(
        absl::StrCat("No one function, scope or kernel explains it.", reason));
  } else {
    absl::StrAppend(&finding.summary,
                    causes[0].view == "gil" ? ", as its GIL is held in " : ", in ",
                    ShortFrameName(causes[0].name));
  }
  for (const Cause& cause : causes) finding.evidence.push_back(DescribeCause(cause));
  finding.causes = std::move(causes);
}

void ExplainStalls(const Profile&, std::span<const Stall>, Finding&) {}

}  // namespace planetrace::report
