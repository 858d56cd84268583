#include "server/rpc/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <array>

#include "absl/strings/strip.h"
#include "proto/base/pod_proof.h"
#include "proto/base/secrets.h"
#include "proto/base/status.h"
#include "server/outside/process_status.h"

namespace planetrace {
namespace {

std::array<unsigned char, SHA256_DIGEST_LENGTH> Sha256(absl::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

}  // namespace

bool MatchesSecret(absl::string_view offered, absl::string_view secret) {
  return CRYPTO_memcmp(Sha256(offered).data(), Sha256(secret).data(), SHA256_DIGEST_LENGTH) == 0;
}

absl::Status AccessPolicy::Check(absl::string_view authorization) const {
  RETURN_IF_ERROR(refusal);
  if (token.empty()) return absl::OkStatus();
  const bool is_proof = !challenge.empty() && absl::ConsumePrefix(&authorization, kProofPrefix);
  if (!is_proof && !absl::ConsumePrefix(&authorization, kTokenPrefix)) {
    return absl::UnauthenticatedError(
        "this daemon asks for a token: give --token-file or set PLANETRACE_TOKEN");
  }
  const std::string expected = is_proof ? PodProof(token, pod, port, challenge) : token;
  if (!expected.empty() && MatchesSecret(authorization, expected)) return absl::OkStatus();
  return absl::UnauthenticatedError("the token is wrong: use the one that this daemon was given");
}

AccessPolicy PolicyForUser(uid_t uid) {
  AccessPolicy policy{.description = absl::StrCat("uid ", uid)};
  policy.is_owner = uid == 0 || uid == geteuid();
  if (!policy.is_owner) policy.only_uid = uid;
  policy.reader = {.uid = uid, .capabilities = uid == 0 ? Credentials::kAllCapabilities : 0};
  return policy;
}

AccessPolicy PolicyForPeer(const ucred& peer) {
  AccessPolicy policy = PolicyForUser(peer.uid);
  const std::optional<ProcessStatus> status = ReadProcessStatus(ProcFolderOf(peer.pid));
  if (status && status->uid.effective == peer.uid && !status->is_in_inner_pid_namespace) {
    policy.reader = status->AsCredentials();
    policy.reader->gid = peer.gid;
    return policy;
  }
  // A container that has the socket mounted must not see the host's processes through it.
  policy.reader.reset();
  policy.why_no_reader =
      "the caller is not in the daemon's pid namespace, so it reaches no process that lacks an "
      "agent: add --no-daemon to read those of its own container";
  return policy;
}

}  // namespace planetrace
