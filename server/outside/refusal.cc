#include "server/outside/refusal.h"

#include "absl/strings/str_cat.h"

namespace planetrace {
namespace {

constexpr int kYamaForbidsAll = 3;

std::string CauseOfRefusal(const RefusalFacts& facts) {
  const uid_t uid = facts.reader.uid.effective;
  const gid_t gid = facts.reader.gid.effective;
  const ProcessStatus& target = facts.target;
  if (target.uid.real != uid)
    return absl::StrCat("it belongs to another user, uid ", target.uid.real);
  if (!target.uid.AreAll(uid) || !target.gid.AreAll(target.gid.real)) {
    return "it runs a setuid or setgid program";
  }
  if (target.gid.real != gid) {
    return absl::StrCat("it runs in group ", target.gid.real, ", and the caller in group ", gid,
                        " (see newgrp)");
  }
  if (facts.owner_of_files != uid) {
    return "it is not dumpable, as after it changed its user or called prctl(PR_SET_DUMPABLE, 0)";
  }
  if ((target.permitted_capabilities & ~facts.reader.effective_capabilities) != 0) {
    return "it has capabilities that the caller or the daemon lacks";
  }
  if (facts.yama_scope > 0) {
    return absl::StrCat(
        "Yama keeps users from reading even their own processes, which `sysctl "
        "kernel.yama.ptrace_scope=0` would allow (it is ",
        facts.yama_scope, ")");
  }
  return "it is not dumpable, is in another user namespace, or AppArmor or SELinux forbids it";
}

}  // namespace

std::string ExplainRefusal(const RefusalFacts& facts) {
  constexpr char kUseAgent[] = "start the job with `planetrace run`, which needs no privilege";
  if (facts.yama_scope >= kYamaForbidsAll) {
    return absl::StrCat(
        "Yama lets nobody read another process until the next boot (kernel.yama.ptrace_scope is "
        "3): ",
        kUseAgent);
  }
  if (facts.is_outside_user_namespace) {
    return absl::StrCat(
        "it is outside the daemon's user namespace: run the daemon on the host, or ", kUseAgent);
  }
  const auto reader_has = [&](int capability) {
    return (facts.reader.effective_capabilities >> capability & 1) != 0;
  };
  // The file of a process's memory is readable by its owner alone.
  const bool may_open = facts.owner_of_files == facts.reader.uid.effective ||
                        reader_has(CAP_DAC_READ_SEARCH) || reader_has(CAP_DAC_OVERRIDE);
  if (reader_has(CAP_SYS_PTRACE) && may_open) {
    return absl::StrCat(
        "it is outside the daemon's user namespace, or AppArmor or SELinux forbids reading it: run "
        "the daemon unconfined on the host, or ",
        kUseAgent);
  }
  return absl::StrCat(
      CauseOfRefusal(facts), ": ",
      facts.reader.uid.effective == 0
          ? "run `planetrace stacks --pid N --no-daemon` as its user, or give CAP_SYS_PTRACE and "
            "CAP_DAC_READ_SEARCH to the daemon and the caller (see the systemd drop-in "
            "read-processes.conf, or the chart's daemon.readProcesses)"
          : "ask as root on that host (with sudo and --no-daemon)",
      ", or ", kUseAgent);
}

}  // namespace planetrace
