// How a client shows that it has a pod's token, without giving the token away.
//
// Any program on the node may hold the port of a pod with `hostNetwork`, and may ask for the token
// as a daemon does. So the client never sends it there:
//
//   client  a call that names the pod (kPodHeader)
//   daemon  UNAUTHENTICATED, with a challenge as the status's details, new at each start
//   client  that call and all later ones, with "Proof " and PodProof in place of the token
//
// A proof opens one run of one daemon. It also names the port that the client dialled, so the
// holder of that port gains nothing by passing on the challenge of the real daemon, which is on
// another. Client and daemon must agree on this file for good. Whoever includes it must link
// OpenSSL.
#pragma once

#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace planetrace {

inline constexpr char kProofPrefix[] = "Proof ";

inline std::string PodProof(absl::string_view token, absl::string_view pod, int port,
                            absl::string_view challenge) {
  const std::string text = absl::StrCat(pod, " ", port, " ", challenge);
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned size = 0;
  HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest, &size);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest), size});
}

}  // namespace planetrace
