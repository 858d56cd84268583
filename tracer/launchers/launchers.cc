#include "tracer/launchers/launchers.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstring>

namespace planetrace::launchers {
namespace {

// The names of a launcher's variables. Where there are two, the first that is set counts.
struct Launcher {
  const char* rank;
  const char* world_size[2];
  const char* local_rank[2];
  const char* launch_id[2];  // The same on all ranks of one launch, and on no other.
  // It starts a task or a pod, which may hold a whole node of Ray.
  bool is_scheduler = false;
};

constexpr char kSlurmRank[] = "SLURM_PROCID";
constexpr char kPmixRank[] = "PMIX_RANK";
constexpr char kIndexedJobRank[] = "JOB_COMPLETION_INDEX";

// The innermost launcher first: torchrun often runs under mpirun, and that under a scheduler.
constexpr Launcher kLaunchers[] = {
    // torchrun, DeepSpeed, Accelerate, Ray Train and Kubeflow.
    {.rank = "RANK", .world_size = {"WORLD_SIZE"}, .local_rank = {"LOCAL_RANK"}},
    {.rank = "HOROVOD_RANK",
     .world_size = {"HOROVOD_SIZE"},
     .local_rank = {"HOROVOD_LOCAL_RANK"},
     .launch_id = {"HOROVOD_GLOO_RENDEZVOUS_PORT"}},
    {.rank = "PADDLE_TRAINER_ID",
     .world_size = {"PADDLE_TRAINERS_NUM"},
     .local_rank = {"PADDLE_RANK_IN_NODE"},
     .launch_id = {"PADDLE_MASTER"}},
    {.rank = "OMPI_COMM_WORLD_RANK",
     .world_size = {"OMPI_COMM_WORLD_SIZE"},
     .local_rank = {"OMPI_COMM_WORLD_LOCAL_RANK"},
     .launch_id = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    {.rank = "MV2_COMM_WORLD_RANK",
     .world_size = {"MV2_COMM_WORLD_SIZE"},
     .local_rank = {"MV2_COMM_WORLD_LOCAL_RANK"}},
    // HPE Cray's mpiexec.
    {.rank = "PALS_RANKID",
     .world_size = {"PMI_SIZE"},
     .local_rank = {"PALS_LOCAL_RANKID"},
     .launch_id = {"PALS_APID"}},
    // MPICH and Intel MPI.
    {.rank = "PMI_RANK",
     .world_size = {"PMI_SIZE"},
     .local_rank = {"MPI_LOCALRANKID", "PMI_LOCAL_RANK"},
     .launch_id = {"PMI_JOBID", "PMI_KVSNAME"}},
    // Cray's aprun.
    {.rank = "ALPS_APP_PE", .launch_id = {"ALPS_APP_ID"}},
    // IBM's jsrun.
    {.rank = "JSM_NAMESPACE_RANK",
     .world_size = {"JSM_NAMESPACE_SIZE"},
     .local_rank = {"JSM_NAMESPACE_LOCAL_RANK"},
     .launch_id = {"PMIX_NAMESPACE"}},
    {.rank = "FLUX_TASK_RANK",
     .world_size = {"FLUX_JOB_SIZE"},
     .local_rank = {"FLUX_TASK_LOCAL_ID"},
     .launch_id = {"FLUX_JOB_ID"},
     .is_scheduler = true},
    {.rank = kSlurmRank,
     .world_size = {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
     .local_rank = {"SLURM_LOCALID"},
     .launch_id = {"SLURM_STEP_ID"},
     .is_scheduler = true},
    {.rank = kPmixRank, .launch_id = {"PMIX_NAMESPACE"}, .is_scheduler = true},
    {.rank = "AWS_BATCH_JOB_NODE_INDEX",
     .world_size = {"AWS_BATCH_JOB_NUM_NODES"},
     .is_scheduler = true},
    // Kubernetes: a LeaderWorkerSet, and an indexed Job.
    {.rank = "LWS_WORKER_INDEX",
     .world_size = {"LWS_GROUP_SIZE"},
     .launch_id = {"LWS_LEADER_ADDRESS"},
     .is_scheduler = true},
    {.rank = kIndexedJobRank,
     .world_size = {"WORLD_SIZE"},
     .local_rank = {"LOCAL_RANK"},
     .is_scheduler = true},
};

struct Scheduler {
  const char* prefix;
  const char* job_id;
};
constexpr Scheduler kSchedulers[] = {
    {"slurm-", "SLURM_JOB_ID"}, {"pbs-", "PBS_JOBID"}, {"lsf-", "LSB_JOBID"}};

std::string_view FirstVariable(Variables variables, const char* const (&names)[2]) {
  const std::string_view first = variables.Text(names[0]);
  return first.empty() ? variables.Text(names[1]) : first;
}

int NumberIn(std::string_view text, int absent) {
  int value = 0;
  const std::from_chars_result result = std::from_chars(text.begin(), text.end(), value);
  return result.ec == std::errc() && result.ptr == text.end() && value >= 0 ? value : absent;
}

// substr would bring in the C++ runtime, for its exception.
std::string_view Before(std::string_view text, size_t end) {
  return {text.data(), std::min(end, text.size())};
}

// Joins the parts of a job's name with slashes, and leaves out what does not fit.
class JobNameBuilder {
 public:
  explicit JobNameBuilder(JobText& name) : name_(name) { name_[0] = '\0'; }

  void Append(std::string_view text) {
    const size_t size = strlen(name_);
    snprintf(name_ + size, sizeof name_ - size, "%.*s", static_cast<int>(text.size()), text.data());
  }
  void AddPart(std::string_view part) {
    if (!part.empty() && name_[0] != '\0') Append("/");
    Append(part);
  }

 private:
  JobText& name_;
};

// A loopback address means another job on each host, so the host's name goes with it.
void AddAddress(std::string_view host, std::string_view port, const char* own_host,
                JobNameBuilder& name) {
  const bool is_local = host == "localhost" || host.starts_with("127.") || host == "0.0.0.0" ||
                        host == "::1" || host == "[::1]" || host == "[::]";
  name.AddPart(is_local ? "localhost" : host);
  name.Append(":");
  name.Append(port);
  if (!is_local) return;
  name.Append("@");
  name.Append(own_host);
}

// False if the job names no place where its ranks meet.
bool AddRendezvous(Variables variables, std::string_view url, const char* own_host,
                   JobNameBuilder& name) {
  constexpr std::string_view kTcp = "tcp://";
  url = Before(url, url.find('?'));  // The query may hold the rank.
  if (url.empty() || url.starts_with("env://")) {
    const std::string_view host = variables.Text("MASTER_ADDR");
    if (!host.empty()) AddAddress(host, variables.Text("MASTER_PORT"), own_host, name);
    return !host.empty();
  }
  if (url.starts_with(kTcp)) url.remove_prefix(kTcp.size());
  const size_t colon = url.rfind(':');
  if (url.find("://") != std::string_view::npos || colon == std::string_view::npos) {
    name.AddPart(url);
  } else {
    AddAddress(Before(url, colon), {url.data() + colon + 1, url.size() - colon - 1}, own_host,
               name);
  }
  return true;
}

// Kubernetes names the hosts of an indexed Job "JOB-INDEX".
std::string_view IndexedJobName(std::string_view own_host, int index) {
  char suffix[16];
  const int size = snprintf(suffix, sizeof suffix, "-%d", index);
  return own_host.ends_with(suffix) ? Before(own_host, own_host.size() - size) : "";
}

// Its rank is -1 if that launcher did not start this process.
Launch ReadLaunchOf(Variables variables, const Launcher& launcher) {
  Launch launch{launcher.rank, NumberIn(variables.Text(launcher.rank), -1)};
  if (launch.rank < 0) return {};
  // Each of Ray's workers on a node has the variables of the one task that started Ray there.
  if (launcher.is_scheduler && !variables.Text("RAY_RAYLET_PID").empty()) return {};
  launch.local_rank = NumberIn(FirstVariable(variables, launcher.local_rank), -1);
  launch.world_size = NumberIn(FirstVariable(variables, launcher.world_size), 0);
  if (launcher.rank != kSlurmRank) return launch;
  // Both are set under srun. If they differ, another launcher runs inside Slurm's allocation.
  if (NumberIn(variables.Text(kPmixRank), launch.rank) != launch.rank) return {};
  // A batch script is one task, however many the job has reserved for srun.
  if (variables.Text("ENVIRONMENT") == "BATCH" && variables.Text("SLURM_STEP_ID").empty()) {
    if (!variables.Text(kPmixRank).empty()) return {};
    launch.world_size = 1;
  }
  return launch;
}

}  // namespace

std::string_view Variables::Text(const char* name) const {
  if (name == nullptr || variables_ == nullptr) return "";
  const size_t size = strlen(name);
  for (const char* const* variable = variables_; *variable != nullptr; ++variable) {
    if (strncmp(*variable, name, size) == 0 && (*variable)[size] == '=')
      return *variable + size + 1;
  }
  return "";
}

Launch ReadLaunch(Variables variables) {
  for (const Launcher& launcher : kLaunchers) {
    if (const Launch launch = ReadLaunchOf(variables, launcher); launch.rank >= 0) return launch;
  }
  return {};
}

int ReadLoneLocalRank(Variables variables) {
  return variables.Text("RANK").empty() ? NumberIn(variables.Text("LOCAL_RANK"), -1) : -1;
}

void AppendLaunch(const Launch& launch, LaunchesText& text) {
  if (launch.rank < 0) return;
  const size_t size = strlen(text);
  snprintf(text + size, sizeof text - size, "%s%s,%d,%d,%d", size == 0 ? "" : " ", launch.variable,
           launch.rank, launch.local_rank, launch.world_size);
}

void DescribeAllLaunches(Variables variables, LaunchesText& text) {
  text[0] = '\0';
  for (const Launcher& launcher : kLaunchers) AppendLaunch(ReadLaunchOf(variables, launcher), text);
}

void NameJob(Variables variables, const Launch& launch, std::string_view rendezvous,
             JobText& text) {
  JobNameBuilder name(text);
  for (const Scheduler& scheduler : kSchedulers) {
    const std::string_view id = variables.Text(scheduler.job_id);
    if (id.empty()) continue;
    name.AddPart(scheduler.prefix);
    name.Append(id);
    break;
  }
  if (const std::string_view run = variables.Text("TORCHELASTIC_RUN_ID"); run != "none") {
    name.AddPart(run);
  }
  char own_host[256] = "";
  gethostname(own_host, sizeof own_host - 1);
  // One job may be started by a launch on each host, so where its ranks meet says more.
  if (AddRendezvous(variables, rendezvous, own_host, name)) return;
  if (launch.variable == kIndexedJobRank) name.AddPart(IndexedJobName(own_host, launch.rank));
  for (const Launcher& launcher : kLaunchers) {
    if (launcher.rank == launch.variable)
      name.AddPart(FirstVariable(variables, launcher.launch_id));
  }
}

}  // namespace planetrace::launchers
